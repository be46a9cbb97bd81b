//! Protection domains, and address handles.

use std::sync::Arc;

use softrnic_qp::{AhId, DomainId};

use crate::backend::{Backend, Owned};
use crate::{
    Access, CompletionQueue, Destination, Error, MemoryRegion, MemoryWindow, Qkey, QpCapacity,
    QpType, Qpn, QueuePair, Route, SharedReceiveQueue, SrqAttributes, WindowType,
};

/// A protection domain: `ibv_pd`. A queue pair reaches only the regions of its own domain.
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
