//! Protection domains, and address handles.

use std::sync::Arc;

use softrnic_qp::{AhId, DomainId};

use crate::backend::{Backend, Owned};
use crate::{
    Access, CompletionQueue, Destination, Error, MemoryRegion, MemoryWindow, Qkey, QpCapacity,
    QpType, Qpn, QueuePair, Route, SharedReceiveQueue, SrqAttributes, WindowType,
};

/// A protection domain: `ibv_pd`. A queue pair reaches only the regions of its own domain.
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
/// let elsewhere = device.alloc_pd()?;
/// let foreign = elsewhere.register(8, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
///
/// client.post_send(&SendRequest::write(Data::Inline(b"hello"), foreign.remote()))?;
/// let outcome = cq.wait_one(Duration::from_secs(5));
/// assert!(matches!(outcome, Err(Error::Failed(done)) if done.status == Status::RemoteAccess));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ProtectionDomain(pub(crate) Arc<Owned<DomainId>>);

impl ProtectionDomain {
    pub(crate) fn new(backend: &Arc<dyn Backend>) -> Result<Self, Error> {
        let id = backend.create_domain()?;
        Ok(Self(Arc::new(Owned::new(backend, id, |backend, id| backend.destroy_domain(id)))))
    }

    /// `ibv_reg_mr`, over `length` zeroed bytes that the region owns.
    pub fn register(&self, length: usize, access: Access) -> Result<MemoryRegion, Error> {
        MemoryRegion::new(self, None, length, access)
    }

    /// `ibv_reg_mr_iova`: work requests and peers know the first byte as `address`.
    pub fn register_at(
        &self,
        address: u64,
        length: usize,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        MemoryRegion::new(self, Some(address), length, access)
    }

    /// `ibv_alloc_mw`.
    pub fn alloc_window(&self, kind: WindowType) -> Result<MemoryWindow, Error> {
        MemoryWindow::new(self, kind)
    }

    /// `ibv_create_srq`.
    pub fn create_srq(&self, attributes: SrqAttributes) -> Result<SharedReceiveQueue, Error> {
        SharedReceiveQueue::new(self, attributes)
    }

    /// `ibv_create_qp`, with the default [`QpCapacity`].
    pub fn create_qp(
        &self,
        qp_type: QpType,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
    ) -> Result<QueuePair, Error> {
        self.create_qp_with(qp_type, send_cq, recv_cq, QpCapacity::default())
    }

    /// `ibv_create_qp`.
    pub fn create_qp_with(
        &self,
        qp_type: QpType,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        capacity: QpCapacity,
    ) -> Result<QueuePair, Error> {
        QueuePair::new(self, qp_type, [send_cq.clone(), recv_cq.clone()], None, capacity)
    }

    /// `ibv_create_qp`, for a queue pair that takes its receives from `srq`.
    pub fn create_qp_on(
        &self,
        srq: &SharedReceiveQueue,
        qp_type: QpType,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        capacity: QpCapacity,
    ) -> Result<QueuePair, Error> {
        QueuePair::new(
            self,
            qp_type,
            [send_cq.clone(), recv_cq.clone()],
            Some(srq.clone()),
            capacity,
        )
    }

    /// `ibv_create_ah`.
    pub fn create_ah(&self, route: Route) -> Result<AddressHandle, Error> {
        let id = self.0.backend.create_ah(self.0.id, route)?;
        let handle = Owned::new(&self.0.backend, id, |backend, id| backend.destroy_ah(id));
        Ok(AddressHandle { handle, _domain: self.clone() })
    }
}

/// The way to one peer, for datagrams: `ibv_ah`.
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// let sender = pd.create_qp(QpType::Ud, &cq, &cq)?;
/// let receiver = pd.create_qp(QpType::Ud, &cq, &cq)?;
/// sender.activate(Qkey(7))?;
/// receiver.activate(Qkey(7))?;
/// let inbox = pd.register(GRH_LEN + 4, Access::LOCAL_WRITE)?;
/// receiver.post_recv(&RecvRequest::new(inbox.sge(..)))?;
///
/// let handle = pd.create_ah(Route::to(device.port().gid))?;
/// let destination = handle.destination(receiver.qpn(), Qkey(7));
/// sender.post_send(&SendRequest::send(Data::Inline(b"ping")).to(destination).unsignaled())?;
///
/// assert_eq!(cq.wait_one(Duration::from_secs(5))?.source_qp, Some(sender.qpn()));
/// assert_eq!(inbox.to_vec(GRH_LEN..)?, b"ping");
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct AddressHandle {
    handle: Owned<AhId>,
    _domain: ProtectionDomain,
}

impl AddressHandle {
    /// One of that peer's queue pairs, for [`SendRequest::to`](crate::SendRequest::to).
    pub fn destination(&self, qpn: Qpn, qkey: Qkey) -> Destination {
        Destination { ah: self.handle.id, qpn, qkey }
    }
}
