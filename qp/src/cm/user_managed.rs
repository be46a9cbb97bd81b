//! Connections whose program moves the queue pair itself, as with librdmacm. The manager only
//! agrees the terms, and holds the RTU back until the program is ready.

use std::time::Duration;

use softrnic_packet::cm::{CommId, Message, Rtu, ServiceId};
use softrnic_packet::{Psn, Qkey, Qpn};

use super::handshake::{self, Local};
use super::{CmOptions, CmState, Effect, Manager};
use crate::config::Partition;
use crate::{Config, Error, QpAttributes, QpType, Time, limits};

/// What a program says of its own end. The manager never touches that queue pair.
#[derive(Clone, Copy, Debug)]
pub struct UserManagedQp {
    /// The service.
    pub qp_type: QpType,
    /// The queue pair.
    pub qpn: Qpn,
    /// Its Q_Key, on UD.
    pub qkey: Qkey,
    /// Whether it takes its receives from a shared queue.
    pub has_srq: bool,
    /// The port that it connects from.
    pub port: u16,
}

/// What a connection is about.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The listener's.
    pub service: ServiceId,
    /// The moves to RTR and RTS: as agreed, or the most that a request allows. UD has none.
    pub moves: Option<[QpAttributes; 2]>,
}

/// perftest connects at the moment when its server starts to listen, and counts on a NIC being slow
/// to set up. We are not, so the server gets these milliseconds more.
pub(super) const SECOND_CHANCES: &[u8] = &[5, 10, 20, 40, 80, 160];

impl UserManagedQp {
    pub(crate) fn local(self, port: &Config) -> Local {
        let Self { qp_type, qpn, qkey, has_srq, .. } = self;
        let partition = Partition { index: 0, pkey: port.pkeys[0] };
        Local { qpn, qp_type, qkey, has_srq, partition, user_port: Some(self.port) }
    }
}

/// The program needs it before it accepts. It is as random as the name.
pub(super) fn first_psn(id: CommId) -> Psn {
    Psn::new(id.0)
}

impl Manager {
    pub(super) fn agree(&mut self, id: CommId, moves: Box<[QpAttributes; 2]>) {
        match self.at(id).qpn {
            Some(qpn) => self.effects.push_back(Effect::Connect(qpn, moves)),
            None => self.at(id).terms = Some(moves),
        }
    }

    /// Returns whether a request that has found no listener is going to be made again.
    pub(super) fn give_second_chance(&mut self, now: Time, id: CommId) -> bool {
        let Some(&wait) = self.at(id).second_chances.split_off_first() else { return false };
        self.set_timer(id, Some(now + Duration::from_millis(wait.into())));
        true
    }

    /// Sends the RTU, if that is still to do.
    pub(crate) fn report_ready(&mut self, id: CommId) {
        let Ok(connection) = self.get(id) else { return };
        if connection.state == CmState::Established && connection.last.is_none() {
            let mut rtu = Rtu::default();
            rtu.local_id = id;
            rtu.remote_id = connection.remote_id;
            self.say(id, connection.in_handshake(Message::Rtu(rtu)));
        }
    }

    pub(crate) fn terms(&self, id: CommId) -> Result<Terms, Error> {
        let connection = self.get(id)?;
        let req = match connection.request.message {
            Message::Req(req) => req,
            Message::SidrReq(req) => return Ok(Terms { service: req.service_id, moves: None }),
            _ => unreachable!("a request begins each connection"),
        };
        let offered = || {
            let (responder_resources, initiator_depth) = (limits::RD_ATOMIC, limits::RD_ATOMIC);
            let most = CmOptions { responder_resources, initiator_depth, ..CmOptions::default() };
            let (qp_type, qpn, qkey) = (connection.peer.qp_type, Qpn::default(), Qkey::default());
            let local =
                UserManagedQp { qp_type, qpn, qkey, has_srq: false, port: 0 }.local(&self.port);
            let rep = handshake::rep(&self.port, &req, local, first_psn(id), &most);
            *handshake::attributes(&req, &rep, connection.way, false)
        };
        let agreed = connection.terms.as_deref().copied();
        let moves = agreed.or_else(|| (connection.state == CmState::Requested).then(offered));
        Ok(Terms { service: req.service_id, moves })
    }
}
