//! Time, as the driver tells it.

use std::ops::{Add, Sub};
use std::time::Duration;

/// What a timeout code stands for: 4.096 us times 2 to that power.
pub(crate) const fn timeout(code: u8) -> Duration {
    Duration::from_nanos(4096 << code)
}

/// A moment, counted from whatever start the driver likes. It may be real or virtual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time {
    nanoseconds: u64,
}

impl Time {
    /// The start.
    pub const ZERO: Self = Self { nanoseconds: 0 };

    /// How long after the start this is.
    pub const fn since_start(self) -> Duration {
        Duration::from_nanos(self.nanoseconds)
    }

    /// How long after `earlier` this is, or else 0.
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanoseconds.saturating_sub(earlier.nanoseconds))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let more = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        Self { nanoseconds: self.nanoseconds.saturating_add(more) }
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    /// It stops at the start.
    fn sub(self, duration: Duration) -> Self {
        Self { nanoseconds: self.since_start().saturating_sub(duration).as_nanos() as u64 }
    }
}

/// Of two deadlines, either of which may be absent.
#[inline]
pub(crate) fn earlier(one: Option<Time>, other: Option<Time>) -> Option<Time> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
