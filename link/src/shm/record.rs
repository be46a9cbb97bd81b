//! A packet in a ring: the fields of its outer headers that differ from packet to packet, round
//! its bytes from BTH to ICRC.

use softrnic_packet::{Envelope, Gid, icrc};

use crate::batch::Slot;
use crate::{Arrival, Batch, Outer};

/// The destination. With the length before it and a BTH after it, the payload is aligned.
const HEAD: usize = size_of::<Gid>();
/// The traffic class and the hop limit.
const TAIL: usize = 2;

pub(super) fn length(slot: &Slot) -> usize {
    HEAD + slot.range.len() + TAIL
}

#[inline]
pub(super) fn write(batch: &Batch, index: usize, lent: &[u8], mut room: &mut [u8]) {
    let envelope = &batch.slots[index].outer.envelope;
    let mut put = |piece: &[u8]| {
        room.split_off_mut(..piece.len()).expect("the room is of its length").copy_from_slice(piece)
    };
    put(&envelope.destination.0);
    batch.pieces(index..index + 1, lent, &mut put);
    put(&[envelope.traffic_class, envelope.hop_limit]);
}

/// `envelope` is that of the ring. It is for the caller to check the destination.
#[inline]
pub(super) fn read<T>(
    record: &[u8],
    mut envelope: Envelope,
    take: impl FnOnce(Arrival<'_>) -> T,
) -> Option<T> {
    let (&destination, rest) = record.split_first_chunk()?;
    let (datagram, &[traffic_class, hop_limit]) = rest.split_last_chunk()?;
    envelope.destination = Gid(destination);
    envelope.traffic_class = traffic_class;
    envelope.hop_limit = hop_limit;
    let outer = &Outer::of_socket(envelope);
    let is_packet = datagram.len() <= softrnic_qp::MAX_PACKET_LEN + icrc::LEN;
    is_packet.then(|| {
        take(Arrival { outer, datagram, intact: icrc::verify(&outer.network(), datagram) })
    })
}
