//! Congestion control: a receiver reports marks, and a sender's algorithm sets its pace.
//!
//! ```text
//!  sender                                switch       receiver
//!  Algorithm ── rate ── Throttle ── ECT ───> CE ────> Notifier
//!      ^─────────────────────── CNP, or an ACK's delay ───┘
//! ```
//!
//! Nothing here has a timer of its own. An algorithm works out what its timers have done when it
//! is next asked.

mod dcqcn;
mod notifier;
mod settings;
mod throttle;
mod timely;

use std::time::Duration;

pub(crate) use self::notifier::{Notifier, PendingCnp};
use self::settings::Kind;
pub use self::settings::{Congestion, CongestionError};
pub(crate) use self::throttle::Throttle;
use crate::Time;
use crate::units::Rate;

/// What decides one queue pair's rate. It starts at the line's.
trait Algorithm: Send {
    /// A packet of `bytes` on the wire has left. Returns the rate that it is charged at.
    fn on_sent(&mut self, now: Time, bytes: u32) -> Rate;

    fn on_cnp(&mut self, _now: Time) {}

    fn on_round_trip(&mut self, _time: Duration) {}
}

impl Congestion {
    fn start(&self, now: Time, line: Rate) -> Option<Box<dyn Algorithm>> {
        let range = Bounds { least: self.min_rate.0.min(line.0), line: line.0 };
        match self.kind {
            Kind::None => None,
            Kind::Dcqcn => Some(Box::new(dcqcn::Dcqcn::new(self.dcqcn, range, now))),
            Kind::Timely => Some(Box::new(timely::Timely::new(self.timely, range))),
        }
    }
}

/// What a rate stays between.
#[derive(Clone, Copy)]
struct Bounds {
    least: f64,
    line: f64,
}

impl Bounds {
    fn hold(self, rate: f64) -> f64 {
        rate.clamp(self.least, self.line)
    }
}
