//! What rdma_cm's events mean for a connection.

use std::net::SocketAddr;
use std::ptr;

use socket2::{SockAddr, SockAddrStorage};
use softrnic_packet::cm::{CommId, SidrRep};

use super::connection::{Connection, Parameters};
use super::{Shared, State};
use crate::abi::*;
use crate::system::context::new_id;
use crate::system::library::Handle;
use crate::{CmPeer, CmState, Ending, Error, Qkey, QpType, Qpn, RejectReason};

impl Shared {
    pub(super) fn take_events(&self) {
        let mut event = ptr::null_mut();
        // SAFETY: an event and all that it points to last until it is acknowledged.
        unsafe {
            while (self.library.rdma_get_cm_event)(self.channel.get(), &raw mut event) == 0 {
                let unwanted = self.take(&mut self.state.lock(), &*event);
                (self.library.rdma_ack_cm_event)(event);
                if let Some(id) = unwanted {
                    self.destroy(id);
                }
                self.changed.notify_all();
            }
        }
    }

    /// Returns the identifier of a request that there is no room for. The event must be live.
    unsafe fn take(&self, state: &mut State, event: &rdma_cm_event) -> Option<Handle<rdma_cm_id>> {
        // SAFETY: as the caller says.
        unsafe {
            if event.event == RDMA_CM_EVENT_CONNECT_REQUEST {
                let id = Handle::new("take a request", event.id).ok()?;
                return queue_request(state, id, event).is_none().then_some(id);
            }
            let connection =
                state.connections.0.get_mut(&CommId((*event.id).context.addr() as u32))?;
            learn(&mut connection.peer, event);
            if self.follow(connection, event).is_err() {
                connection.end(self, Ending::Unreachable);
            }
        }
        None
    }

    fn follow(&self, connection: &mut Connection, event: &rdma_cm_event) -> Result<(), Error> {
        let is_datagram = connection.peer.qp_type == QpType::Ud;
        match (event.event, connection.state) {
            (_, CmState::Ended(_)) => {}
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => connection.resolve_route(self)?,
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => connection.connect(self)?,
            (RDMA_CM_EVENT_CONNECT_RESPONSE, _) => connection.establish(self)?,
            (RDMA_CM_EVENT_ESTABLISHED, CmState::Connecting | CmState::Accepting) => {
                connection.state = CmState::Established
            }
            (RDMA_CM_EVENT_DISCONNECTED, _) => {
                connection.end(self, Ending::Disconnected);
                // It fails if the DREQ was ours.
                let _ = connection.hang_up(self);
            }
            (RDMA_CM_EVENT_REJECTED, _) => {
                connection.end(self, Ending::Rejected(RejectReason(event.status as u16)))
            }
            (RDMA_CM_EVENT_UNREACHABLE, _) if is_datagram && event.status > 0 => {
                let has_no_service = event.status == i32::from(SidrRep::NO_SERVICE);
                connection.end(
                    self,
                    Ending::Rejected(if has_no_service {
                        RejectReason::NO_LISTENER
                    } else {
                        RejectReason::BY_PROGRAM
                    }),
                );
            }
            (
                RDMA_CM_EVENT_ADDR_ERROR
                | RDMA_CM_EVENT_ROUTE_ERROR
                | RDMA_CM_EVENT_CONNECT_ERROR
                | RDMA_CM_EVENT_UNREACHABLE,
                _,
            ) => {
                connection.end(self, Ending::Unreachable);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The event must be live.
unsafe fn queue_request(
    state: &mut State,
    id: Handle<rdma_cm_id>,
    event: &rdma_cm_event,
) -> Option<()> {
    let (&(qp_type, _), listener) =
        state.listeners.iter_mut().find(|(_, one)| one.id.get() == event.listen_id)?;
    let name = (listener.waiting.len() < listener.backlog).then(|| CommId(new_id() as u32))?;
    let mut asked = Parameters::default();
    // SAFETY: the identifier is new and ours. Any bits of the union are numbers.
    let peer = unsafe {
        (*id.get()).context = ptr::without_provenance_mut(name.0 as usize);
        asked.depths = [event.param.conn.responder_resources, event.param.conn.initiator_depth];
        let mut peer = CmPeer::new(address((*id.get()).route.addr.dst_storage)?, qp_type);
        learn(&mut peer, event);
        peer
    };
    state.connections.add(name, Connection::new(id, CmState::Requested, peer, asked));
    listener.waiting.push_back(name);
    Some(())
}

fn address(storage: [u64; 16]) -> Option<SocketAddr> {
    let mut room = SockAddrStorage::zeroed();
    // SAFETY: both are a `sockaddr_storage`, which is long enough for any family.
    unsafe {
        *room.view_as() = storage;
        SockAddr::new(room, size_of_val(&storage) as _).as_socket()
    }
}

/// The event must be live.
unsafe fn learn(peer: &mut CmPeer, event: &rdma_cm_event) {
    // SAFETY: both members of the union start with the private data, and the rest is numbers.
    unsafe {
        let (connected, datagram) = (event.param.conn, event.param.ud);
        let is_introduction =
            matches!(event.event, RDMA_CM_EVENT_CONNECT_REQUEST | RDMA_CM_EVENT_CONNECT_RESPONSE);
        if !connected.private_data.is_null()
            && (is_introduction
                || event.event == RDMA_CM_EVENT_REJECTED
                || peer.qp_type == QpType::Ud)
        {
            peer.private_data = std::slice::from_raw_parts(
                connected.private_data,
                connected.private_data_len.into(),
            )
            .into();
        }
        if peer.qp_type == QpType::Ud {
            peer.qpn = Qpn::new(datagram.qp_num);
            peer.qkey = Qkey(datagram.qkey);
        } else if is_introduction {
            peer.qpn = Qpn::new(connected.qp_num);
        }
    }
}
