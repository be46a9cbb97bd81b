//! Cutting a GSO or GRO batch back into its packets.
//!
//! On loopback or veth, a packet socket sees many packets as one datagram. All but the last have
//! one size, which is not recorded. Each has the ICRC that is right for its own length, and for an
//! IPv4 ID that counts up from the datagram's.

use crate::{Bth, FrameView, Mtu, Network, Opcode, icrc};

const SHORTEST_PACKET: usize = Bth::LEN + icrc::LEN;
/// A full payload, and room for any headers.
const LONGEST_PACKET: usize = Mtu::B4096.bytes() as usize + 64;
/// A payload may look like a BTH at many places.
const MOST_TRIES: usize = 16;

impl FrameView<'_> {
    /// The packets as they would be on a wire, if this is a GSO batch. Its own ICRC is then wrong.
    pub fn train(self) -> Option<impl Iterator<Item = Self>> {
        let Network::Udp(_) = self.network else { return None };
        let longest = self
            .announced_len
            .saturating_sub(SHORTEST_PACKET)
            .min(LONGEST_PACKET)
            .min(self.datagram.len());
        // Two tries at each test, since any one packet may be corrupt.
        let looks_right = |&size: &usize| (1..=2).any(|index| self.opens_packet(index * size));
        let is_right = |&size: &usize| {
            self.cut(size).take(2).any(|packet| icrc::verify(&packet.network, packet.datagram))
        };
        let size = (SHORTEST_PACKET..=longest)
            .step_by(4)
            .filter(looks_right)
            .take(MOST_TRIES)
            .find(is_right)?;
        Some(self.cut(size))
    }

    /// Whether `offset` holds a known opcode, and the version and partition of the first BTH.
    fn opens_packet(&self, offset: usize) -> bool {
        let is_like_the_first = |bth: &[u8]| bth[1] & 0x0f == 0 && bth[2..] == self.datagram[2..4];
        self.datagram
            .get(offset..offset + 4)
            .is_some_and(|bth| is_like_the_first(bth) && Opcode(bth[0]).split().is_some())
    }

    fn cut(self, size: usize) -> impl Iterator<Item = Self> {
        self.datagram.chunks(size).enumerate().map(move |(index, datagram)| {
            let mut packet = self;
            packet.datagram = datagram;
            packet.trailer = &[];
            packet.announced_len = size.min(self.announced_len.saturating_sub(index * size));
            if let Network::Udp(envelope) = &mut packet.network {
                envelope.identification = envelope.identification.wrapping_add(index as u16);
            }
            packet
        })
    }
}
