//! A batch of outgoing packets, laid end to end so that the kernel can take a run of them whole.
//!
//! A long payload stays in its region, and leaves a hole of its size here.

use std::ops::Range;
use std::sync::Arc;

use softrnic_packet::{Opcode, Operation, Service, icrc};
use softrnic_qp::{Block, Lender, Loan, MAX_PACKET_LEN, Outbox, Room, Route};

use crate::outer::{Outer, Stamp};
use crate::{Transmitted, recipient};

/// Eight full GSO trains: enough to spread a system call's cost, and still in the L2 cache.
const BYTES: usize = 483 << 10;
const PACKETS: usize = 256;
/// Below this, a copy costs less than cutting a train into further pieces for the kernel to gather.
const LEAST_HOLE_IN_A_TRAIN: usize = 2048;
/// The most holes in a batch of trains.
pub(crate) const MAX_HOLES: usize = BYTES / LEAST_HOLE_IN_A_TRAIN;

/// The buffer that an engine builds its packets in.
pub struct Batch {
    pub(crate) bytes: Box<[u8]>,
    pub(crate) slots: Vec<Slot>,
    stamp: Stamp,
    /// The one region that payloads are borrowed from. Any other's are copied.
    lender: Option<Arc<dyn Lender>>,
    /// The packets before this are done with. A link that was blocked goes on from here.
    pub(crate) sent: usize,
    /// The packets before this have met the faults.
    pub(crate) faulted: usize,
}

/// One packet of a batch.
pub(crate) struct Slot {
    pub(crate) outer: Outer,
    /// From BTH to ICRC.
    pub(crate) range: Range<usize>,
    pub(crate) fate: Fate,
    pub(crate) recipient: Block,
    /// It is for this very device. Faults and the capture meet it once, on its way in.
    pub(crate) comes_back: bool,
    /// The lender's bytes that belong just before the ICRC, where the batch has a hole for them.
    pub(crate) lent: Range<usize>,
}

impl Slot {
    /// Where the lent bytes belong in the batch.
    pub(crate) fn hole(&self) -> Range<usize> {
        let end = self.range.end - icrc::LEN;
        end - self.lent.len()..end
    }

    /// Whether it is still to go.
    pub(crate) fn is_due(&self) -> bool {
        !matches!(self.fate, Fate::Withhold | Fate::Sent)
    }

    /// Keeps it from being sent. Returns whether it was still to go.
    pub(crate) fn withhold(&mut self) -> bool {
        let was_due = self.is_due();
        if was_due {
            self.fate = Fate::Withhold;
        }
        was_due
    }
}

/// What is to become of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Send,
    /// Flip this bit once the ICRC is in place.
    Damage(usize),
    /// It is lost, or a copy goes later.
    Withhold,
    /// It has gone through shared memory, and is not for UDP.
    Sent,
}

impl Batch {
    pub(crate) fn new(stamp: Stamp) -> Self {
        Self {
            bytes: vec![0; BYTES].into(),
            slots: Vec::with_capacity(PACKETS),
            stamp,
            lender: None,
            sent: 0,
            faulted: 0,
        }
    }

    /// Whether it holds no packet.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Makes it ready for the next packets.
    pub fn clear(&mut self) {
        self.slots.clear();
        (self.lender, self.sent, self.faulted) = (None, 0, 0);
    }

    /// How many packets it holds.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// How many of them a link has yet to take.
    pub fn unsent(&self) -> usize {
        self.slots[self.sent..].iter().filter(|slot| slot.is_due()).count()
    }

    /// Whether an ACK or NAK is among those.
    pub fn has_unsent_ack(&self) -> bool {
        let ack = Opcode::new(Service::Rc, Operation::Acknowledge);
        let is_ack = |slot: &Slot| Opcode(self.bytes[slot.range.start]) == ack;
        self.slots[self.sent..].iter().any(|slot| slot.is_due() && is_ack(slot))
    }

    /// What its packets take of a [`Room`].
    pub fn room_taken(&self) -> usize {
        self.used() + self.slots.len() * Room::PACKET_OVERHEAD
    }

    pub(crate) fn finish(&mut self) -> Transmitted {
        self.sent = self.slots.len();
        Transmitted::All
    }

    /// A loan ends with the call, so what is left gets its payloads.
    pub(crate) fn outcome(&mut self) -> Transmitted {
        if self.sent == self.slots.len() {
            return Transmitted::All;
        }
        self.fill_holes();
        Transmitted::Blocked
    }

    /// Has the last packet leave with a wrong ICRC.
    pub fn spoil_last(&mut self) {
        if let Some(slot) = self.slots.last_mut() {
            slot.fate = Fate::Damage(8 * (slot.range.len() - 1));
        }
    }

    /// Each packet from BTH to ICRC. Unless a payload was lent, they are as a link has sent them.
    pub fn packets(&self) -> impl Iterator<Item = (&Outer, &[u8])> {
        self.slots.iter().map(|slot| (&slot.outer, &self.bytes[slot.range.clone()]))
    }

    fn used(&self) -> usize {
        self.slots.last().map_or(0, |slot| slot.range.end)
    }

    /// Adds a copy of a datagram, for which there has to be room.
    pub(crate) fn push(&mut self, outer: Outer, datagram: &[u8], fate: Fate) {
        let range = self.used()..self.used() + datagram.len();
        self.bytes[range.clone()].copy_from_slice(datagram);
        self.add_slot(outer, range, fate);
    }

    #[inline]
    fn add_slot(&mut self, outer: Outer, range: Range<usize>, fate: Fate) {
        let recipient = recipient::block(&self.bytes[range.clone()]);
        let comes_back =
            recipient == self.stamp.block && outer.envelope.destination == outer.envelope.source;
        self.slots.push(Slot { outer, range, fate, recipient, comes_back, lent: 0..0 });
    }

    /// Calls `act` once, with the lender's bytes if they can be kept from changing meanwhile, and
    /// else with every hole filled.
    pub(crate) fn with_lent(&mut self, mut act: impl FnMut(&mut Self, &[u8])) {
        let mut has_acted = false;
        if let Some(lender) = self.lender.clone() {
            lender.lend(&mut |lent| {
                has_acted = true;
                act(self, lent);
            });
        }
        if !has_acted {
            self.fill_holes();
            act(self, &[]);
        }
    }

    /// Copies in what was lent, for a link that needs each packet in one piece.
    pub(crate) fn fill_holes(&mut self) {
        self.fill_holes_below(usize::MAX);
        self.lender = None;
    }

    /// The same, of those that are too short for the kernel to gather at a gain.
    pub(crate) fn fill_short_holes(&mut self) {
        self.fill_holes_below(LEAST_HOLE_IN_A_TRAIN);
    }

    fn fill_holes_below(&mut self, length: usize) {
        if self.lender.is_some() {
            for index in self.sent..self.slots.len() {
                if self.slots[index].lent.len() < length && self.slots[index].fate != Fate::Sent {
                    self.fill_hole(index);
                }
            }
        }
    }

    pub(crate) fn fill_hole(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if let Some(lender) = self.lender.as_ref().filter(|_| !slot.lent.is_empty()) {
            lender.copy(slot.lent.start, &mut self.bytes[slot.hole()]);
            slot.lent = 0..0;
        }
    }

    /// Copies a packet out, with its payload straight from the lender.
    #[inline]
    pub(crate) fn copy_packet(&self, index: usize, into: &mut [u8]) {
        let slot = &self.slots[index];
        let Some(lender) = self.lender.as_ref().filter(|_| !slot.lent.is_empty()) else {
            return into.copy_from_slice(&self.bytes[slot.range.clone()]);
        };
        let (head, rest) = into.split_at_mut(slot.hole().start - slot.range.start);
        head.copy_from_slice(&self.bytes[slot.range.start..slot.hole().start]);
        lender.copy(slot.lent.start, &mut rest[..slot.lent.len()]);
    }

    /// Writes the ICRC of a packet whose outer headers are final.
    pub(crate) fn seal(&mut self, index: usize, lent: &[u8]) {
        let slot = &mut self.slots[index];
        let hole = slot.hole();
        let network = slot.outer.network();
        let head = &self.bytes[slot.range.start..hole.start];
        let icrc = icrc::compute_gathered(&network, head, &lent[slot.lent.clone()]);
        self.bytes[hole.end..slot.range.end].copy_from_slice(&icrc.to_le_bytes());
        if let Fate::Damage(bit) = slot.fate {
            flip(&mut self.bytes[slot.range.clone()], bit);
        }
    }

    /// The bytes of a run of packets: the batch's own, with what was lent in each hole.
    pub(crate) fn pieces<'a>(
        &'a self,
        run: Range<usize>,
        lent: &'a [u8],
        mut visit: impl FnMut(&'a [u8]),
    ) {
        let mut start = self.slots[run.start].range.start;
        for slot in self.slots[run.clone()].iter().filter(|slot| !slot.lent.is_empty()) {
            visit(&self.bytes[start..slot.hole().start]);
            visit(&lent[slot.lent.clone()]);
            start = slot.hole().end;
        }
        visit(&self.bytes[start..self.slots[run.end - 1].range.end]);
    }
}

pub(crate) fn flip(datagram: &mut [u8], bit: usize) {
    datagram[bit / 8] ^= 1 << (bit % 8);
}

impl Outbox for Batch {
    fn room(&mut self) -> Option<&mut [u8; MAX_PACKET_LEN]> {
        let used = self.used();
        let room = self.bytes[..BYTES - icrc::LEN].get_mut(used..)?.first_chunk_mut()?;
        (self.slots.len() < PACKETS).then_some(room)
    }

    fn commit(&mut self, route: &Route, length: usize) {
        let range = self.used()..self.used() + length + icrc::LEN;
        let outer = match Opcode(self.bytes[range.start]) {
            Opcode::CNP => self.stamp.outer_of_cnp(route),
            _ => self.stamp.outer(route),
        };
        self.add_slot(outer, range, Fate::Send);
    }

    fn commit_lent(&mut self, route: &Route, length: usize, loan: Loan<'_>) {
        self.commit(route, length);
        let Some(slot) = self.slots.last_mut() else { return };
        slot.lent = loan.range.clone();
        if !Arc::ptr_eq(self.lender.get_or_insert_with(|| Arc::clone(loan.lender)), loan.lender) {
            loan.copy_to(&mut self.bytes[slot.hole()]);
            slot.lent = 0..0;
        }
    }
}
