//! What the program asks of the manager.

use std::net::SocketAddr;

use softrnic_packet::cm::{CommId, Dreq, IpHeader, Mad, Message, RejectReason, SidrRep, SidrReq};
use softrnic_packet::{Psn, Qpn};

use super::connection::{Connection, RESPONSE_TIMEOUT, RETRIES, Retry, TIME_WAIT, fill};
use super::handshake::{self, ABOUT_NEITHER, ABOUT_REQ, Local, service};
use super::user_managed::{SECOND_CHANCES, first_psn};
use super::{CmOptions, CmState, Ending, Listener, Manager, Way};
use crate::error::{require, within};
use crate::{Error, QpType, Route, Time, limits};

/// The ports that are picked when the program names none.
pub const EPHEMERAL_PORTS: std::ops::RangeInclusive<u16> = 49_152..=u16::MAX;
/// What Linux asks for. A peer cannot hold our timers for longer.
pub(super) const LONGEST_RESPONSE_TIMEOUT: u8 = 20;

impl Manager {
    pub(crate) fn listen(&mut self, qp_type: QpType, port: u16, backlog: u32) -> Result<(), Error> {
        within("the backlog", backlog, 1..=limits::BACKLOG)?;
        require(!self.listeners.contains_key(&service(qp_type, port)), Error::PortInUse(port))?;
        let listener = Listener { backlog: backlog as usize, waiting: [].into() };
        self.listeners.insert(service(qp_type, port), listener);
        Ok(())
    }

    pub(crate) fn stop_listening(&mut self, now: Time, qp_type: QpType, port: u16) {
        let Some(listener) = self.listeners.remove(&service(qp_type, port)) else { return };
        for id in listener.waiting {
            self.close(now, id);
        }
    }

    pub(crate) fn pop_request(&mut self, qp_type: QpType, port: u16) -> Option<CommId> {
        self.listeners.get_mut(&service(qp_type, port))?.waiting.pop_front()
    }

    /// Those that their senders have given up are skipped.
    pub(crate) fn next_request(&mut self, now: Time, qp_type: QpType, port: u16) -> Option<CommId> {
        loop {
            let id = self.pop_request(qp_type, port)?;
            if self.at(id).state == CmState::Requested {
                return Some(id);
            }
            self.close(now, id);
        }
    }

    pub(crate) fn connect(
        &mut self,
        now: Time,
        local: Local,
        address: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<CommId, Error> {
        let &CmOptions { traffic_class, service_level, .. } = options;
        let route = Route { traffic_class, service_level, ..Route::to(address.ip().into()) };
        self.check_free(local, options)?;
        route.check(self.port.gid)?;
        let way = Way { route, partition: local.partition };
        let mad = Mad::new(self.random.u64(..), self.request(local, route, address, options)?);
        let id =
            self.insert(Connection::new(CmState::Connecting, address, local.qp_type, way, mad))?;
        match &mut self.at(id).request.message {
            Message::Req(req) => req.local_id = id,
            Message::SidrReq(req) => req.request_id = id,
            _ => {}
        }
        self.attach(id, local);
        if local.user_port.is_some() {
            self.at(id).second_chances = SECOND_CHANCES;
        }
        let mad = self.at(id).request;
        self.ask(now, id, mad, Retry::new(now, RESPONSE_TIMEOUT, RETRIES));
        Ok(id)
    }

    fn request(
        &mut self,
        local: Local,
        route: Route,
        to: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<Message, Error> {
        let source = SocketAddr::new(
            self.port.gid.ip(),
            local.user_port.unwrap_or_else(|| self.random.u16(EPHEMERAL_PORTS)),
        );
        let introduce = |field: &mut [u8]| {
            field[..IpHeader::LEN].copy_from_slice(&IpHeader::new(source, to).to_bytes());
            fill(&mut field[IpHeader::LEN..], options.private_data)
        };
        let service_id = service(local.qp_type, to.port());
        if local.qp_type == QpType::Ud {
            let mut req = SidrReq::default();
            req.service_id = service_id;
            req.pkey = local.partition.pkey;
            return introduce(&mut req.private_data).map(|()| Message::SidrReq(req));
        }
        let mut req =
            handshake::req(&self.port, route, local, Psn::new(self.random.u32(..)), options);
        req.service_id = service_id;
        req.pkey = local.partition.pkey;
        introduce(&mut req.private_data).map(|()| Message::Req(req))
    }

    fn check_free(&self, local: Local, options: &CmOptions<'_>) -> Result<(), Error> {
        require(
            local.user_port.is_some() || !self.by_qp.contains_key(&local.qpn),
            Error::Invalid("the QP has a connection already"),
        )?;
        options.check()
    }

    fn attach(&mut self, id: CommId, local: Local) {
        if local.qp_type != QpType::Ud && local.user_port.is_none() {
            self.at(id).qpn = Some(local.qpn);
            self.by_qp.insert(local.qpn, id);
        }
    }

    fn requested(&self, id: CommId) -> Result<&Connection, Error> {
        let connection = self.get(id)?;
        let is_open = connection.state == CmState::Requested;
        require(is_open, Error::Invalid("the request has been answered or withdrawn"))
            .map(|()| connection)
    }

    pub(crate) fn accept(
        &mut self,
        now: Time,
        id: CommId,
        local: Local,
        options: &CmOptions<'_>,
    ) -> Result<(), Error> {
        self.check_free(local, options)?;
        let &Connection { request, way, ref peer, .. } = self.requested(id)?;
        require(
            peer.qp_type == local.qp_type,
            Error::Invalid("the QP is of another type than the peer's"),
        )?;
        let Message::Req(req) = request.message else {
            return self.name_datagram_qp(now, id, local, options.private_data);
        };
        let psn = local.user_port.map_or_else(|| Psn::new(self.random.u32(..)), |_| first_psn(id));
        let mut rep = handshake::rep(&self.port, &req, local, psn, options);
        rep.local_id = id;
        fill(&mut rep.private_data, options.private_data)?;
        self.attach(id, local);
        self.agree(id, handshake::attributes(&req, &rep, way, false));
        self.enter(id, CmState::Accepting);
        let code = req.local_response_timeout.clamp(RESPONSE_TIMEOUT, LONGEST_RESPONSE_TIMEOUT);
        self.ask(
            now,
            id,
            Mad::new(request.transaction, Message::Rep(rep)),
            Retry::new(now, code, req.max_retries),
        );
        Ok(())
    }

    fn name_datagram_qp(
        &mut self,
        now: Time,
        id: CommId,
        local: Local,
        data: &[u8],
    ) -> Result<(), Error> {
        let (mut rep, connection) = (SidrRep::default(), self.at(id));
        if let Message::SidrReq(req) = connection.request.message {
            rep.request_id = req.request_id;
            rep.service_id = req.service_id;
        }
        rep.qp = local.qpn;
        rep.qkey = local.qkey;
        fill(&mut rep.private_data, data)?;
        let mad = connection.in_handshake(Message::SidrRep(rep));
        self.say(id, mad);
        self.enter(id, CmState::Established);
        self.set_timer(id, Some(now + TIME_WAIT));
        Ok(())
    }

    pub(crate) fn reject(&mut self, now: Time, id: CommId, data: &[u8]) -> Result<(), Error> {
        let mut mad = self.requested(id)?.refusal(id, ABOUT_REQ, RejectReason::BY_PROGRAM);
        match &mut mad.message {
            Message::Rej(rej) => fill(&mut rej.private_data, data)?,
            Message::SidrRep(rep) => fill(&mut rep.private_data, data)?,
            _ => {}
        }
        self.say(id, mad);
        self.end(now, id, Ending::Rejected(RejectReason::BY_PROGRAM));
        Ok(())
    }

    /// Ends a connection from whatever state it is in.
    pub(crate) fn disconnect(&mut self, now: Time, id: CommId) {
        let Some(connection) = self.connections.get(&id) else { return };
        match (connection.state, connection.peer.qp_type) {
            (CmState::Requested, _) => _ = self.reject(now, id, &[]),
            (CmState::Connecting, _) => self.give_up(now, id, Ending::Withdrawn),
            (CmState::Established, QpType::Ud) => self.end(now, id, Ending::Disconnected),
            (CmState::Accepting | CmState::Established, _) => {
                let mut dreq = Dreq::default();
                dreq.local_id = id;
                dreq.remote_id = connection.remote_id;
                dreq.remote_qp = connection.peer.qpn;
                let mad = Mad::new(self.random.u64(..), Message::Dreq(dreq));
                self.release_qp(id);
                self.enter(id, CmState::Disconnecting);
                self.ask(now, id, mad, Retry::new(now, RESPONSE_TIMEOUT, RETRIES));
            }
            (CmState::Disconnecting | CmState::Ended(_), _) => {}
        }
    }

    pub(crate) fn disconnect_qp(&mut self, now: Time, qpn: Qpn) {
        if let Some(&id) = self.by_qp.get(&qpn) {
            self.disconnect(now, id);
        }
    }

    /// The program has stopped a queue pair. If that was still connecting, it never can.
    pub(crate) fn withdraw(&mut self, now: Time, qpn: Qpn) {
        if let Some(&id) = self.by_qp.get(&qpn)
            && self.at(id).state == CmState::Connecting
        {
            // The queue pair stays as the program has put it.
            self.by_qp.remove(&qpn);
            self.at(id).qpn = None;
            self.give_up(now, id, Ending::Withdrawn);
        }
    }

    pub(super) fn give_up(&mut self, now: Time, id: CommId, ending: Ending) {
        let connection = self.at(id);
        if connection.state == CmState::Disconnecting {
            return self.end(now, id, Ending::Disconnected);
        }
        if connection.peer.qp_type != QpType::Ud {
            let mad = connection.refusal(id, ABOUT_NEITHER, RejectReason::TIMEOUT);
            self.say(id, mad);
        }
        self.end(now, id, ending);
    }

    /// The program is done with the name. The connection stays for as long as the peer may need it.
    pub(crate) fn close(&mut self, now: Time, id: CommId) {
        if self.connections.contains_key(&id) {
            self.disconnect(now, id);
            self.at(id).is_held = false;
            self.forget_if_done(id);
        }
    }
}

impl Connection {
    fn refusal(&self, id: CommId, about: u8, reason: RejectReason) -> Mad {
        self.in_handshake(handshake::refusal(
            &self.request.message,
            [id, self.remote_id],
            about,
            reason,
        ))
    }
}
