//! Without acknowledgements: the sender of UC and UD, and the receiver of UC.

use softrnic_packet::Psn;

use super::assemble::{Assembly, receive_status};
use super::core::Core;
use super::{Arrival, segment};
use crate::engine::Shared;
use crate::error::require;
use crate::outbox::Quantum;
use crate::{DropReason, QpState, Status};

/// Sends each packet once. A request is complete when its last packet has left.
#[derive(Default)]
pub(super) struct Sender {
    /// The packets of the oldest request that have left.
    sent: u32,
}

impl Sender {
    pub(super) fn has_begun(&self) -> bool {
        self.sent > 0
    }

    pub(super) fn has_packets(&self, core: &Core, shared: &Shared) -> bool {
        let may_send =
            core.state() == QpState::Rts || core.state() == QpState::Sqd && self.has_begun();
        may_send
            && core.throttle.is_open(shared.now)
            && core.sends.oldest().is_some_and(|wqe| !wqe.op.is_local())
    }

    pub(super) fn transmit(
        &mut self,
        quantum: &mut Quantum<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        // Each datagram has a peer and a priority of its own, and the quantum's room is for one
        // peer.
        let peer = core.next_peer();
        while quantum.has_room()
            && self.has_packets(core, shared)
            && core.next_peer() == peer
            && shared.pauses.stopped.holds(core.next_route()).is_none()
        {
            let Some(status) = self.send_next(quantum, core, shared) else { continue };
            self.sent = 0;
            match status {
                Status::Success => core.complete_send(status, shared),
                _ => core.fail_send(status, shared),
            }
        }
    }

    /// Returns the oldest request's status, once it has one.
    fn send_next(
        &mut self,
        quantum: &mut Quantum<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Option<Status> {
        let wqe = core.sends.oldest()?;
        if wqe.addressee.is_some() && wqe.length > core.path.mtu.bytes() {
            // Nothing is sent, and no error is reported (C10-93.1.1).
            core.count_drop(DropReason::OversizedDatagram, shared);
            return Some(Status::Success);
        }
        let (seq, access_check) = (wqe.seqs.start + self.sent, core.access_check(&shared.regions));
        if segment::send(core, wqe, seq..seq + 1, false, access_check, quantum).is_err() {
            return Some(Status::LocalProtection);
        }
        let is_last = seq + 1 == wqe.seqs.end;
        self.sent += 1;
        core.charge(quantum, shared);
        is_last.then_some(Status::Success)
    }
}

/// Gives up a message at its first gap, and starts afresh at any FIRST or ONLY.
#[derive(Default)]
pub(super) struct UcReceiver {
    expected: Psn,
    assembly: Assembly,
}

impl UcReceiver {
    pub(super) fn receive(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        self.accept(arrival, core, shared).inspect_err(|&refusal| {
            // A half-filled receive stays posted, and the next message fills it from the start.
            self.assembly = Assembly::Idle;
            if let Some(status) = receive_status(refusal) {
                core.fail_recv(status, shared);
            }
        })
    }

    fn accept(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let psn = arrival.packet.headers.bth.psn;
        if arrival.operation.position().starts() {
            self.assembly = Assembly::Idle;
        } else {
            let follows = psn == self.expected && !matches!(self.assembly, Assembly::Idle);
            require(follows, DropReason::OutOfSequence)?;
        }
        self.expected = psn + 1;
        self.assembly.accept(arrival, core, shared)
    }
}
