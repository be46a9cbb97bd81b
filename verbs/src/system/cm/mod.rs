//! The kernel's connection manager, through librdmacm.
//!
//! The library is given only the numbers of our queue pairs, and says how to set them up.

mod connection;
mod events;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;
use socket2::SockAddr;
use softrnic_link::{Worker, survey};
use softrnic_packet::cm::CommId;

use self::connection::{Connection, Parameters};
use super::System;
use super::context::{Context, Table, new_id};
use super::library::{Cm, Handle, check, watchable};
use super::post::unsupported;
use crate::abi::*;
use crate::{CmOptions, CmPeer, CmState, Error, LinkError, QpType, Qpn, Refusal, backend};

const RESOLVE_MS: i32 = 3000;

pub(super) struct Manager {
    _listener: Worker,
    shared: Arc<Shared>,
}

struct Shared {
    library: &'static Cm,
    channel: Handle<rdma_event_channel>,
    context: Arc<Context>,
    state: Mutex<State>,
    changed: Condvar,
}

/// An identifier leaves these tables before it is destroyed, and that waits for its events.
#[derive(Default)]
struct State {
    connections: Table<CommId, Connection>,
    listeners: FxHashMap<(QpType, u16), Listener>,
}

struct Listener {
    id: Handle<rdma_cm_id>,
    backlog: usize,
    waiting: VecDeque<CommId>,
}

impl Manager {
    fn start(context: Arc<Context>) -> Result<Self, Error> {
        let library = Cm::get()?;
        // SAFETY: it takes nothing.
        let channel = Handle::new("open the connection manager (modprobe rdma_ucm)", unsafe {
            (library.rdma_create_event_channel)()
        })?;
        let shared = Arc::new(Shared {
            library,
            channel,
            context,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        // SAFETY: the thread holds the channel for as long as it holds this.
        let (descriptor, theirs) =
            (unsafe { watchable((*channel.get()).fd)? }, Arc::clone(&shared));
        let _listener = Worker::start("softrnic-cm", move |shift| {
            theirs.take_events();
            shift.sleep(&[descriptor], None);
        })?;
        Ok(Self { _listener, shared })
    }

    pub(super) fn disconnect_qp(&self, qpn: Qpn) {
        let mut state = self.shared.state.lock();
        for connection in state.connections.0.values_mut().filter(|one| one.qpn == Some(qpn)) {
            connection.disconnect(&self.shared);
            connection.qpn = None;
        }
    }
}

impl Shared {
    fn new_id(&self, qp_type: QpType, name: CommId) -> Result<Handle<rdma_cm_id>, Error> {
        let space = match qp_type {
            QpType::Uc => return Err(unsupported("connect UC through rdma_cm")),
            QpType::Ud => RDMA_PS_UDP,
            _ => RDMA_PS_TCP,
        };
        let (mut id, tag) = (ptr::null_mut(), ptr::without_provenance_mut(name.0 as usize));
        // SAFETY: the channel is open.
        check("create an rdma_cm identifier", unsafe {
            (self.library.rdma_create_id)(self.channel.get(), &raw mut id, tag, space)
        })?;
        Handle::new("create an rdma_cm identifier", id)
    }

    /// It must be in no table, and the tables must not be held unless it can have no events. One
    /// that was asked for is rejected.
    fn destroy(&self, id: Handle<rdma_cm_id>) {
        // SAFETY: nothing else has it, but an event that this waits for.
        unsafe { (self.library.rdma_destroy_id)(id.get()) };
    }

    fn with<T>(
        &self,
        id: CommId,
        act: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = act(self
            .state
            .lock()
            .connections
            .0
            .get_mut(&id)
            .ok_or(Refusal::NoSuch("connection"))?);
        self.changed.notify_all();
        result
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: every identifier has been destroyed, since each kept the device open.
        unsafe { (self.library.rdma_destroy_event_channel)(self.channel.get()) };
    }
}

impl System {
    fn cm(&self) -> Result<&Shared, Error> {
        if let Some(manager) = self.manager.get() {
            return Ok(&manager.shared);
        }
        let manager = Manager::start(Arc::clone(&self.context))?;
        Ok(&self.manager.get_or_init(|| manager).shared)
    }

    fn scoped(&self, mut address: SocketAddr) -> SockAddr {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(survey::index(&self.port.interface));
        }
        address.into()
    }

    fn parameters(&self, qpn: Qpn, options: &CmOptions<'_>) -> Result<(QpType, Parameters), Error> {
        let objects = self.context.objects.read();
        let qp = objects.qps.get(qpn)?;
        Ok((qp.qp_type, Parameters::new(qpn, qp.has_srq, options, self.port.rd_atomic)?))
    }
}

impl backend::Manager for System {
    fn listen(&self, qp_type: QpType, port: u16, backlog: u32) -> Result<u16, Error> {
        let (cm, address) = (self.cm()?, self.scoped((self.port.gid.ip(), port).into()));
        let (id, mut state) = (cm.new_id(qp_type, CommId(0))?, cm.state.lock());
        // SAFETY: the identifier has just been made, and the address outlives the call.
        let listen = || unsafe {
            check(
                "bind to the port",
                (cm.library.rdma_bind_addr)(id.get(), address.as_ptr().cast()),
            )?;
            check("listen", (cm.library.rdma_listen)(id.get(), backlog))?;
            Ok(u16::from_be((cm.library.rdma_get_src_port)(id.get())))
        };
        let port = listen().map_err(|error| {
            cm.destroy(id);
            match error {
                Error::Link(LinkError::System { cause, .. })
                    if cause.kind() == std::io::ErrorKind::AddrInUse =>
                {
                    Refusal::PortInUse(port).into()
                }
                other => other,
            }
        })?;
        state.listeners.insert(
            (qp_type, port),
            Listener { id, backlog: backlog as usize, waiting: VecDeque::new() },
        );
        Ok(port)
    }

    fn stop_listening(&self, qp_type: QpType, port: u16) -> Result<(), Error> {
        let cm = self.cm()?;
        let listener = cm
            .state
            .lock()
            .listeners
            .remove(&(qp_type, port))
            .ok_or(Refusal::NoSuch("listener"))?;
        cm.destroy(listener.id);
        listener.waiting.into_iter().try_for_each(|id| self.close_connection(id))
    }

    fn next_request(&self, qp_type: QpType, port: u16, timeout: Duration) -> Option<CommId> {
        let (cm, mut found) = (self.cm().ok()?, None);
        let is_idle = |state: &mut State| {
            found =
                found.or_else(|| state.listeners.get_mut(&(qp_type, port))?.waiting.pop_front());
            found.is_none()
        };
        cm.changed.wait_while_for(&mut cm.state.lock(), is_idle, timeout);
        found
    }

    fn connect(
        &self,
        qpn: Qpn,
        listener: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<CommId, Error> {
        let cm = self.cm()?;
        let name = CommId(new_id() as u32);
        let (qp_type, parameters) = self.parameters(qpn, options)?;
        let id = cm.new_id(qp_type, name)?;
        let from = self.scoped((self.port.gid.ip(), 0).into());
        let to = self.scoped(listener);
        let mut connection =
            Connection::new(id, CmState::Connecting, CmPeer::new(listener, qp_type), parameters);
        connection.qpn = (qp_type != QpType::Ud).then_some(qpn);
        cm.state.lock().connections.add(name, connection);
        // SAFETY: the identifier has just been made, and the values outlive the calls.
        let resolving = unsafe {
            // An older kernel keeps its own choices.
            for (option, value) in [
                (RDMA_OPTION_ID_TOS, options.traffic_class),
                (RDMA_OPTION_ID_ACK_TIMEOUT, options.timeout),
            ] {
                (cm.library.rdma_set_option)(id.get(), RDMA_OPTION_ID, option, &raw const value, 1);
            }
            (cm.library.rdma_resolve_addr)(
                id.get(),
                from.as_ptr().cast(),
                to.as_ptr().cast(),
                RESOLVE_MS,
            )
        };
        check(&format!("find the way to {listener}"), resolving)
            .map(|()| name)
            .inspect_err(|_| _ = self.close_connection(name))
    }

    fn accept(&self, id: CommId, qpn: Qpn, options: &CmOptions<'_>) -> Result<(), Error> {
        let (cm, (qp_type, parameters)) = (self.cm()?, self.parameters(qpn, options)?);
        cm.with(id, |connection| connection.accept(cm, qp_type, parameters))
    }

    fn reject(&self, id: CommId, private_data: &[u8]) -> Result<(), Error> {
        let cm = self.cm()?;
        cm.with(id, |connection| connection.reject(cm, private_data))
    }

    fn disconnect(&self, id: CommId) {
        let _ = self.cm().and_then(|cm| {
            cm.with(id, |connection| {
                connection.disconnect(cm);
                Ok(())
            })
        });
    }

    fn close_connection(&self, id: CommId) -> Result<(), Error> {
        let cm = self.cm()?;
        let mut connection = cm.state.lock().connections.take(id)?;
        connection.disconnect(cm);
        cm.destroy(connection.id);
        Ok(())
    }

    fn await_connection(
        &self,
        id: CommId,
        pending: &[CmState],
        timeout: Duration,
    ) -> Result<(CmState, CmPeer), Error> {
        let cm = self.cm()?;
        let mut state = cm.state.lock();
        let is_pending = |state: &mut State| {
            state.connections.get(id).is_ok_and(|one| pending.contains(&one.state))
        };
        cm.changed.wait_while_for(&mut state, is_pending, timeout);
        state.connections.get(id).map(|connection| (connection.state, connection.peer.clone()))
    }
}
