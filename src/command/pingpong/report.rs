//! The result of a game: as the stock programs print it, or under `perf`'s JSON keys.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use softrnic::Device;

use super::Arguments;
use crate::failure::Outcome;
use crate::values::Transport;

#[derive(Serialize)]
pub struct Report {
    transport: Transport,
    size: u32,
    iters: u64,
    seconds: f64,
    /// Of both directions together.
    gbps: f64,
    round_trip_us: Option<f64>,
    retransmits: u64,
    verified: bool,
    error: Option<String>,
}

impl Report {
    pub fn new(
        arguments: &Arguments,
        size: u32,
        iters: u64,
        elapsed: Duration,
        device: &Device,
        outcome: &Outcome,
    ) -> Self {
        let seconds = elapsed.as_secs_f64();
        Self {
            transport: arguments.transport,
            size,
            iters,
            seconds,
            gbps: 2.0 * iters as f64 * f64::from(size) * 8e-9 / seconds.max(1e-9),
            round_trip_us: (iters > 0).then(|| seconds * 1e6 / iters as f64),
            retransmits: device.counters().retransmits,
            verified: arguments.verify && outcome.is_ok() && iters > 0,
            error: outcome.as_ref().err().map(ToString::to_string),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { size, iters, seconds, retransmits, .. } = self;
        let bytes = 2 * u128::from(iters) * u128::from(size);
        let each = self.round_trip_us.unwrap_or_default();
        writeln!(f, "{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", self.gbps * 1e3)?;
        writeln!(f, "{iters} iters in {seconds:.2} seconds = {each:.2} usec/iter")?;
        let proof = if self.verified { "; every byte came back" } else { "" };
        write!(f, "{retransmits} packets retransmitted{proof}")
    }
}
