//! One queue pair's pace: when its next request or READ response may leave.

use std::time::Duration;

use super::Algorithm;
use super::settings::Kind;
use crate::units::Rate;
use crate::{Config, Time};

/// Beyond the BTH and what follows: ICRC, UDP, IPv4, Ethernet with its FCS, preamble and gap.
const WIRE_OVERHEAD: u32 = 4 + 8 + 20 + 18 + 20;
const MORE_FOR_IPV6: u32 = 20;

#[derive(Default)]
pub(crate) struct Throttle {
    /// It starts at its first signal, so that a quiet network costs nothing.
    algorithm: Option<Box<dyn Algorithm>>,
    limit: Option<Rate>,
    opens: Time,
    /// The part of a nanosecond that `opens` lacks.
    carry: f64,
}

impl Throttle {
    /// `kbps` is the queue pair's own limit, where 0 is none.
    pub(crate) fn set_limit(&mut self, kbps: Option<u32>, port: &Config) {
        let own = kbps.filter(|&kbps| kbps > 0).map(|kbps| Rate(f64::from(kbps) * 1e3));
        self.limit = lower(own, port.congestion.limit);
    }

    pub(crate) fn is_open(&self, now: Time) -> bool {
        self.opens <= now
    }

    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        (now < self.opens).then_some(self.opens)
    }

    /// `length` runs from the BTH to the end of the pad.
    #[inline]
    pub(crate) fn charge(&mut self, now: Time, length: usize, port: &Config) {
        if self.algorithm.is_some() || self.limit.is_some() {
            let network = if port.gid.is_ipv4() { 0 } else { MORE_FOR_IPV6 };
            self.space(now, length as u32 + WIRE_OVERHEAD + network, port);
        }
    }

    fn space(&mut self, now: Time, bytes: u32, port: &Config) {
        // Recovery nears the line's rate and never reaches it. A live link may also outrun its
        // figure.
        let is_slowed = |rate: &Rate| rate.0 < 0.999 * port.line_rate.0;
        let chosen = self.algorithm.as_mut().map(|algorithm| algorithm.on_sent(now, bytes));
        let Some(rate) = lower(chosen.filter(is_slowed), self.limit) else { return };
        let gap = self.carry + rate.nanoseconds_for(bytes.into());
        self.opens = self.opens.max(now - port.pacing_slack) + Duration::from_nanos(gap as u64);
        self.carry = gap - gap as u64 as f64;
    }

    pub(crate) fn hear_cnp(&mut self, now: Time, port: &Config) {
        if port.congestion.kind == Kind::Dcqcn
            && let Some(algorithm) = self.started(now, port)
        {
            algorithm.on_cnp(now);
        }
    }

    pub(crate) fn hear_round_trip(&mut self, now: Time, time: Duration, port: &Config) {
        if let Some(algorithm) = self.started(now, port) {
            algorithm.on_round_trip(time);
        }
    }

    fn started(&mut self, now: Time, port: &Config) -> Option<&mut Box<dyn Algorithm>> {
        if self.algorithm.is_none() {
            self.algorithm = port.congestion.start(now, port.line_rate);
        }
        self.algorithm.as_mut()
    }
}

fn lower(one: Option<Rate>, other: Option<Rate>) -> Option<Rate> {
    one.into_iter().chain(other).reduce(|one, other| Rate(one.0.min(other.0)))
}
