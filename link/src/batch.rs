//! A batch of outgoing packets, laid end to end so that the kernel can take a run of them whole.
//!
//! A long payload stays in its region, and leaves a hole of its size here.

use std::ops::Range;
use std::sync::Arc;

use softrnic_packet::{Opcode, Operation, Service, icrc};
use softrnic_qp::{MAX_PACKET_LEN, Outbox, QpnPrefix, Room, Route, ZeroCopyRef, ZeroCopySource};

use crate::outer::{HeaderTemplate, Outer};
use crate::{Transmitted, recipient};

/// Eight full GSO batches: enough to spread a system call's cost, and still in the L2 cache.
const BYTES: usize = 483 << 10;
const PACKETS: usize = 256;
/// Below this, a copy costs less than cutting a GSO batch into further pieces for the kernel to
/// gather.
const LEAST_GSO_HOLE: usize = 2048;
/// The most holes in one `Batch` that leaves by UDP.
pub(crate) const MAX_HOLES: usize = BYTES / LEAST_GSO_HOLE;

/// The buffer that an engine builds its packets in.
pub struct Batch {
    pub(crate) bytes: Box<[u8]>,
    pub(crate) slots: Vec<Slot>,
    template: HeaderTemplate,
    /// The one region that payloads are borrowed from. Any other's are copied.
    source: Option<Arc<dyn ZeroCopySource>>,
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
    pub(crate) recipient: QpnPrefix,
    /// It is for this very device. Faults and the capture meet it once, on its way in.
    pub(crate) comes_back: bool,
    /// The source's bytes that belong just before the ICRC, where the batch has a hole for them.
    pub(crate) zero_copy: Range<usize>,
}

impl Slot {
    /// Where the zero-copy payload belongs in the batch.
    pub(crate) fn hole(&self) -> Range<usize> {
        let end = self.range.end - icrc::LEN;
        end - self.zero_copy.len()..end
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
    pub(crate) fn new(template: HeaderTemplate) -> Self {
        Self {
            bytes: vec![0; BYTES].into(),
            slots: Vec::with_capacity(PACKETS),
            template,
            source: None,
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
        (self.source, self.sent, self.faulted) = (None, 0, 0);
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

    /// Zero-copy references end with the call, so unsent packets get copies of their payloads.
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

    /// Each packet from BTH to ICRC. Unless a payload is zero-copy, they are as a link has sent
    /// them.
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
        let recipient = recipient::qpn_prefix(&self.bytes[range.clone()]);
        let comes_back = recipient == self.template.qpn_prefix
            && outer.envelope.destination == outer.envelope.source;
        self.slots.push(Slot { outer, range, fate, recipient, comes_back, zero_copy: 0..0 });
    }

    /// Calls `act` once, with the source's bytes if they can be kept from changing meanwhile, and
    /// else with every hole filled.
    pub(crate) fn with_source_bytes(&mut self, mut act: impl FnMut(&mut Self, &[u8])) {
        let mut has_acted = false;
        if let Some(source) = self.source.clone() {
            source.with_bytes(&mut |source_bytes| {
                has_acted = true;
                act(self, source_bytes);
            });
        }
        if !has_acted {
            self.fill_holes();
            act(self, &[]);
        }
    }

    /// Copies in the zero-copy payloads, for a link that needs each packet in one piece.
    pub(crate) fn fill_holes(&mut self) {
        self.fill_holes_below(usize::MAX);
        self.source = None;
    }

    /// The same, of those that are too short for the kernel to gather at a gain.
    pub(crate) fn fill_short_holes(&mut self) {
        self.fill_holes_below(LEAST_GSO_HOLE);
    }

    fn fill_holes_below(&mut self, length: usize) {
        if self.source.is_some() {
            for index in self.sent..self.slots.len() {
                if self.slots[index].zero_copy.len() < length
                    && self.slots[index].fate != Fate::Sent
                {
                    self.fill_hole(index);
                }
            }
        }
    }

    pub(crate) fn fill_hole(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if let Some(source) = self.source.as_ref().filter(|_| !slot.zero_copy.is_empty()) {
            source.copy(slot.zero_copy.start, &mut self.bytes[slot.hole()]);
            slot.zero_copy = 0..0;
        }
    }

    /// Copies a packet out, with its payload straight from the source.
    #[inline]
    pub(crate) fn copy_packet(&self, index: usize, into: &mut [u8]) {
        let slot = &self.slots[index];
        let Some(source) = self.source.as_ref().filter(|_| !slot.zero_copy.is_empty()) else {
            return into.copy_from_slice(&self.bytes[slot.range.clone()]);
        };
        let (head, rest) = into.split_at_mut(slot.hole().start - slot.range.start);
        head.copy_from_slice(&self.bytes[slot.range.start..slot.hole().start]);
        source.copy(slot.zero_copy.start, &mut rest[..slot.zero_copy.len()]);
    }

    /// Writes the ICRC of a packet whose outer headers are final.
    pub(crate) fn seal(&mut self, index: usize, source_bytes: &[u8]) {
        let slot = &mut self.slots[index];
        let hole = slot.hole();
        let network = slot.outer.network();
        let head = &self.bytes[slot.range.start..hole.start];
        let icrc = icrc::compute_gathered(&network, head, &source_bytes[slot.zero_copy.clone()]);
        self.bytes[hole.end..slot.range.end].copy_from_slice(&icrc.to_le_bytes());
        if let Fate::Damage(bit) = slot.fate {
            flip(&mut self.bytes[slot.range.clone()], bit);
        }
    }

    /// The bytes of a run of packets: the batch's own, with a zero-copy payload in each hole.
    pub(crate) fn pieces<'a>(
        &'a self,
        run: Range<usize>,
        source_bytes: &'a [u8],
        mut visit: impl FnMut(&'a [u8]),
    ) {
        let mut start = self.slots[run.start].range.start;
        for slot in self.slots[run.clone()].iter().filter(|slot| !slot.zero_copy.is_empty()) {
            visit(&self.bytes[start..slot.hole().start]);
            visit(&source_bytes[slot.zero_copy.clone()]);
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
            Opcode::CNP => self.template.outer_of_cnp(route),
            _ => self.template.outer(route),
        };
        self.add_slot(outer, range, Fate::Send);
    }

    fn commit_zero_copy(&mut self, route: &Route, length: usize, reference: ZeroCopyRef<'_>) {
        self.commit(route, length);
        let Some(slot) = self.slots.last_mut() else { return };
        slot.zero_copy = reference.range.clone();
        if !Arc::ptr_eq(
            self.source.get_or_insert_with(|| Arc::clone(reference.source)),
            reference.source,
        ) {
            reference.copy_to(&mut self.bytes[slot.hole()]);
            slot.zero_copy = 0..0;
        }
    }
}
