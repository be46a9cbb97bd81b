//! From SEND and WRITE packets, taken in order, to memory and completions. RC and UC share this.

use softrnic_packet::{Kind, Mtu, Position, Reth};

use super::Arrival;
use super::core::Core;
use crate::engine::Shared;
use crate::error::require;
use crate::{Access, CompletionKind, DropReason, Status, limits};

/// The message that has begun and not ended.
#[derive(Clone, Copy, Default)]
pub(super) enum Assembly {
    #[default]
    Idle,
    Send {
        received: u32,
    },
    Write {
        whole: Reth,
        received: u32,
    },
}

impl Assembly {
    pub(super) fn holds_receive(self) -> bool {
        matches!(self, Self::Send { .. })
    }

    /// Executes one packet. A refused packet leaves the assembly as it was, ready for a retry.
    pub(super) fn accept(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let (headers, position) = (&arrival.packet.headers, arrival.operation.position());
        check_payload(arrival.packet.payload, position, core.path.mtu)?;
        match (&mut *self, arrival.operation.kind(), position.starts(), &headers.reth) {
            (Self::Idle, Kind::Send, true, _) => {
                *self = Self::Send { received: send(0, arrival, core, shared)? };
            }
            (Self::Send { received }, Kind::Send, false, _) => {
                *received = send(*received, arrival, core, shared)?;
            }
            (Self::Idle, Kind::Write, true, Some(whole)) => {
                check_target(whole, Access::REMOTE_WRITE, core, shared)?;
                let received = write(whole, 0, arrival, core, shared)?;
                *self = Self::Write { whole: *whole, received };
            }
            (Self::Write { whole, received }, Kind::Write, false, _) => {
                *received = write(whole, *received, arrival, core, shared)?;
            }
            _ => return Err(DropReason::OpcodeOrder),
        }
        if position.ends() {
            *self = Self::Idle;
        }
        Ok(())
    }
}

/// The status for the oldest receive, if a refusal was that receive's own fault.
pub(super) fn receive_status(refusal: DropReason) -> Option<Status> {
    match refusal {
        DropReason::ReceiveTooShort => Some(Status::LocalLength),
        DropReason::BadLocalBuffer => Some(Status::LocalProtection),
        _ => None,
    }
}

/// Checks the whole range of a WRITE or READ, before any of it is touched.
pub(super) fn check_target(
    reth: &Reth,
    access: Access,
    core: &Core,
    shared: &Shared,
) -> Result<(), DropReason> {
    core.allow(access)?;
    require(reth.length <= limits::MESSAGE_BYTES, DropReason::BadLength)?;
    // An empty range has no key or address to check (C9-88).
    if reth.length > 0 {
        let access_check = core.access_check(&shared.regions);
        access_check.remote(reth.rkey, reth.address, reth.length as usize, access)?;
    }
    Ok(())
}

/// FIRST and MIDDLE are full, and LAST is not empty (C9-92).
fn check_payload(payload: &[u8], position: Position, mtu: Mtu) -> Result<(), DropReason> {
    let full = mtu.bytes() as usize;
    let least = match position {
        Position::First | Position::Middle => full,
        Position::Last => 1,
        Position::Only => 0,
    };
    require((least..=full).contains(&payload.len()), DropReason::BadLength)
}

/// Returns how much of the message has now come.
fn send(
    offset: u32,
    arrival: &Arrival<'_>,
    core: &mut Core,
    shared: &mut Shared,
) -> Result<u32, DropReason> {
    let (headers, payload) = (&arrival.packet.headers, arrival.packet.payload);
    let (domain, qpn, received) = (core.init.domain, core.qpn, offset + payload.len() as u32);
    core.claim_receive(0, shared)?;
    core.fill_receive(offset, payload, shared)?;
    if let Some(rkey) = headers.invalidate {
        shared.regions.invalidate(rkey, domain, qpn)?;
    }
    if arrival.operation.position().ends() {
        core.complete_recv(headers, CompletionKind::Recv, received, shared);
    }
    Ok(received)
}

/// Returns how much of the message has now come.
fn write(
    whole: &Reth,
    offset: u32,
    arrival: &Arrival<'_>,
    core: &mut Core,
    shared: &mut Shared,
) -> Result<u32, DropReason> {
    let (headers, payload) = (&arrival.packet.headers, arrival.packet.payload);
    let received = offset + payload.len() as u32;
    let ends = arrival.operation.position().ends();
    let fits = if ends { received == whole.length } else { received < whole.length };
    require(fits, DropReason::BadLength)?;
    // The immediate data comes last, so a WRITE can meet RNR in the middle of a message.
    if headers.immediate.is_some() {
        core.claim_receive(0, shared)?;
    }
    if !payload.is_empty() {
        // The region may have gone since the first packet.
        let (access_check, address) =
            (core.access_check(&shared.regions), whole.address + u64::from(offset));
        access_check
            .remote(whole.rkey, address, payload.len(), Access::REMOTE_WRITE)?
            .write(payload);
    }
    shared.remote_writes += u64::from(ends);
    if headers.immediate.is_some() {
        core.complete_recv(headers, CompletionKind::RecvWrite, received, shared);
    }
    Ok(received)
}
