//! Cutting a GSO or GRO train back into its packets.
//!
//! On loopback or veth a sniffer sees many packets as one datagram. All but the last have one
//! size, which the capture does not record. Each has the ICRC that is right for its own length,
//! and for an IPv4 ID that counts up from the datagram's.

use softrnic_packet::{Bth, FrameView, Network, Opcode, icrc};

use super::LONGEST_PACKET;

const SHORTEST_PACKET: usize = Bth::LEN + icrc::LEN;
/// A payload may look like a BTH at many places.
const MOST_TRIES: usize = 16;

/// The size of the packets, if `view` is a train.
pub(super) fn packet_size(view: &FrameView<'_>) -> Option<usize> {
    let Network::Udp(_) = view.network else { return None };
    let longest = LONGEST_PACKET.min(view.announced_len - SHORTEST_PACKET).min(view.datagram.len());
    // Two tries at each test, since any one packet may be corrupt.
    let looks_right =
        |&size: &usize| (1..=2).any(|index| opens_packet(view.datagram, index * size));
    let is_right = |&size: &usize| {
        packets(view, size).take(2).any(|packet| icrc::verify(&packet.network, packet.datagram))
    };
    (SHORTEST_PACKET..=longest).step_by(4).filter(looks_right).take(MOST_TRIES).find(is_right)
}

/// Whether `offset` holds a known opcode, and the version and partition of the first BTH.
fn opens_packet(datagram: &[u8], offset: usize) -> bool {
    datagram.get(offset..offset + 4).is_some_and(|bth| {
        bth[1] & 0x0f == 0 && bth[2..] == datagram[2..4] && Opcode(bth[0]).split().is_some()
    })
}

/// The packets of a train, as they would be on a wire.
pub(super) fn packets<'a>(
    train: &FrameView<'a>,
    size: usize,
) -> impl Iterator<Item = FrameView<'a>> {
    let train = *train;
    train.datagram.chunks(size).enumerate().map(move |(index, datagram)| {
        let mut packet = train;
        (packet.datagram, packet.trailer) = (datagram, &[]);
        packet.announced_len = size.min(train.announced_len - index * size);
        if let Network::Udp(envelope) = &mut packet.network {
            envelope.identification = envelope.identification.wrapping_add(index as u16);
        }
        packet
    })
}
