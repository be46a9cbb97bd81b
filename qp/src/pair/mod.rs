//! A queue pair: the checks that all services share, and the way to each service's own code.

mod assemble;
mod core;
mod marks;
mod post;
mod queues;
mod rc;
mod receives;
mod segment;
mod ud;
mod unreliable;

use softrnic_packet::{Bth, Network, Operation, Packet, Qpn, Service};

use self::core::Core;
use self::rc::Rc;
pub(crate) use self::rc::Unanswered;
pub(crate) use self::receives::RecvQueue;
use self::unreliable::{Sender, UcReceiver};
use crate::engine::Shared;
use crate::error::require;
use crate::outbox::Quantum;
use crate::path::{Load, PathId, Peer, Resource};
use crate::time::earlier;
use crate::{
    BacklogOf, DropReason, Error, Event, QpAttributes, QpInit, QpState, QpStatus, QpType,
    RecvRequest, Room, Route, SendRequest, Time, transition,
};

/// A well-formed packet on its way to a queue pair.
pub(crate) struct Arrival<'a> {
    pub(crate) now: Time,
    pub(crate) network: &'a Network,
    pub(crate) service: Service,
    pub(crate) operation: Operation,
    pub(crate) packet: &'a Packet<'a>,
    /// From the BTH to the end of the pad.
    pub(crate) length: usize,
}

pub(crate) struct QueuePair {
    core: Core,
    transport: Transport,
    /// The state whose one event has been raised.
    announced: Option<QpState>,
    first_packet: FirstPacket,
}

/// Whether the peer has been heard since RESET, which stands in for a lost RTU.
#[derive(PartialEq)]
enum FirstPacket {
    Awaited,
    Come,
    Reported,
}

#[expect(
    clippy::large_enum_variant,
    reason = "RC is the usual one, and a box would cost it a load"
)]
enum Transport {
    Rc(Rc),
    Uc(Sender, UcReceiver),
    Ud(Sender),
}

impl QueuePair {
    pub(crate) fn new(qpn: Qpn, init: QpInit) -> Self {
        let transport = match init.qp_type {
            QpType::Rc => Transport::Rc(Rc::default()),
            QpType::Uc => Transport::Uc(Sender::default(), UcReceiver::default()),
            QpType::Ud => Transport::Ud(Sender::default()),
        };
        Self {
            core: Core::new(qpn, init),
            transport,
            first_packet: FirstPacket::Awaited,
            announced: None,
        }
    }

    pub(crate) fn init(&self) -> &QpInit {
        &self.core.init
    }

    pub(crate) fn status(&self) -> QpStatus {
        let Core { qpn, init, attributes, counters, sends, receives, .. } = &self.core;
        QpStatus {
            qpn: *qpn,
            qp_type: init.qp_type,
            attributes: *attributes,
            sends: sends.len(),
            receives: receives.len(),
            counters: counters.clone(),
        }
    }

    /// True once, after the first packet from the peer.
    pub(crate) fn take_first_packet(&mut self) -> bool {
        let has_come = self.first_packet == FirstPacket::Come;
        if has_come {
            self.first_packet = FirstPacket::Reported;
        }
        has_come
    }

    pub(crate) fn attributes(&self) -> QpAttributes {
        self.core.attributes
    }

    pub(crate) fn modify(
        &mut self,
        change: &QpAttributes,
        shared: &mut Shared,
    ) -> Result<(), Error> {
        transition::check(self.core.init.qp_type, self.core.state(), change, &shared.config)?;
        require(
            (self.core.state(), change.state) != (QpState::Sqd, QpState::Sqd) || self.is_drained(),
            Error::Invalid("the send queue is still draining: wait for its event"),
        )?;
        let mut queued = (0..).map_while(|index| self.core.sends.get(index));
        require(
            change.max_rd_atomic != Some(0) || !queued.any(|wqe| wqe.op.is_rd_atomic()),
            Error::Invalid("max_rd_atomic cannot be 0 while a READ or atomic is posted"),
        )?;
        if change.state != self.core.state() {
            self.announced = None;
        }
        match change.state {
            QpState::Reset => {
                let before = std::mem::replace(self, Self::new(self.core.qpn, self.core.init));
                self.core.counters = before.core.counters;
                before.core.path_id.inspect(|&path| shared.paths.detach(path));
                if before.core.has_bound_a_window {
                    shared.regions.unbind_windows_of(self.core.qpn);
                }
            }
            QpState::Error => self.core.enter_error(shared),
            _ => self.core.apply(change, &shared.config),
        }
        if let Transport::Rc(rc) = &mut self.transport {
            if change.route.is_some() {
                self.core.attach_path(shared);
            }
            rc.apply(change, &self.core, shared);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn post_send(
        &mut self,
        request: &SendRequest<'_>,
        route: Option<Route>,
    ) -> Result<(), Error> {
        post::send(&mut self.core, request, route)
    }

    pub(crate) fn check_send(
        &self,
        request: &SendRequest<'_>,
        route: Option<Route>,
        earlier: usize,
    ) -> Result<(), Error> {
        post::check_send(&self.core, request, route, earlier).map(drop)
    }

    pub(crate) fn outstanding_sends(&self) -> usize {
        self.core.sends.len()
    }

    pub(crate) fn is_streaming(&self) -> bool {
        matches!(&self.transport, Transport::Rc(rc) if rc.requester.is_streaming(&self.core))
    }

    pub(crate) fn post_recv(&mut self, request: &RecvRequest<'_>) -> Result<(), Error> {
        post::recv(&mut self.core, request)
    }

    pub(crate) fn receive(&mut self, arrival: &Arrival<'_>, shared: &mut Shared) {
        self.core.counters.count_received(arrival.length);
        if let Err(reason) = self.take(arrival, shared) {
            shared.note_drop(reason, &arrival.packet.headers);
            self.core.count_drop(reason, shared);
        }
    }

    pub(crate) fn receive_cnp(&mut self, network: &Network, bth: &Bth, shared: &mut Shared) {
        if let Err(reason) = self.core.hear_cnp(network, bth, shared) {
            self.core.count_drop(reason, shared);
        }
    }

    fn take(&mut self, arrival: &Arrival<'_>, shared: &mut Shared) -> Result<(), DropReason> {
        self.admit(arrival, shared)?;
        let core = &mut self.core;
        core.note_mark(arrival, shared);
        match &mut self.transport {
            Transport::Rc(rc) => rc.receive(arrival, core, shared),
            Transport::Uc(_, receiver) => receiver.receive(arrival, core, shared),
            Transport::Ud(_) => ud::receive(arrival, core, shared),
        }
    }

    /// What fails here is dropped in silence: it may be from anyone.
    fn admit(&mut self, arrival: &Arrival<'_>, shared: &mut Shared) -> Result<(), DropReason> {
        let core = &self.core;
        require(arrival.service == core.init.qp_type.service(), DropReason::WrongService)?;
        let ready = match core.state() {
            QpState::Rts | QpState::Sqd => true,
            QpState::Rtr | QpState::Sqe => !arrival.operation.kind().is_response(),
            _ => false,
        };
        require(ready, DropReason::WrongState)?;
        require(core.path.pkey.admits(arrival.packet.headers.bth.pkey), DropReason::BadPkey)?;
        if core.init.qp_type == QpType::Ud {
            return Ok(());
        }
        require(arrival.network.source() == core.path.route.gid, DropReason::WrongPeer)?;
        if self.first_packet == FirstPacket::Awaited {
            self.first_packet = FirstPacket::Come;
            shared
                .events
                .extend((core.state() == QpState::Rtr).then_some(Event::Established(core.qpn)));
        }
        Ok(())
    }

    /// Raises an event once for each stay in a state.
    fn announce(&mut self, event: fn(Qpn) -> Event, shared: &mut Shared) {
        if self.announced.replace(self.core.state()) != Some(self.core.state()) {
            shared.events.push_back(event(self.core.qpn));
        }
    }

    /// Whether no send has begun and not ended.
    fn is_drained(&self) -> bool {
        match &self.transport {
            Transport::Rc(rc) => {
                self.core.sends.oldest().is_none_or(|wqe| !rc.requester.has_begun(wqe))
            }
            Transport::Uc(sender, _) | Transport::Ud(sender) => !sender.has_begun(),
        }
    }

    pub(crate) fn has_packets(&self, shared: &Shared) -> bool {
        match &self.transport {
            Transport::Rc(rc) => rc.has_packets(&self.core, shared),
            Transport::Uc(sender, _) | Transport::Ud(sender) => {
                sender.has_packets(&self.core, shared)
            }
        }
    }

    pub(crate) fn next_route(&self) -> &Route {
        self.core.next_route()
    }

    pub(crate) fn next_peer(&self) -> Peer {
        self.core.next_peer()
    }

    pub(crate) fn state(&self) -> QpState {
        self.core.state()
    }

    /// Takes what the link has said of the peer.
    pub(crate) fn set_link(&mut self, room: Room, shared: &mut Shared) {
        if let Some(path) = self.core.path_id {
            shared.paths[path].set_link(room.lossless_window, &shared.config);
            self.core.is_link_lossless = room.lossless_window.is_some();
        }
    }

    pub(crate) fn owes_only_ack(&self) -> bool {
        matches!(&self.transport, Transport::Rc(rc) if rc.responder.owes_only_ack(&self.core))
    }

    pub(crate) fn transmit_ack(&mut self, quantum: &mut Quantum<'_>, shared: &mut Shared) {
        if let Transport::Rc(rc) = &mut self.transport {
            rc.responder.transmit(quantum, &mut self.core, shared);
            self.core.counters.count_sent(quantum);
        }
    }

    pub(crate) fn transmit(&mut self, quantum: &mut Quantum<'_>, shared: &mut Shared) {
        match &mut self.transport {
            Transport::Rc(rc) => rc.transmit(quantum, &mut self.core, shared),
            Transport::Uc(sender, _) | Transport::Ud(sender) => {
                sender.transmit(quantum, &mut self.core, shared);
            }
        }
        self.core.counters.count_sent(quantum);
    }

    /// Does what follows from any change: local work, flushing, and the state's event.
    #[inline]
    pub(crate) fn settle(&mut self, shared: &mut Shared) {
        if self.core.state() != QpState::Rts
            || self.core.sends.oldest().is_some_and(|wqe| wqe.op.is_local())
        {
            self.settle_the_unusual(shared);
        }
    }

    #[cold]
    fn settle_the_unusual(&mut self, shared: &mut Shared) {
        self.core.run_local_work(shared);
        self.core.flush(shared);
        match self.core.state() {
            QpState::Sqd if self.is_drained() => self.announce(Event::Drained, shared),
            QpState::Error if self.core.init.srq.is_some() => {
                self.announce(Event::LastReceive, shared)
            }
            _ => {}
        }
    }

    pub(crate) fn load(&self) -> Option<Load> {
        match &self.transport {
            Transport::Rc(rc) if !self.core.sends.is_empty() => rc.requester.load(&self.core),
            _ => None,
        }
    }

    /// What it waits for under this ticket, if it still does.
    pub(crate) fn wait_of(&self, ticket: u64) -> Option<Resource> {
        let Transport::Rc(rc) = &self.transport else { return None };
        rc.requester.wait_of(ticket).filter(|_| !self.core.sends.is_empty())
    }

    /// Returns whether it can now send.
    pub(crate) fn stop_waiting(&mut self, shared: &Shared) -> bool {
        let Transport::Rc(rc) = &mut self.transport else { return false };
        rc.requester.stop_waiting(&self.core, shared)
    }

    /// Returns whether it has stopped waiting.
    pub(crate) fn probe_with(&mut self, other: Unanswered, shared: &mut Shared) -> bool {
        let Transport::Rc(rc) = &mut self.transport else { return false };
        rc.requester.probe_with(other, &self.core, shared)
    }

    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let retry = match &self.transport {
            Transport::Rc(rc) => rc.deadline(&self.core),
            _ => None,
        };
        earlier(retry, earlier(self.core.throttle.deadline(now), self.core.notifier.deadline()))
    }

    pub(crate) fn handle_timeout(
        &mut self,
        shared: &mut Shared,
        backlog: &mut BacklogOf<'_>,
    ) -> Option<(PathId, Unanswered)> {
        self.core.notify(shared);
        let Transport::Rc(rc) = &mut self.transport else { return None };
        self.core.path_id.zip(rc.handle_timeout(&mut self.core, shared, backlog))
    }
}
