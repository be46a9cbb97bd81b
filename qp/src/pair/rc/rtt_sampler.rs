//! Timing round trips, one at a time.

use crate::Time;
use crate::pair::queues::Seq;

#[derive(Default)]
pub(super) struct RttSampler {
    /// What has to be acknowledged, and when it left.
    running: Option<(Seq, Time)>,
    bytes_since: u32,
}

impl RttSampler {
    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Whether the next packet is to be timed, and so has to ask for an ACK.
    pub(super) fn is_due(&self, interval: Option<u32>) -> bool {
        interval.is_some_and(|interval| !self.is_running() && self.bytes_since >= interval)
    }

    pub(super) fn count(&mut self, bytes: usize) {
        self.bytes_since = self.bytes_since.saturating_add(bytes as u32);
    }

    pub(super) fn start(&mut self, now: Time, end: Seq) {
        (self.running, self.bytes_since) = (Some((end, now)), 0);
    }

    /// Returns when the timed packet left, if it has now been acknowledged.
    pub(super) fn stop(&mut self, acknowledged: Seq) -> Option<Time> {
        self.running.take_if(|(end, _)| *end <= acknowledged).map(|(_, start)| start)
    }

    /// After going back, an ACK could be for either copy.
    pub(super) fn cancel(&mut self) {
        self.running = None;
    }
}
