//! The connection manager's verbs, and what joins it to QP 1 and to the queue pairs.

use std::net::SocketAddr;

use softrnic_packet::cm::{self, CommId, Mad};
use softrnic_packet::{Bth, Deth, Headers, Opcode, Operation, Psn, Qpn, Service};

use super::{Engine, NO_SUCH_QP};
use crate::cm::{Effect, Local, Way};
use crate::config::Partition;
use crate::error::require;
use crate::outbox::Quantum;
use crate::pair::Arrival;
use crate::{
    CmOptions, CmPeer, CmState, DropReason, Error, Outbox, QpAttributes, QpState, QpType, Route,
    Terms, UserManagedQp,
};

/// These calls start timers, so tell the time first with [`Engine::set_time`].
impl Engine {
    /// `rdma_listen`, on a port of this type's space.
    pub fn listen(&mut self, qp_type: QpType, port: u16, backlog: u32) -> Result<(), Error> {
        self.manager.listen(qp_type, port, backlog)
    }

    /// Frees the port, and rejects the requests that wait there.
    pub fn stop_listening(&mut self, qp_type: QpType, port: u16) {
        self.manager.stop_listening(self.shared.now, qp_type, port);
    }

    /// The oldest request that waits at a port. Its name has to be [closed](Self::close).
    pub fn next_request(&mut self, qp_type: QpType, port: u16) -> Option<CommId> {
        self.manager.next_request(self.shared.now, qp_type, port)
    }

    /// `rdma_connect`, for an RC or UC queue pair in INIT, or any UD queue pair with a Q_Key.
    pub fn connect(
        &mut self,
        qpn: Qpn,
        listener: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<CommId, Error> {
        self.manager.connect(self.shared.now, self.local(qpn)?, listener, options)
    }

    /// `rdma_accept`, with a queue pair as for [`Engine::connect`].
    pub fn accept(&mut self, id: CommId, qpn: Qpn, options: &CmOptions<'_>) -> Result<(), Error> {
        self.manager.accept(self.shared.now, id, self.local(qpn)?, options)?;
        self.obey_manager();
        Ok(())
    }

    /// `rdma_reject`.
    pub fn reject(&mut self, id: CommId, private_data: &[u8]) -> Result<(), Error> {
        self.manager.reject(self.shared.now, id, private_data)
    }

    /// `rdma_disconnect`. The queue pairs at both ends go to ERROR.
    pub fn disconnect(&mut self, id: CommId) {
        self.manager.disconnect(self.shared.now, id);
        self.obey_manager();
    }

    /// `rdma_destroy_id`. It rejects or disconnects first if need be.
    pub fn close(&mut self, id: CommId) {
        self.manager.close(self.shared.now, id);
        self.obey_manager();
    }

    /// Where a connection stands, and what is known of its peer.
    pub fn query_connection(&self, id: CommId) -> Result<(CmState, &CmPeer), Error> {
        self.manager.get(id).map(|connection| (connection.state, &connection.peer))
    }

    /// How many connections are remembered, those in time-wait included.
    pub fn connections(&self) -> usize {
        self.manager.len()
    }

    /// How often a connection has come or changed its state.
    pub fn connection_changes(&self) -> u64 {
        self.manager.changes
    }

    fn local(&self, qpn: Qpn) -> Result<Local, Error> {
        let pair = &self.pairs.get(qpn).ok_or(NO_SUCH_QP)?.pair;
        let (QpAttributes { state, qkey, pkey_index, .. }, init) = (pair.attributes(), pair.init());
        require(
            state == QpState::Init || qkey.is_some(),
            Error::Invalid("the QP has to be in INIT to be connected"),
        )?;
        let index = pkey_index.unwrap_or(0);
        Ok(Local {
            partition: Partition { index, pkey: self.shared.config.pkeys[usize::from(index)] },
            qpn,
            qp_type: init.qp_type,
            qkey: qkey.unwrap_or_default(),
            has_srq: init.srq.is_some(),
            user_port: None,
        })
    }

    pub(super) fn obey_manager(&mut self) {
        while let Some(effect) = self.manager.effects.pop_front() {
            match effect {
                Effect::Connect(qpn, steps) => {
                    // It fails if the program has moved the queue pair meanwhile.
                    if steps.iter().try_for_each(|step| self.modify_qp(qpn, step)).is_err() {
                        self.manager.disconnect_qp(self.shared.now, qpn);
                    }
                }

                Effect::Stop(qpn) => _ = self.modify_qp(qpn, &QpAttributes::new(QpState::Error)),
            }
        }
    }

    pub(super) fn receive_management(&mut self, arrival: &Arrival<'_>) -> Result<(), DropReason> {
        let headers = &arrival.packet.headers;
        require(arrival.service == Service::Ud, DropReason::WrongService)?;
        let partition =
            self.shared.config.partition_of(headers.bth.pkey).ok_or(DropReason::BadPkey)?;
        require(headers.deth.is_some_and(|deth| deth.qkey == cm::QKEY), DropReason::BadQkey)?;
        let mad = Mad::parse(arrival.packet.payload).map_err(|_| DropReason::Malformed)?;
        let back = Way { route: Route::to(arrival.network.source()), partition };
        let outcome = self.manager.receive(arrival.now, back, &mad);
        self.obey_manager();
        outcome
    }

    pub(super) fn has_management(&self) -> bool {
        self.manager
            .unsent
            .front()
            .is_some_and(|(way, _)| self.shared.pauses.stopped.holds(&way.route).is_none())
    }

    /// One quantum, so that a flood of requests cannot starve the queue pairs.
    pub(super) fn transmit_management(&mut self, outbox: &mut dyn Outbox) {
        let mut quantum = Quantum::new(outbox);
        while self.has_management()
            && quantum.has_room()
            && let Some((way, mad)) = self.manager.unsent.pop_front()
        {
            let opcode = Opcode::new(Service::Ud, Operation::SendOnly);
            let psn = Psn::new(self.shared.counters.packets_sent as u32) + quantum.sent();
            let bth = Bth::new(opcode, cm::QPN, psn);
            let mut headers = Headers::new(Bth { pkey: way.partition.pkey, ..bth });
            headers.deth = Some(Deth { qkey: cm::QKEY, reserved: 0, source_qp: cm::QPN });
            quantum.send_bytes(&way.route, &mut headers, &mad.to_bytes());
        }
        self.shared.counters.count_sent(&quantum);
    }
}

/// For a program that moves its queue pairs itself.
impl Engine {
    /// As [`Engine::connect`]. Once it is established, call [`Engine::report_ready`].
    pub fn connect_user_managed(
        &mut self,
        own: UserManagedQp,
        listener: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<CommId, Error> {
        self.manager.connect(self.shared.now, own.local(&self.shared.config), listener, options)
    }

    /// As [`Engine::next_request`], but also one that its sender has given up.
    pub fn next_request_user_managed(&mut self, qp_type: QpType, port: u16) -> Option<CommId> {
        self.manager.pop_request(qp_type, port)
    }

    /// As [`Engine::accept`].
    pub fn accept_user_managed(
        &mut self,
        id: CommId,
        own: UserManagedQp,
        options: &CmOptions<'_>,
    ) -> Result<(), Error> {
        self.manager.accept(self.shared.now, id, own.local(&self.shared.config), options)
    }

    /// `rdma_init_qp_attr`.
    pub fn terms(&self, id: CommId) -> Result<Terms, Error> {
        self.manager.terms(id)
    }

    /// `rdma_establish`: the queue pair of the end that has connected is ready.
    pub fn report_ready(&mut self, id: CommId) {
        self.manager.report_ready(id);
    }

    /// `rdma_notify`: traffic has come before the RTU.
    pub fn report_traffic(&mut self, id: CommId) {
        self.manager.confirm(id);
    }

    /// The oldest change of a connection's state. They are kept from the first call on.
    pub fn poll_connection_news(&mut self) -> Option<(CommId, CmState)> {
        self.manager.news.get_or_insert_default().pop_front()
    }
}
