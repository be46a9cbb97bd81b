//! Timing round trips, one at a time, for an algorithm that goes by delay.

use std::time::Duration;

use crate::Time;
use crate::pair::queues::Seq;

#[derive(Default)]
pub(super) struct Stopwatch {
    /// What has to be acknowledged, and when it left.
    running: Option<(Seq, Time)>,
    bytes_since: u32,
}

impl Stopwatch {
    /// Whether the next packet is to be timed, and so has to ask for an ACK.
    pub(super) fn is_due(&self, interval: Option<u32>) -> bool {
        interval.is_some_and(|interval| self.running.is_none() && self.bytes_since >= interval)
    }

    pub(super) fn count(&mut self, bytes: usize) {
        self.bytes_since = self.bytes_since.saturating_add(bytes as u32);
    }

    pub(super) fn start(&mut self, now: Time, end: Seq) {
        (self.running, self.bytes_since) = (Some((end, now)), 0);
    }

    pub(super) fn stop(&mut self, now: Time, acknowledged: Seq) -> Option<Duration> {
        self.running.take_if(|(end, _)| *end <= acknowledged).map(|(_, start)| now.since(start))
    }

    /// After going back, an ACK could be for either copy.
    pub(super) fn cancel(&mut self) {
        self.running = None;
    }
}
