//! The reliable connection: a requester and a responder that share only their queue pair.

mod replies;
mod requester;
mod responder;
mod responses;
mod retry;
mod rtt_sampler;

use self::requester::Requester;
use self::responder::Responder;
pub(crate) use self::retry::Unanswered;
use super::Arrival;
use super::core::Core;
use crate::engine::Shared;
use crate::outbox::Quantum;
use crate::{BacklogOf, DropReason, QpAttributes, QpState, Time};

#[derive(Default)]
pub(super) struct Rc {
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// The halves take turns to go first, so that a long READ and a long WRITE share the wire.
    responder_first: bool,
}

impl Rc {
    pub(super) fn apply(&mut self, change: &QpAttributes, core: &Core, shared: &Shared) {
        if let Some(psn) = change.rq_psn {
            self.responder = Responder::new(psn);
        }
        if let Some(psn) = change.sq_psn {
            self.requester =
                Requester::new(psn, &core.attributes, shared.paths.read_piece(core.path.mtu));
        }
        if change.state == QpState::Sqd {
            self.requester.retune(&core.attributes);
        }
    }

    pub(super) fn receive(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        if arrival.operation.kind().is_response() {
            self.requester.receive(arrival, core, shared)
        } else {
            self.responder.receive(arrival, core, shared)
        }
    }

    pub(super) fn has_packets(&self, core: &Core, shared: &Shared) -> bool {
        self.responder.has_packets(core, shared) || self.requester.has_packets(core, shared)
    }

    pub(super) fn transmit(
        &mut self,
        quantum: &mut Quantum<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        if self.responder_first {
            self.responder.transmit(quantum, core, shared);
        }
        self.requester.transmit(quantum, core, shared);
        // By default the responder goes last: an ACK is short, and so can end a GSO batch.
        self.responder.transmit(quantum, core, shared);
        self.responder_first = !self.responder_first && self.responder.owes_packets(core);
    }

    pub(super) fn deadline(&self, core: &Core) -> Option<Time> {
        self.requester.deadline().filter(|_| matches!(core.state(), QpState::Rts | QpState::Sqd))
    }

    pub(super) fn handle_timeout(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        backlog: &mut BacklogOf<'_>,
    ) -> Option<Unanswered> {
        self.deadline(core).filter(|&deadline| deadline <= shared.now)?;
        self.requester.expire(core, shared, backlog)
    }
}
