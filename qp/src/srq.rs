//! Shared receive queues. A queue pair takes a request from one when a message needs it.

use crate::error::{require, within};
use crate::pair::RecvQueue;
use crate::{DomainId, DropReason, Error, RecvRequest, limits};

/// Names a shared receive queue within its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(#[doc(hidden)] pub u64);

/// How much a shared receive queue holds, and when it warns: `ibv_srq_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqAttributes {
    /// Requests in the queue.
    pub max_wr: u32,
    /// Scatter/gather elements in a request.
    pub max_sge: u32,
    /// When a message leaves fewer requests than this, there is one event and it returns to 0.
    pub limit: u32,
}

impl SrqAttributes {
    /// Room for `max_wr` requests of four elements, with no limit.
    pub const fn new(max_wr: u32) -> Self {
        Self { max_wr, max_sge: 4, limit: 0 }
    }

    fn check(&self, posted: u32) -> Result<(), Error> {
        within("max_wr", self.max_wr, posted.max(1)..=limits::QUEUE_DEPTH)?;
        within("max_sge", self.max_sge, 0..=limits::SGES)?;
        within("the limit", self.limit, 0..=self.max_wr)
    }
}

pub(crate) struct SharedReceives {
    pub(crate) domain: DomainId,
    pub(crate) attributes: SrqAttributes,
    queue: RecvQueue,
}

impl SharedReceives {
    pub(crate) fn new(domain: DomainId, attributes: SrqAttributes) -> Result<Self, Error> {
        attributes.check(0).map(|()| Self { domain, attributes, queue: RecvQueue::default() })
    }

    pub(crate) fn modify(&mut self, attributes: SrqAttributes) -> Result<(), Error> {
        attributes.check(self.queue.len() as u32).map(|()| self.attributes = attributes)
    }

    pub(crate) fn post(&mut self, request: &RecvRequest<'_>) -> Result<(), Error> {
        self.queue.post(request, self.attributes.max_wr, self.attributes.max_sge)
    }

    /// Hands over the oldest request if it has `room`. Returns whether that reached the limit.
    pub(crate) fn give(&mut self, to: &mut RecvQueue, room: u32) -> Result<bool, DropReason> {
        let capacity = self.queue.oldest().ok_or(DropReason::NoReceive)?.capacity;
        require(room <= capacity, DropReason::ReceiveTooShort)?;
        self.queue.move_oldest(to);
        let is_low = self.queue.len() < self.attributes.limit as usize;
        if is_low {
            self.attributes.limit = 0;
        }
        Ok(is_low)
    }
}
