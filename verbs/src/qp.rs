//! Queue pairs.

use softrnic_qp::QpInit;

use crate::backend::Owned;
use crate::{
    CompletionQueue, Error, Gid, Port, PostError, ProtectionDomain, Psn, QpAttributes, QpCapacity,
    QpStatus, QpType, Qpn, RecvRequest, SendRequest, SharedReceiveQueue,
};

/// A queue pair: `ibv_qp`. It starts in RESET; [`connect`](Self::connect) or
/// [`activate`](Self::activate) brings it to RTS.
///
/// A SEND fills the oldest receive that the peer has posted:
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// connect_pair(&client, &server)?;
///
/// let inbox = pd.register(64, Access::LOCAL_WRITE)?;
/// server.post_recv(&RecvRequest::new(inbox.sge(..)).id(7))?;
/// client.post_send(&SendRequest::send(Data::Inline(b"hello")).unsignaled())?;
///
/// let received = cq.wait_one(Duration::from_secs(5))?;
/// assert_eq!((received.id, received.length), (7, 5));
/// assert_eq!(inbox.to_vec(..5)?, b"hello");
/// # Ok::<(), Error>(())
/// ```
///
/// A WRITE needs no call from the peer, only an address and a key:
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # connect_pair(&client, &server)?;
/// let target = pd.register(64, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
/// client.post_send(&SendRequest::write(Data::Inline(b"hello"), target.remote().offset(8)))?;
/// cq.wait_one(Duration::from_secs(5))?;
/// assert_eq!(target.to_vec(8..13)?, b"hello");
/// # Ok::<(), Error>(())
/// ```
///
/// An atomic changes one of the peer's words, and fetches what it held:
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # connect_pair(&client, &server)?;
/// let word = pd.register(8, Access::LOCAL_WRITE | Access::REMOTE_ATOMIC)?;
/// let old = pd.register(8, Access::LOCAL_WRITE)?;
///
/// client.post_send(&SendRequest::fetch_add(old.sge(..), word.remote(), 5))?;
/// cq.wait_one(Duration::from_secs(5))?;
/// assert_eq!((old.read_u64(0)?, word.read_u64(0)?), (0, 5));
///
/// client.post_send(&SendRequest::compare_swap(old.sge(..), word.remote(), 5, 9))?;
/// cq.wait_one(Duration::from_secs(5))?;
/// assert_eq!((old.read_u64(0)?, word.read_u64(0)?), (5, 9));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct QueuePair {
    pub(crate) handle: Owned<Qpn>,
    _parents: (ProtectionDomain, [CompletionQueue; 2], Option<SharedReceiveQueue>),
    qp_type: QpType,
    /// What the connection helpers send from. It is random, so that packets left over from an
    /// earlier connection are unlikely to fit this one.
    pub(crate) first_psn: Psn,
}

impl QueuePair {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        qp_type: QpType,
        cqs: [CompletionQueue; 2],
        srq: Option<SharedReceiveQueue>,
        capacity: QpCapacity,
    ) -> Result<Self, Error> {
        let first_psn = Psn::new(crate::soft::random()? as u32);
        let mut init = QpInit::new(qp_type, domain.0.id, cqs[0].0.id, cqs[1].0.id);
        init.capacity = capacity;
        init.srq = srq.as_ref().map(SharedReceiveQueue::id);
        let backend = &domain.0.backend;
        let handle =
            Owned::new(backend, backend.create_qp(init)?, |backend, qpn| backend.destroy_qp(qpn));
        Ok(Self { handle, _parents: (domain.clone(), cqs, srq), qp_type, first_psn })
    }

    /// The number that peers address it by.
    pub fn qpn(&self) -> Qpn {
        self.handle.id
    }

    /// The service.
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    pub(crate) fn port(&self) -> &Port {
        self.handle.backend.port()
    }

    /// `ibv_modify_qp`.
    pub fn modify(&self, change: &QpAttributes) -> Result<(), Error> {
        self.handle.backend.modify_qp(self.qpn(), change)
    }

    /// `ibv_query_qp`: the state, and the attributes as they were last set.
    pub fn query(&self) -> Result<QpAttributes, Error> {
        self.handle.backend.query_qp(self.qpn())
    }

    /// What it has queued, and its part of the device's counters.
    pub fn status(&self) -> Result<QpStatus, Error> {
        self.handle.backend.qp_status(self.qpn())
    }

    /// `ibv_attach_mcast`: a UD queue pair also receives what is sent to `group`, under its own
    /// Q_Key. Anyone may send there, with [`Qpn::MULTICAST`]. Dropping it detaches it.
    pub fn attach(&self, group: impl Into<Gid>) -> Result<(), Error> {
        self.handle.backend.attach(self.qpn(), group.into())
    }

    /// `ibv_detach_mcast`.
    pub fn detach(&self, group: impl Into<Gid>) -> Result<(), Error> {
        self.handle.backend.detach(self.qpn(), group.into())
    }

    /// `ibv_post_send`.
    pub fn post_send(&self, request: &SendRequest<'_>) -> Result<(), Error> {
        Ok(self.post_send_list(std::slice::from_ref(request))?)
    }

    /// `ibv_post_send` of a list. Small messages go much faster so, since they share system calls.
    pub fn post_send_list(&self, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        // A NIC would report success for such a datagram and send nothing, which helps nobody.
        let mtu = self.port().mtu;
        let too_long = |request: &SendRequest<'_>| {
            self.qp_type == QpType::Ud && request.data.length() > mtu.bytes().into()
        };
        let posted = requests.iter().position(too_long).unwrap_or(requests.len());
        self.handle.backend.post_send(self.qpn(), &requests[..posted])?;
        requests.get(posted).map_or(Ok(()), |refused| {
            Err(PostError {
                posted,
                cause: Error::DatagramTooLong { length: refused.data.length(), mtu },
            })
        })
    }

    /// `ibv_post_recv`.
    pub fn post_recv(&self, request: &RecvRequest<'_>) -> Result<(), Error> {
        Ok(self.post_recv_list(std::slice::from_ref(request))?)
    }

    /// `ibv_post_recv` of a list.
    pub fn post_recv_list(&self, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        self.handle.backend.post_recv(self.qpn(), requests)
    }
}
