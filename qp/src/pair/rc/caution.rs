//! What a requester learns on a path that keeps losing packets.
//!
//! Going back costs all that is in flight, so less is put in flight. And a lost NAK costs a whole
//! ACK timeout, which programs set to thousands of round trips, so silence is answered sooner. A
//! few losses change nothing, and a clean run undoes it all.

use std::time::Duration;

use super::stopwatch::Stopwatch;
use crate::Time;
use crate::pair::queues::Seq;

/// A path is lossy while fewer packets than this get through from one loss to the next.
const CLEAN_RUN: u32 = 8192;
/// Where the average starts, so that it takes six losses close together to fall below that.
const LONGEST_RUN: u32 = 4 * CLEAN_RUN;
/// A smaller window would not fill a train.
const LEAST_WINDOW: u32 = 16;
const LEAST_WAIT: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Caution {
    /// The place of the last loss, and the average run of packets up to one.
    losses: Option<(Seq, u32)>,
    stopwatch: Stopwatch,
    /// The longest of the recent ones.
    round_trip: Option<Duration>,
    /// How many silences there have been since one was timed.
    silences: u8,
}

impl Caution {
    /// The packets from loss to loss, if that is few.
    fn run(&self, unacked: Seq) -> Option<u32> {
        let (last, average) = self.losses.filter(|&(last, _)| unacked < last + CLEAN_RUN)?;
        Some(average.max(unacked.since(last))).filter(|&run| run < CLEAN_RUN)
    }

    /// The most packets to have in flight. The root balances what a loss costs against what ACKs
    /// do.
    pub(super) fn window(&self, unacked: Seq) -> u32 {
        self.run(unacked).map_or(u32::MAX, |run| LEAST_WINDOW.max(4 * run.isqrt()))
    }

    /// When to send again, if that should be sooner than the timeout.
    pub(super) fn patience(&self, unacked: Seq, timeout: Duration) -> Option<Duration> {
        let usual = self.run(unacked).and(self.round_trip)?.saturating_mul(3).max(LEAST_WAIT);
        Some(usual.saturating_mul(1 << self.silences.min(31))).filter(|&wait| wait < timeout)
    }

    /// A packet that is lost again and again counts once.
    pub(super) fn note_loss(&mut self, unacked: Seq) {
        self.losses = Some(match self.losses.filter(|&(last, _)| unacked < last + CLEAN_RUN) {
            None => (unacked, LONGEST_RUN),
            Some(same @ (last, _)) if last == unacked => same,
            Some((last, average)) => (unacked, (3 * average + unacked.since(last)) / 4),
        });
    }

    /// The silence may be that of a slow peer.
    pub(super) fn back_off(&mut self) {
        self.silences = self.silences.saturating_add(1);
    }

    /// A packet that asks for an ACK has left for the first time.
    pub(super) fn note_request(&mut self, now: Time, end: Seq) {
        if self.losses.is_some() && self.stopwatch.is_due(Some(0)) {
            self.stopwatch.start(now, end);
        }
    }

    pub(super) fn note_progress(&mut self, now: Time, unacked: Seq) {
        if let Some(round_trip) = self.stopwatch.stop(now, unacked) {
            let faded = self.round_trip.unwrap_or_default() * 3 / 4;
            (self.round_trip, self.silences) = (Some(round_trip.max(faded)), 0);
        }
    }

    pub(super) fn note_going_back(&mut self) {
        self.stopwatch.cancel();
    }
}
