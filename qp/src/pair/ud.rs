//! Receiving datagrams.

use softrnic_packet::{Grh, icrc};

use super::Arrival;
use super::core::Core;
use crate::engine::Shared;
use crate::error::require;
use crate::{CompletionKind, DropReason, Status};

/// Delivers the network header and then the payload. The PSN is not looked at.
pub(super) fn receive(
    arrival: &Arrival<'_>,
    core: &mut Core,
    shared: &mut Shared,
) -> Result<(), DropReason> {
    let packet = arrival.packet;
    require(
        packet.headers.deth.map(|deth| deth.qkey) == core.attributes.qkey,
        DropReason::BadQkey,
    )?;
    require(packet.payload.len() <= core.path.mtu.bytes() as usize, DropReason::BadLength)?;
    let length = (Grh::LEN + packet.payload.len()) as u32;
    // A short receive stays posted: anyone can send a long datagram, and must not end the queue
    // pair.
    core.claim_receive(length, shared)?;

    let grh = arrival.network.to_grh_bytes(packet.wire_len() + icrc::LEN);
    let mut put = |offset, bytes| core.fill_receive(offset, bytes, shared);
    if put(0, &grh).and_then(|()| put(Grh::LEN as u32, packet.payload)).is_err() {
        core.fail_recv(Status::LocalProtection, shared);
        return Err(DropReason::BadLocalBuffer);
    }
    core.complete_recv(&packet.headers, CompletionKind::Recv, length, shared);
    Ok(())
}
