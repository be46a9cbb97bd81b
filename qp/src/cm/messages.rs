//! What the peer's messages mean, in each state.

use std::time::Duration;

use softrnic_packet::cm::{
    CommId, Drep, Dreq, IpHeader, Mad, Message, Mra, Rej, RejectReason, Rep, Req, ServiceId,
    SidrRep,
};
use softrnic_packet::{Gid, Qpn};

use super::calls::LONGEST_RESPONSE_TIMEOUT;
use super::connection::{Connection, RESPONSE_TIMEOUT, RETRIES, Retry, SERVICE_TIMEOUT};
use super::handshake::{self, ABOUT_REP, ABOUT_REQ};
use super::{CmState, Ending, Manager, Way};
use crate::error::require;
use crate::time::timeout;
use crate::{DropReason, QpType, Route, Time};

const STRAY: DropReason = DropReason::StrayCmMessage;

impl Manager {
    /// `back` is the way to its sender.
    pub(crate) fn receive(&mut self, now: Time, back: Way, mad: &Mad) -> Result<(), DropReason> {
        let from = back.route.gid;
        back.route.check(self.port.gid).map_err(|_| DropReason::WrongPeer)?;
        match &mad.message {
            Message::Req(req) => self.take_request(now, back, mad, req.local_id, req.service_id)?,
            Message::SidrReq(req) => {
                self.take_request(now, back, mad, req.request_id, req.service_id)?
            }
            Message::Mra(mra) => self.take_mra(self.find(from, mra.remote_id)?, mra),
            Message::Rej(rej) => self.take_rej(now, from, mad, rej)?,
            Message::Rep(rep) => self.take_rep(now, back, mad, rep),
            Message::Rtu(rtu) => self.confirm(self.find(from, rtu.remote_id)?),
            Message::Dreq(dreq) => self.take_dreq(now, back, mad, dreq),
            Message::Drep(drep) => {
                let id = self.find(from, drep.remote_id)?;
                require(self.at(id).state == CmState::Disconnecting, STRAY)?;
                self.end(now, id, Ending::Disconnected);
            }
            Message::SidrRep(rep) => {
                self.take_sidr_rep(now, self.find(from, rep.request_id)?, rep)?
            }
            _ => return Err(STRAY),
        }
        Ok(())
    }

    /// Only its own peer has a say in a connection.
    fn find(&self, from: Gid, id: CommId) -> Result<CommId, DropReason> {
        require(self.get(id).is_ok_and(|connection| connection.way.route.gid == from), STRAY)
            .map(|()| id)
    }

    fn take_request(
        &mut self,
        now: Time,
        back: Way,
        mad: &Mad,
        remote_id: CommId,
        service: ServiceId,
    ) -> Result<(), DropReason> {
        let from = back.route.gid;
        if let Some(&id) = self.by_request.get(&(from, remote_id)) {
            self.take_repeated_request(now, id);
            return Ok(());
        }
        let mut connection = match self.admit(now, back, mad, service) {
            Ok(connection) => connection,
            Err(reason) => {
                let refusal =
                    handshake::refusal(&mad.message, [CommId(0), remote_id], ABOUT_REQ, reason);
                self.send(back, Mad::new(mad.transaction, refusal));
                return Ok(());
            }
        };
        // In silence, so that the peer tries again.
        let has_room =
            self.listeners.get(&service).is_some_and(|one| one.waiting.len() < one.backlog);
        require(has_room, DropReason::BacklogFull)?;
        connection.remote_id = remote_id;
        let their_qp =
            (connection.peer.qp_type != QpType::Ud).then_some((from, connection.peer.qpn));
        let id = self.insert(connection).map_err(|_| DropReason::BacklogFull)?;
        self.let_wait(now, id, Duration::ZERO);
        self.by_request.insert((from, remote_id), id);
        self.by_peer_qp.extend(their_qp.map(|qp| (qp, id)));
        self.listeners.entry(service).and_modify(|listener| listener.waiting.push_back(id));
        Ok(())
    }

    /// A request that the program has not answered lasts for as long as its sender may still wait.
    fn let_wait(&mut self, now: Time, id: CommId, extension: Duration) {
        let (code, retries) = match self.at(id).request.message {
            Message::Req(req) => (
                req.remote_response_timeout.clamp(RESPONSE_TIMEOUT, LONGEST_RESPONSE_TIMEOUT),
                req.max_retries,
            ),
            _ => (LONGEST_RESPONSE_TIMEOUT, RETRIES),
        };
        let retry = Retry::new(now + extension, code, retries);
        self.at(id).retry = Some(retry);
        self.set_timer(id, Some(retry.until));
    }

    fn take_repeated_request(&mut self, now: Time, id: CommId) {
        let connection = self.at(id);
        match (connection.state, connection.peer.qp_type) {
            (CmState::Requested, QpType::Rc | QpType::Uc) => {
                let mut mra = Mra::default();
                mra.local_id = id;
                mra.remote_id = connection.remote_id;
                mra.service_timeout = SERVICE_TIMEOUT;
                let mad = connection.in_handshake(Message::Mra(mra));
                if connection.last.is_none() {
                    self.let_wait(now, id, timeout(SERVICE_TIMEOUT));
                }
                self.say(id, mad);
            }
            (CmState::Accepting | CmState::Ended(Ending::Rejected(_) | Ending::Unreachable), _)
            | (_, QpType::Ud) => self.repeat(id),
            _ => {}
        }
    }

    fn admit(
        &mut self,
        now: Time,
        mut way: Way,
        mad: &Mad,
        service: ServiceId,
    ) -> Result<Connection, RejectReason> {
        let is_ours = |header: &IpHeader| Gid::from(header.destination.ip()) == self.port.gid;
        require(self.listeners.contains_key(&service), RejectReason::NO_LISTENER)?;
        let source = mad.ip_header().filter(is_ours).ok_or(RejectReason::NO_LISTENER)?.source;
        let from = way.route.gid;
        let (qp_type, qpn, private_data) = match &mad.message {
            Message::Req(req) => {
                let Req { flow_label, traffic_class, service_level, .. } = *req;
                way.route = Route { flow_label, traffic_class, service_level, ..way.route };
                (self.check_req(now, from, req)?, req.qp, &req.private_data[..])
            }
            Message::SidrReq(req) => (QpType::Ud, Qpn::default(), &req.private_data[..]),
            _ => return Err(RejectReason::NO_LISTENER),
        };
        require(handshake::service(qp_type, service.0 as u16) == service, RejectReason::TRANSPORT)?;
        let address = (from.ip(), source.port()).into();
        let mut connection = Connection::new(CmState::Requested, address, qp_type, way, *mad);
        connection.peer.qpn = qpn;
        connection.peer.private_data = private_data[IpHeader::LEN..].into();
        connection.peer.has_srq = matches!(mad.message, Message::Req(Req { srq: true, .. }));
        Ok(connection)
    }

    fn check_req(&mut self, now: Time, from: Gid, req: &Req) -> Result<QpType, RejectReason> {
        require(req.mtu().is_some_and(|mtu| mtu <= self.port.mtu), RejectReason::MTU)?;
        let qp_type = match req.transport {
            0 => QpType::Rc,
            1 => QpType::Uc,
            _ => return Err(RejectReason::TRANSPORT),
        };
        self.end_stale(now, from, req.qp).map(|()| qp_type)
    }

    /// A peer that offers a queue pair anew has forgotten the connection that it had.
    fn end_stale(&mut self, now: Time, from: Gid, qpn: Qpn) -> Result<(), RejectReason> {
        let Some(&stale) = self.by_peer_qp.get(&(from, qpn)) else { return Ok(()) };
        self.disconnect(now, stale);
        Err(RejectReason::STALE)
    }

    /// Only the first MRA extends the wait, so that a peer cannot keep us for ever.
    fn take_mra(&mut self, id: CommId, mra: &Mra) {
        let (connection, slow) = (self.at(id), timeout(RESPONSE_TIMEOUT + 2));
        if let Some(retry) = connection.retry.as_mut().filter(|retry| retry.interval < slow) {
            let until = retry.until + timeout(mra.service_timeout.min(SERVICE_TIMEOUT));
            *retry = Retry { interval: slow, until };
        }
    }

    fn take_rej(&mut self, now: Time, from: Gid, mad: &Mad, rej: &Rej) -> Result<(), DropReason> {
        // One that gives up before our REP does not know our name for the connection.
        let by_request = self.by_request.get(&(from, rej.local_id)).copied();
        let id = self.find(from, by_request.unwrap_or(rej.remote_id))?;
        let connection = self.at(id);
        require(!matches!(connection.state, CmState::Ended(_)), STRAY)?;
        if (connection.state, rej.reason) == (CmState::Connecting, RejectReason::MTU) {
            // A copy of the refusal of a larger MTU says nothing of this one.
            require(mad.transaction == connection.request.transaction, STRAY)?;
            if self.ask_for_less(now, id) {
                return Ok(());
            }
        }
        if (self.at(id).state, rej.reason) == (CmState::Connecting, RejectReason::NO_LISTENER)
            && self.give_second_chance(now, id)
        {
            return Ok(());
        }
        let connection = self.at(id);
        // That is about a late copy of our REQ, which the peer has taken for another.
        let is_up = matches!(connection.state, CmState::Established | CmState::Disconnecting);
        require(!is_up || connection.remote_id == rej.local_id, STRAY)?;
        connection.peer.private_data = rej.private_data.into();
        connection.last = None;
        self.end(now, id, if is_up { Ending::Disconnected } else { Ending::Rejected(rej.reason) });
        Ok(())
    }

    /// Asks again with half the path MTU, if there is a smaller one.
    fn ask_for_less(&mut self, now: Time, id: CommId) -> bool {
        let request = &mut self.at(id).request;
        let Message::Req(Req { mtu_code: code @ 2.., .. }) = &mut request.message else {
            return false;
        };
        *code -= 1;
        request.transaction = request.transaction.wrapping_add(1);
        let request = *request;
        self.ask(now, id, request, Retry::new(now, RESPONSE_TIMEOUT, RETRIES));
        true
    }

    fn take_rep(&mut self, now: Time, back: Way, mad: &Mad, rep: &Rep) {
        let (id, from) = (rep.remote_id, back.route.gid);
        let known = self.find(from, id).ok().map(|id| &self.connections[&id]);
        let reason = match known
            .map(|one| (one.state, one.request.message, one.remote_id == rep.local_id))
        {
            Some((CmState::Connecting, Message::Req(req), _)) => {
                match self.end_stale(now, from, rep.qp) {
                    Ok(()) => return self.establish(id, &req, rep),
                    Err(reason) => {
                        self.end(now, id, Ending::Rejected(reason));
                        reason
                    }
                }
            }
            Some((CmState::Established | CmState::Disconnecting, _, true)) => {
                return self.repeat(id);
            }
            _ => RejectReason::UNKNOWN_ID,
        };
        let refusal = handshake::refusal(&mad.message, [id, rep.local_id], ABOUT_REP, reason);
        self.send(back, Mad::new(mad.transaction, refusal));
    }

    fn establish(&mut self, id: CommId, req: &Req, rep: &Rep) {
        let connection = self.at(id);
        connection.remote_id = rep.local_id;
        connection.last = None;
        connection.peer.has_srq = rep.srq;
        connection.peer.qpn = rep.qp;
        connection.peer.private_data = rep.private_data.into();
        let (way, is_ready) = (connection.way, connection.qpn.is_some());
        self.agree(id, handshake::attributes(req, rep, way, true));
        self.by_peer_qp.insert((way.route.gid, rep.qp), id);
        self.enter(id, CmState::Established);
        if is_ready {
            self.report_ready(id);
        }
    }

    pub(crate) fn confirm(&mut self, id: CommId) {
        if self.get(id).is_ok_and(|connection| connection.state == CmState::Accepting) {
            self.enter(id, CmState::Established);
        }
    }

    pub(crate) fn hear_traffic(&mut self, qpn: Qpn) {
        if let Some(&id) = self.by_qp.get(&qpn) {
            self.confirm(id);
        }
    }

    /// It is answered even if the connection is not known, since our first answer may be lost.
    fn take_dreq(&mut self, now: Time, back: Way, mad: &Mad, dreq: &Dreq) {
        if let Ok(id) = self.find(back.route.gid, dreq.remote_id) {
            let &mut Connection { state, remote_id, .. } = self.at(id);
            // While we connect, it has overtaken the REP or taken its place.
            let is_ours = remote_id == dreq.local_id || state == CmState::Connecting;
            if is_ours && !matches!(state, CmState::Ended(_)) {
                self.end(now, id, Ending::Disconnected);
            }
        }
        let mut drep = Drep::default();
        drep.local_id = dreq.remote_id;
        drep.remote_id = dreq.local_id;
        self.send(back, Mad::new(mad.transaction, Message::Drep(drep)));
    }

    fn take_sidr_rep(&mut self, now: Time, id: CommId, rep: &SidrRep) -> Result<(), DropReason> {
        let Connection { state, peer, .. } = self.at(id);
        require((*state, peer.qp_type) == (CmState::Connecting, QpType::Ud), STRAY)?;
        peer.qpn = rep.qp;
        peer.qkey = rep.qkey;
        peer.private_data = rep.private_data.into();
        match rep.status {
            0 => self.enter(id, CmState::Established),
            SidrRep::NO_SERVICE if self.give_second_chance(now, id) => {}
            SidrRep::NO_SERVICE => self.end(now, id, Ending::Rejected(RejectReason::NO_LISTENER)),
            _ => self.end(now, id, Ending::Rejected(RejectReason::BY_PROGRAM)),
        }
        Ok(())
    }
}
