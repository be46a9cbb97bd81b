//! What the engine reports outside of completions.

use softrnic_packet::Qpn;

use crate::{CqId, SrqId};

/// Something that happened outside of any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An armed completion queue got the completion that it waited for.
    Notified(CqId),
    /// `CQ_ERR`: a completion found its queue full.
    CqOverrun(CqId),
    /// `COMM_EST`: the first request reached a queue pair in RTR.
    Established(Qpn),
    /// `QP_REQ_ERR`: the peer sent an invalid request, and the queue pair is in error.
    RequestError(Qpn),
    /// `QP_ACCESS_ERR`: the peer broke the access rules, and the queue pair is in error.
    AccessError(Qpn),
    /// `QP_FATAL`: a completion of the queue pair was lost to an overrun, and it is in error.
    Fatal(Qpn),
    /// `SQ_DRAINED`: a queue pair in SQD has finished the sends that it had begun.
    Drained(Qpn),
    /// `QP_LAST_WQE_REACHED`: a queue pair in error will take no more from its shared queue.
    LastReceive(Qpn),
    /// `SRQ_LIMIT_REACHED`: fewer receives are left than the limit, which is now 0.
    SrqLimit(SrqId),
}
