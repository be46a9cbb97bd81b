//! Listening, connecting, and following a connection.

use std::ffi::c_int;
use std::net::Ipv4Addr;

use softrnic_packet::cm::{CommId, RejectReason, SidrRep};
use softrnic_qp::{CmState, UserManagedQp};
use softrnic_verbs::abi::*;
use softrnic_verbs::{
    CmOptions, CmPeer, Ending, Qkey, QpAttributes, QpState, QpType, Qpn, Route, limits,
};

use super::events::{Channel, Event, News, complete};
use super::id::Id;
use super::registry::Key;
use crate::edge::{Outcome, get, given, invalid, or_minus_one, require, set, slice};
use crate::verbs::describe_route;

const USUAL_BACKLOG: u32 = 1024;

impl Id {
    pub(super) fn connection(&self) -> Outcome<CommId> {
        self.state.lock().connection.ok_or(invalid("the identifier has no connection"))
    }

    /// Returns whether there still was one.
    pub(super) fn take_request(&self, event: &mut Event) -> Outcome<bool> {
        let host = self.host;
        let mine = self.state.lock();
        let Some(port) = mine.source.map(|source| source.port()) else { return Ok(false) };
        // SAFETY: a channel outlasts its identifiers.
        let channel =
            mine.own_channel.is_none().then(|| unsafe { &*get!(self, channel).cast::<Channel>() });
        let new =
            Self::create(host, channel, get!(self, context), get!(self, ps), get!(self, qp_type))?;
        // SAFETY: it has just been made.
        let child = unsafe { &*new };
        let found = host.device.with_engine(|engine| {
            let id = engine.next_request_user_managed(self.qp_type(), port)?;
            let (state, peer) = engine.query_connection(id).ok()?;
            // The end that answers on UD hears no more.
            if peer.qp_type != QpType::Ud {
                host.connections.add(Key::Connection(id), &child.mailing);
                if state != CmState::Requested {
                    child.mailing.send(News::Change(state));
                }
            }
            Some((id, peer.clone(), engine.terms(id).ok()?.moves))
        });
        let Some((id, peer, moves)) = found else {
            // SAFETY: nobody else has heard of it.
            return unsafe { Self::destroy(new, |_| Ok(())) }.map(|()| false);
        };
        let mut state = child.state.lock();
        state.source = Some((host.gid().ip(), port).into());
        state.destination = Some(peer.address);
        state.connection = Some(id);
        state.is_passive = true;
        state.options = mine.options;
        set!(child, qp_type = convert::qp_type(peer.qp_type));
        child.show(&state).and_then(|()| child.show_path(&mut state))?;
        event.c.event = RDMA_CM_EVENT_CONNECT_REQUEST;
        event.c.listen_id = self.pointer();
        event.c.id = new.cast();
        describe(event, peer, moves);
        Ok(true)
    }

    /// Returns whether the program hears of the change.
    pub(super) fn follow(&self, change: CmState, event: &mut Event) -> Outcome<bool> {
        let mut state = self.state.lock();
        let Some(id) = state.connection else { return Ok(false) };

        let (mut peer, moves) = self.host.device.with_engine(|engine| {
            Outcome::Ok((engine.query_connection(id)?.1.clone(), engine.terms(id)?.moves))
        })?;
        let is_datagram = peer.qp_type == QpType::Ud;
        let was_up = std::mem::replace(&mut state.has_been_up, true);
        (event.c.event, event.c.status) = match change {
            CmState::Established if is_datagram || state.is_passive => {
                (RDMA_CM_EVENT_ESTABLISHED, 0)
            }
            CmState::Established if self.qp().is_none() => (RDMA_CM_EVENT_CONNECT_RESPONSE, 0),
            CmState::Established => match self.make_ready(moves) {
                Ok(()) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                Err(failure) => (RDMA_CM_EVENT_CONNECT_ERROR, -failure.errno()),
            },
            CmState::Ended(Ending::Rejected(RejectReason::NO_LISTENER)) if is_datagram => {
                (RDMA_CM_EVENT_UNREACHABLE, SidrRep::NO_SERVICE.into())
            }
            CmState::Ended(Ending::Rejected(_)) if is_datagram => {
                (RDMA_CM_EVENT_UNREACHABLE, SidrRep::REJECTED.into())
            }
            CmState::Ended(Ending::Rejected(reason)) => (RDMA_CM_EVENT_REJECTED, reason.0.into()),
            CmState::Ended(Ending::Unreachable) => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
            _ => (RDMA_CM_EVENT_DISCONNECTED, 0),
        };
        match event.c.event {
            RDMA_CM_EVENT_ESTABLISHED => {
                self.host.device.with_engine(|engine| engine.report_ready(id))
            }
            RDMA_CM_EVENT_REJECTED => self.stop_qp()?,
            _ => {}
        }
        if was_up || state.is_passive {
            peer.private_data.clear();
        }
        describe(event, peer, moves);
        Ok(true)
    }

    fn make_ready(&self, moves: Option<[QpAttributes; 2]>) -> Outcome {
        let Some(qp) = self.qp() else { return Ok(()) };
        moves.iter().flatten().try_for_each(|step| qp.modify(step))
    }

    fn stop_qp(&self) -> Outcome {
        self.qp().map_or(Ok(()), |qp| qp.modify(&QpAttributes::new(QpState::Error)))
    }

    /// # Safety
    /// The caller's word for the private data.
    unsafe fn read_parameters<'a>(
        &self,
        asked: Option<&rdma_conn_param>,
    ) -> Outcome<(UserManagedQp, CmOptions<'a>)> {
        const MOST: u8 = u8::MAX;
        let usual = rdma_conn_param {
            responder_resources: MOST,
            initiator_depth: MOST,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        };
        let asked = asked.unwrap_or(&usual);
        let state = self.state.lock();
        let mut options: CmOptions<'a> = state.options;
        let depth = |depth| if depth == MOST { limits::RD_ATOMIC } else { depth };
        options.responder_resources = depth(asked.responder_resources);
        options.initiator_depth = depth(asked.initiator_depth);
        options.retry_cnt = asked.retry_count.min(7);
        options.rnr_retry = asked.rnr_retry_count.min(7);
        // SAFETY: as above.
        options.private_data = unsafe { private_data(asked.private_data, asked.private_data_len)? };
        let (qpn, has_srq) = self.qp().map_or((Qpn::new(asked.qp_num), asked.srq != 0), |qp| {
            (qp.qpn, !get!(qp, qp_base.srq).is_null())
        });
        let port = state.source.map_or(0, |source| source.port());
        let own = UserManagedQp {
            qp_type: self.qp_type(),
            qpn,
            qkey: Qkey(RDMA_UDP_QKEY),
            has_srq,
            port,
        };
        Ok((own, options))
    }
}

/// A null pointer is no data, whatever the length.
///
/// # Safety
/// The caller's word for `length` bytes.
unsafe fn private_data<'a>(start: *const u8, length: u8) -> Outcome<&'a [u8]> {
    // SAFETY: as above.
    if start.is_null() { Ok(&[]) } else { unsafe { slice(start, length) } }
}

fn describe(event: &mut Event, peer: CmPeer, moves: Option<[QpAttributes; 2]>) {
    event.c.param = match moves {
        Some([rtr, rts]) => event_param {
            conn: rdma_conn_param {
                responder_resources: rtr.max_dest_rd_atomic.unwrap_or(0),
                initiator_depth: rts.max_rd_atomic.unwrap_or(0),
                flow_control: 1,
                srq: peer.has_srq.into(),
                retry_count: rts.retry_cnt.unwrap_or(0),
                rnr_retry_count: rts.rnr_retry.unwrap_or(0),
                qp_num: peer.qpn.get(),
                ..Default::default()
            },
        },
        None if peer.qp_type == QpType::Ud => {
            let ah_attr = describe_route(Route::to(peer.address.ip().into()));
            event_param {
                ud: rdma_ud_param {
                    ah_attr,
                    qp_num: peer.qpn.get(),
                    qkey: peer.qkey.0,
                    ..Default::default()
                },
            }
        }
        None => event_param::default(),
    };
    event.set_private_data(peer.private_data);
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Option<&Id>, backlog: c_int) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let mut state = id.state.lock();
        if state.source.is_none() {
            id.bind(&mut state, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        require(state.destination.is_none(), invalid("the identifier has a peer"))?;
        let backlog = match u32::try_from(backlog) {
            Ok(backlog @ 1..) => backlog.min(limits::BACKLOG),
            _ => USUAL_BACKLOG,
        };
        if !state.is_listening
            && let Some(service) = id.claim_to_listen(&mut state)?
        {
            id.host.device.with_engine(|engine| {
                engine
                    .listen(id.qp_type(), service.0 as u16, backlog)
                    .map(|()| id.host.connections.add(Key::Listener(service), &id.mailing))
            })?;
        }
        state.is_listening = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_connect(id: Option<&Id>, asked: Option<&rdma_conn_param>) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let _held = id.mailing.hold();
        // SAFETY: the caller's word.
        let (own, options) = unsafe { id.read_parameters(asked)? };
        let mut state = id.state.lock();
        require(state.connection.is_none(), invalid("the identifier has a connection already"))?;
        let (Some(peer), Some(_)) = (state.destination, &state.path) else {
            return Err(invalid("resolve the route first"));
        };
        let name = id.host.device.with_engine(|engine| {
            engine
                .connect_user_managed(own, peer, &options)
                .inspect(|&name| id.host.connections.add(Key::Connection(name), &id.mailing))
        })?;
        state.connection = Some(name);
        drop(state);
        complete(id)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_accept(id: Option<&Id>, asked: Option<&rdma_conn_param>) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let _held = id.mailing.hold();
        // SAFETY: the caller's word.
        let (own, options) = unsafe { id.read_parameters(asked)? };
        let name = id.connection()?;
        id.host.device.resolve(given(id.state.lock().destination)?.ip().into())?;
        // In one go, so that the queue pair is ready before the REP leaves.
        id.host.device.with_engine(|engine| {
            engine.accept_user_managed(name, own, &options)?;
            let moves = engine.terms(name)?.moves.filter(|_| id.qp().is_some());
            moves.iter().flatten().try_for_each(|step| engine.modify_qp(own.qpn, step))
        })?;
        if let Some(qp) = id.qp() {
            qp.refresh_state()?;
        }
        if own.qp_type == QpType::Ud { Ok(()) } else { complete(id) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: Option<&Id>, data: *const u8, length: u8) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        // SAFETY: the caller's word.
        let data = unsafe { private_data(data, length)? };
        let name = id.connection()?;
        // Its own refusal is no news to the program.
        Ok(id.host.device.with_engine(|engine| {
            engine.reject(name, data).map(|()| id.host.connections.remove(Key::Connection(name)))
        })?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: Option<&Id>) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let _held = id.mailing.hold();
        let name = id.connection()?;
        require(id.qp_type() != QpType::Ud, invalid("UD has no connection to end"))?;
        id.stop_qp()?;
        let was_over = id.host.device.with_engine(|engine| {
            let was_over = matches!(engine.query_connection(name), Ok((CmState::Ended(_), _)));
            engine.disconnect(name);
            was_over
        });
        if was_over { Ok(()) } else { complete(id) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Option<&Id>) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let name = id.connection()?;
        id.host.device.with_engine(|engine| engine.report_ready(name));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Option<&Id>, event: u32) -> c_int {
    or_minus_one(|| {
        require(event == IBV_EVENT_COMM_EST, invalid("only COMM_EST concerns a connection"))?;
        let id = Id::live(id)?;
        let name = id.connection()?;
        id.host.device.with_engine(|engine| engine.report_traffic(name));
        Ok(())
    })
}
