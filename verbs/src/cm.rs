//! Connecting by IP address and port, through the connection manager.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use softrnic_packet::cm::CommId;

use crate::backend::{Backend, Owned};
use crate::{
    Access, CmOptions, CmPeer, CmState, Ending, Error, Qkey, QpAttributes, QpState, QpType,
    QueuePair,
};

/// The Q_Key of rdma_cm's UDP port space.
const DATAGRAM_QKEY: Qkey = Qkey(0x0123_4567);
/// Longer than the manager's own retries can last, so that those decide.
const HANDSHAKE: Duration = Duration::from_secs(600);

/// A port of the connection manager. Dropping it rejects the requests that wait there.
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// let listener = device.listen(QpType::Rc, 0, 16)?;
/// let address = (device.port().gid.ip(), listener.port()).into();
/// let accepting = std::thread::spawn(move || {
///     let request = listener.next_request(Duration::from_secs(5)).expect("a request");
///     let connection = request.accept(&server, &CmOptions::with_private_data(b"welcome"))?;
///     connection.wait_disconnected(Duration::from_secs(5));
///     Ok::<_, Error>(())
/// });
///
/// let connection = client.connect_to(address, &CmOptions::default())?;
/// assert!(connection.peer().private_data.starts_with(b"welcome"));
/// connection.disconnect();
/// accepting.join().unwrap()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Listener(Owned<(QpType, u16)>);

impl Listener {
    pub(crate) fn new(
        backend: &Arc<dyn Backend>,
        qp_type: QpType,
        port: u16,
        backlog: u32,
    ) -> Result<Self, Error> {
        let id = (qp_type, backend.listen(qp_type, port, backlog)?);
        Ok(Self(Owned::new(backend, id, |backend, (qp_type, port)| {
            backend.stop_listening(qp_type, port)
        })))
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.0.id.1
    }

    /// `rdma_get_request`, if one comes within `timeout`.
    pub fn next_request(&self, timeout: Duration) -> Option<ConnectionRequest> {
        let id = self.0.backend.next_request(self.0.id.0, self.port(), timeout)?;
        Connection::new(&self.0.backend, id).ok().map(ConnectionRequest)
    }
}

/// A peer that asks for a connection. Dropping it rejects it.
#[derive(Debug)]
pub struct ConnectionRequest(Connection);

impl ConnectionRequest {
    /// Who asks, for what service, and with what private data.
    pub fn peer(&self) -> &CmPeer {
        &self.0.peer
    }

    /// `rdma_accept`: takes `qp` to RTS, and blocks until the peer confirms.
    pub fn accept(self, qp: &QueuePair, options: &CmOptions<'_>) -> Result<Connection, Error> {
        self.start_accepting(qp, options)?.conclude(CmState::Accepting)
    }

    #[doc(hidden)]
    pub fn start_accepting(
        self,
        qp: &QueuePair,
        options: &CmOptions<'_>,
    ) -> Result<Connection, Error> {
        qp.prepare()?;
        self.0.handle.backend.accept(self.0.handle.id, qp.qpn(), options).map(|()| self.0)
    }

    /// `rdma_reject`, with up to 148 bytes for the peer's program, or 136 on UD.
    pub fn reject(self, private_data: &[u8]) -> Result<(), Error> {
        self.0.handle.backend.reject(self.0.handle.id, private_data)
    }
}

/// A connection. Dropping it, or its queue pair, disconnects it.
#[derive(Debug)]
#[must_use = "dropping a connection disconnects it"]
pub struct Connection {
    handle: Owned<CommId>,
    peer: CmPeer,
}

impl Connection {
    fn new(backend: &Arc<dyn Backend>, id: CommId) -> Result<Self, Error> {
        let handle = Owned::new(backend, id, |backend, id| backend.close_connection(id));
        Ok(Self { peer: backend.await_connection(id, &[], Duration::ZERO)?.1, handle })
    }

    /// A quick peer may have come and gone, and left work to be polled. That is no failure.
    fn conclude(self, pending: CmState) -> Result<Self, Error> {
        match self.handle.backend.await_connection(self.handle.id, &[pending], HANDSHAKE)? {
            (CmState::Ended(ending), peer) if ending != Ending::Disconnected => {
                Err(Error::NotConnected {
                    peer: peer.address,
                    ending,
                    private_data: peer.private_data,
                })
            }
            (_, peer) => Ok(Self { peer, ..self }),
        }
    }

    /// The other end. On UD, that names the queue pair and Q_Key to send to.
    pub fn peer(&self) -> &CmPeer {
        &self.peer
    }

    /// `rdma_disconnect`: both queue pairs go to ERROR. It blocks until the peer confirms, or for 4
    /// s.
    pub fn disconnect(&self) {
        self.start_disconnecting();
        self.wait_disconnected(HANDSHAKE);
    }

    #[doc(hidden)]
    pub fn start_disconnecting(&self) {
        self.handle.backend.disconnect(self.handle.id);
    }

    #[doc(hidden)]
    pub fn look(&self) -> Result<(CmState, CmPeer), Error> {
        self.handle.backend.await_connection(self.handle.id, &[], Duration::ZERO)
    }

    /// Blocks until the connection is over, and returns whether it was in time.
    pub fn wait_disconnected(&self, timeout: Duration) -> bool {
        let up = [CmState::Established, CmState::Disconnecting];
        let outcome = self.handle.backend.await_connection(self.handle.id, &up, timeout);
        !outcome.is_ok_and(|(state, _)| up.contains(&state))
    }
}

impl QueuePair {
    /// Takes a new queue pair to INIT, or to RTS on UD, as `rdma_create_qp` does. Call it to post
    /// receives before connecting or accepting.
    pub fn prepare(&self) -> Result<(), Error> {
        match (self.query()?.state, self.qp_type()) {
            (QpState::Reset, QpType::Ud) => self.activate(DATAGRAM_QKEY),
            (QpState::Reset, _) => {
                self.modify(&QpAttributes::new(QpState::Init).pkey_index(0).access(Access::all()))
            }
            _ => Ok(()),
        }
    }

    /// `rdma_connect`: takes the queue pair to RTS, connected to whoever accepts at `listener`.
    /// After a failure an RC or UC queue pair is in ERROR.
    pub fn connect_to(
        &self,
        listener: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<Connection, Error> {
        self.start_connecting(listener, options)?.conclude(CmState::Connecting)
    }

    #[doc(hidden)]
    pub fn start_connecting(
        &self,
        listener: SocketAddr,
        options: &CmOptions<'_>,
    ) -> Result<Connection, Error> {
        self.prepare()?;
        let backend = &self.handle.backend;
        Connection::new(backend, backend.connect(self.qpn(), listener, options)?)
    }
}
