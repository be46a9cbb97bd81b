//! Queue pairs by number.

use bitvec::vec::BitVec;
use softrnic_packet::Qpn;

use super::schedule::Booking;
use crate::pair::QueuePair;
use crate::{Error, limits};

pub(super) struct Slot {
    pub(super) pair: QueuePair,
    pub(super) booking: Booking,
}

/// A number is one random byte for the device, over a 16-bit index.
///
/// The byte keeps clear of the reserved numbers 0, 1 and 0xffffff. The index goes all the way round
/// before it repeats, so that a late packet does not reach a destroyed queue pair's successor.
pub(super) struct QueuePairs {
    base: u32,
    slots: Vec<Option<Box<Slot>>>,
    taken: BitVec,
    next: usize,
}

impl QueuePairs {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        let taken = BitVec::repeat(false, limits::QUEUE_PAIRS);
        Self { base: random.u32(1..0xff) << 16, slots: Vec::new(), taken, next: 0 }
    }

    pub(super) fn insert(&mut self, make: impl FnOnce(Qpn) -> QueuePair) -> Result<Qpn, Error> {
        let ahead = self.taken[self.next..].first_zero().map(|free| self.next + free);
        let full = Error::TooMany { what: "queue pairs", limit: limits::QUEUE_PAIRS };
        let index = ahead.or_else(|| self.taken.first_zero()).ok_or(full)?;
        let qpn = Qpn::new(self.base + index as u32);
        if index == self.slots.len() {
            self.slots.push(None);
        }
        self.slots[index] = Some(Box::new(Slot { pair: make(qpn), booking: Booking::default() }));
        self.taken.set(index, true);
        self.next = index + 1;
        Ok(qpn)
    }

    pub(super) fn get(&self, qpn: Qpn) -> Option<&Slot> {
        self.slots.get(self.index(qpn))?.as_deref()
    }

    pub(super) fn get_mut(&mut self, qpn: Qpn) -> Option<&mut Slot> {
        let index = self.index(qpn);
        self.slots.get_mut(index)?.as_deref_mut()
    }

    pub(super) fn remove(&mut self, qpn: Qpn) -> Option<Box<Slot>> {
        let index = self.index(qpn);
        let slot = self.slots.get_mut(index)?.take()?;
        self.taken.set(index, false);
        Some(slot)
    }

    fn index(&self, qpn: Qpn) -> usize {
        qpn.get().wrapping_sub(self.base) as usize
    }
}
