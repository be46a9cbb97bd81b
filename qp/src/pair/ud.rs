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
    let wqe = core.receives.oldest().ok_or(DropReason::NoReceive)?;
    let length = (Grh::LEN + packet.payload.len()) as u32;
    // The receive stays posted: anyone can send a long datagram, and must not end the queue pair.
    require(length <= wqe.capacity, DropReason::ReceiveTooShort)?;

    let grh = arrival.network.to_grh_bytes(packet.wire_len() + icrc::LEN);
    let gate = shared.regions.of(core.init.domain);
    let put = |offset, bytes| gate.scatter(core.receives.sges(wqe), offset, bytes);
    if put(0, &grh).and_then(|()| put(Grh::LEN as u32, packet.payload)).is_err() {
        core.fail_recv(Status::LocalProtection, shared);
        return Err(DropReason::BadLocalBuffer);
    }
    core.complete_recv(&packet.headers, CompletionKind::Recv, length, shared);
    Ok(())
}
