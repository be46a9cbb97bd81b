//! A batch of outgoing packets, laid end to end so that the kernel can take a run of them whole.

use std::ops::Range;

use softrnic_packet::{Envelope, Network, icrc};
use softrnic_qp::{MAX_PACKET_LEN, Outbox, Route};

/// Four full GSO trains: enough to spread a system call's cost, and still in the L2 cache.
const BYTES: usize = 242 << 10;
const PACKETS: usize = 256;

/// The buffer that an engine builds its packets in.
pub struct Batch {
    pub(crate) bytes: Box<[u8]>,
    pub(crate) slots: Vec<Slot>,
    /// The outer headers that the link puts on every packet.
    template: Envelope,
}

/// One packet of a batch.
pub(crate) struct Slot {
    pub(crate) envelope: Envelope,
    /// From BTH to ICRC.
    pub(crate) range: Range<usize>,
    pub(crate) fate: Fate,
}

/// What fault injection has decided for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Send,
    /// Flip this bit once the ICRC is in place.
    Damage(usize),
    /// It is lost, or a copy goes later.
    Withhold,
}

impl Batch {
    pub(crate) fn new(template: Envelope) -> Self {
        Self { bytes: vec![0; BYTES].into(), slots: Vec::with_capacity(PACKETS), template }
    }

    /// Whether it holds no packet.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Makes it ready for the next packets.
    pub fn clear(&mut self) {
        self.slots.clear();
    }

    fn used(&self) -> usize {
        self.slots.last().map_or(0, |slot| slot.range.end)
    }

    /// Adds a copy of a datagram, if there is room.
    pub(crate) fn push(&mut self, envelope: Envelope, datagram: &[u8], fate: Fate) -> bool {
        if self.room().is_none() {
            return false;
        }
        let range = self.used()..self.used() + datagram.len();
        self.bytes[range.clone()].copy_from_slice(datagram);
        self.slots.push(Slot { envelope, range, fate });
        true
    }

    /// Writes the ICRC of a packet that will leave with this IPv4 ID.
    pub(crate) fn seal(&mut self, index: usize, identification: u16) {
        let slot = &mut self.slots[index];
        let datagram = &mut self.bytes[slot.range.clone()];
        slot.envelope.identification = if slot.envelope.is_ipv4() { identification } else { 0 };
        icrc::seal(&Network::Udp(slot.envelope), datagram);
        if let Fate::Damage(bit) = slot.fate {
            flip(datagram, bit);
        }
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
        let mut envelope = self.template;
        envelope.destination = route.gid;
        envelope.traffic_class = route.traffic_class;
        envelope.hop_limit = route.hop_limit;
        let range = self.used()..self.used() + length + icrc::LEN;
        self.slots.push(Slot { envelope, range, fate: Fate::Send });
    }
}
