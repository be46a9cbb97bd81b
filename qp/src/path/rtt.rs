//! Round-trip times of a path.

use std::time::Duration;

/// Assumed until the first sample.
const INITIAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct RttEstimator(Option<Samples>);

#[derive(Clone, Copy)]
struct Samples {
    least: Duration,
    smoothed: Duration,
    /// The longest recent one. A scheduler's delays are too rare and long for a variance to cover.
    peak: Duration,
}

impl RttEstimator {
    /// Returns how much of the sample was spent in queues.
    pub(super) fn add(&mut self, sample: Duration) -> Duration {
        let all = self.0.get_or_insert(Samples { least: sample, smoothed: sample, peak: sample });
        all.least = all.least.min(sample);
        all.smoothed = all.smoothed - all.smoothed / 8 + sample / 8;
        all.peak = sample.max(all.peak - all.peak / 16);
        sample - all.least
    }

    pub(super) fn least(&self) -> Option<Duration> {
        self.0.map(|all| all.least)
    }

    pub(super) fn smoothed(&self) -> Duration {
        self.0.map_or(INITIAL, |all| all.smoothed)
    }

    pub(super) fn peak(&self) -> Duration {
        self.0.map_or(INITIAL, |all| all.peak)
    }
}
