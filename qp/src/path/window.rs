//! The congestion window of a path, in bytes.
//!
//! It grows in proportion to what is acknowledged, and not by a packet in each round trip as TCP's
//! does. So the share of packets that meet congestion does not rise when many senders each have a
//! window of only a few packets.

use std::time::Duration;

use crate::Time;

/// Up to the first congestion it grows by a half in a round trip, and after that by a sixteenth.
const SLOW_START_DIVISOR: u32 = 2;
const AVOIDANCE_DIVISOR: u32 = 16;

pub(super) struct CongestionWindow {
    bytes: u32,
    initial: u32,
    limit: u32,
    slow_start_threshold: u32,
    /// A window that is not used proves nothing, and does not grow.
    is_used: bool,
    last_reduction: Option<Time>,
}

impl CongestionWindow {
    pub(super) fn new(initial: u32, limit: u32) -> Self {
        Self {
            bytes: initial.min(limit),
            initial,
            limit,
            slow_start_threshold: u32::MAX,
            is_used: false,
            last_reduction: None,
        }
    }

    pub(super) fn bytes(&self) -> u32 {
        self.bytes
    }

    pub(super) fn initial(&self) -> u32 {
        self.initial
    }

    pub(super) fn set_limit(&mut self, limit: u32) {
        (self.limit, self.bytes) = (limit, self.bytes.min(limit));
    }

    pub(super) fn open_fully(&mut self) {
        self.bytes = self.limit;
    }

    pub(super) fn on_sent(&mut self, in_flight: u64) {
        self.is_used = 2 * in_flight >= self.bytes.into();
    }

    pub(super) fn on_acknowledged(&mut self, bytes: u32) {
        if self.is_used {
            let is_slow_start = self.bytes < self.slow_start_threshold;
            let more =
                if is_slow_start { bytes / SLOW_START_DIVISOR } else { bytes / AVOIDANCE_DIVISOR };
            self.bytes = self.bytes.saturating_add(more).min(self.limit);
        }
    }

    /// Once in a round trip, since a reduction takes that long to show.
    pub(super) fn halve(&mut self, now: Time, round_trip: Duration, floor: u32) {
        if self.bytes > floor && self.last_reduction.is_none_or(|at| now.since(at) >= round_trip) {
            self.bytes = floor.max(self.bytes / 2);
            (self.slow_start_threshold, self.last_reduction) = (self.bytes, Some(now));
        }
    }

    pub(super) fn restart(&mut self) {
        self.bytes = self.bytes.min(self.initial);
    }
}
