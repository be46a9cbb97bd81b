//! A receiver's side: a marked packet draws a CNP, but no more often than one to an interval.

use softrnic_packet::{Pkey, Qpn};

use super::Congestion;
use crate::{Route, Time};

/// A CNP to be sent.
#[derive(Clone, Copy)]
pub(crate) struct PendingCnp {
    pub(crate) route: Route,
    pub(crate) qpn: Qpn,
    pub(crate) pkey: Pkey,
}

#[derive(Default)]
pub(crate) struct Notifier {
    quiet_until: Time,
    /// The marks within an interval draw one CNP, at its end.
    owed: Option<PendingCnp>,
}

impl Notifier {
    /// It goes in a class of its own, so that it does not wait in the queue that it reports.
    pub(crate) fn owe(&mut self, mut pending: PendingCnp, settings: &Congestion) {
        pending.route.traffic_class = settings.cnp_dscp << 2 | pending.route.traffic_class & 3;
        pending.route.service_level = settings.cnp_priority;
        self.owed = Some(pending);
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        self.owed.as_ref().map(|_| self.quiet_until)
    }

    pub(crate) fn take_due(&mut self, now: Time, settings: &Congestion) -> Option<PendingCnp> {
        let pending = self.owed.take_if(|_| self.quiet_until <= now)?;
        self.quiet_until = now + settings.cnp_interval;
        Some(pending)
    }
}
