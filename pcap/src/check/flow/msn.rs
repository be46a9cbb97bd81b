//! Whether the MSN counts messages.
//!
//! A response need not carry the count as of its own PSN. A responder may put in its count at the
//! moment of sending, which covers later requests too, and may count a READ before or after
//! answering it. So each response only bounds the true count, and the bounds have to overlap.

use std::ops::RangeInclusive;

use softrnic_packet::{Msn, Psn};

use super::seq::Seq;

/// The MSN in a response.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) frame: u64,
    pub(super) msn: Msn,
    /// How many later PSNs had been sent by then.
    pub(super) in_flight: u32,
    pub(super) may_lag: bool,
}

/// What the count can be. It wraps as a PSN does.
#[derive(Default)]
pub(super) struct MessageCount(Option<RangeInclusive<Seq>>);

impl MessageCount {
    pub(super) fn zero() -> Self {
        let zero = Seq::new(Psn::new(0), None);
        Self(Some(zero..=zero))
    }

    pub(super) fn increment(&mut self) {
        self.0 = self.0.as_ref().map(|bounds| *bounds.start() + 1..=*bounds.end() + 1);
    }

    pub(super) fn is_exactly(&self, msn: Msn) -> bool {
        self.0.as_ref().is_some_and(|bounds| bounds.end().psn().get() == msn.get())
    }

    /// Narrows the bounds. If `reading` contradicts them, returns the nearest MSN that would not.
    pub(super) fn contradiction(&mut self, reading: Reading) -> Option<Msn> {
        let known = self.0.take().map(RangeInclusive::into_inner);
        let msn = Seq::new(Psn::new(reading.msn.get()), known.map(|(_, most)| most));
        let (least, most) = (msn - i64::from(reading.in_flight), msn + reading.may_lag.into());
        let (known_least, known_most) = known.unwrap_or((least, most));
        let overlap = least.max(known_least)..=most.min(known_most);
        let nearest =
            overlap.is_empty().then(|| Msn::new(msn.clamp(known_least, known_most).psn().get()));
        self.0 = Some(if overlap.is_empty() { least..=most } else { overlap });
        nearest
    }
}
