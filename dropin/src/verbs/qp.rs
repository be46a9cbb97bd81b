//! Queue pairs: their life, and their groups. Each has the extended structure.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use softrnic_qp::QpInit;
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, CqId, Gid, QpCapacity, QpType, Qpn};

use super::builder::{self, Batch};
use super::cq::Cq;
use super::device::Context;
use super::domain::Pd;
use super::events::Key;
use super::srq::Srq;
use crate::edge::{
    Failure, Handle, Outcome, get, given, invalid, or_errno, or_null, require, unsupported,
};
use crate::queue::Unacknowledged;

/// NICs give about this much unasked, and programs count on it.
const LEAST_INLINE: u32 = 256;

pub(crate) type Qp = Handle<ibv_qp_ex, Pair>;

pub(crate) struct Pair {
    pub(crate) qpn: Qpn,
    pub(crate) qp_type: QpType,
    pub(crate) capacity: ibv_qp_cap,
    pub(super) signals_all: bool,
    is_extended: bool,
    cqs: [CqId; 2],
    /// It is locked from `ibv_wr_start` to `ibv_wr_complete`.
    pub(super) batch: Mutex<Batch>,
    pub(super) unacknowledged: Arc<Unacknowledged>,
}

impl Qp {
    /// mlx5 does so when a queue pair is reset or destroyed, and programs have come to rely on it.
    pub(super) fn discard_completions(&self) {
        self.host.device.with_engine(|engine| {
            for cq in self.cqs {
                engine.discard_completions(cq, self.qpn);
            }
        });
    }
}

pub(crate) fn extend(plain: &ibv_qp_init_attr, pd: &Pd) -> ibv_qp_init_attr_ex {
    let &ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = plain;
    let comp_mask = IBV_QP_INIT_ATTR_PD;
    let pd = pd.pointer();
    ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..Default::default()
    }
}

fn check_request(asked: &ibv_qp_init_attr_ex) -> Outcome<QpType> {
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let writes = IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_LOCAL_INV
        | IBV_QP_EX_WITH_BIND_MW;
    let reliable = IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_SEND_WITH_INV
        | IBV_QP_EX_WITH_ATOMIC_WRITE;
    let (qp_type, operations) = match asked.qp_type {
        IBV_QPT_RC => (QpType::Rc, sends | writes | reliable),
        IBV_QPT_UC => (QpType::Uc, sends | writes),
        IBV_QPT_UD => (QpType::Ud, sends),
        _ => return Err(unsupported("a queue pair is RC, UC or UD")),
    };
    let has = |bit| asked.comp_mask & bit != 0;
    let known =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    require(
        !(has(!known) || has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && asked.create_flags != 0),
        unsupported("there are no offloads or flags"),
    )?;
    require(
        !has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) || asked.send_ops_flags & !u64::from(operations) == 0,
        unsupported("the service lacks one of those operations"),
    )?;
    require(has(IBV_QP_INIT_ATTR_PD), invalid("a queue pair needs a domain")).map(|()| qp_type)
}

fn grant(asked: ibv_qp_cap, has_srq: bool) -> QpCapacity {
    let own = |count: u32| if has_srq { 0 } else { count.max(1) };
    QpCapacity {
        max_send_wr: asked.max_send_wr.max(1),
        max_recv_wr: own(asked.max_recv_wr),
        max_send_sge: asked.max_send_sge.max(1),
        max_recv_sge: own(asked.max_recv_sge),
        max_inline_data: asked.max_inline_data.max(LEAST_INLINE),
    }
}

/// It writes back the capacity that was granted.
///
/// # Safety
/// The caller's word for the objects that are named.
pub(crate) unsafe fn create_qp(asked: &mut ibv_qp_init_attr_ex) -> Outcome<*mut Qp> {
    let qp_type = check_request(asked)?;
    // SAFETY: as above.
    let (pd, send_cq, recv_cq, srq) = unsafe {
        (
            Pd::at(asked.pd)?,
            Cq::at(asked.send_cq)?,
            Cq::at(asked.recv_cq)?,
            asked.srq.cast::<Srq>().as_ref(),
        )
    };
    let mut init = QpInit::new(qp_type, pd.id(), send_cq.id, recv_cq.id);
    init.capacity = grant(asked.cap, srq.is_some());
    init.srq = srq.map(|srq| srq.id);
    let events = pd.events()?;
    let qpn = pd.host.device.create_qp(init)?;
    let unacknowledged = Arc::default();
    asked.cap = convert::capacity(init.capacity);
    let base = ibv_qp {
        context: get!(pd, context),
        qp_context: asked.qp_context,
        pd: asked.pd,
        send_cq: asked.send_cq,
        recv_cq: asked.recv_cq,
        srq: asked.srq.cast(),
        handle: qpn.get(),
        qp_num: qpn.get(),
        qp_type: asked.qp_type,
        ..Default::default()
    };
    let pair = Pair {
        qpn,
        qp_type,
        capacity: asked.cap,
        signals_all: asked.sq_sig_all != 0,
        is_extended: asked.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0,
        cqs: [send_cq.id, recv_cq.id],
        batch: Mutex::default(),
        unacknowledged: Arc::clone(&unacknowledged),
    };
    let qp = Handle::new(pd.host, builder::with_calls(base), pair).share();
    Ok(pd.host.objects.add(Key::Qp(qpn), qp, unacknowledged, &events, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(
    pd: Option<&Pd>,
    asked: Option<&mut ibv_qp_init_attr>,
) -> *mut Qp {
    or_null(|| {
        let asked = given(asked)?;
        let mut extended = extend(asked, Pd::live(pd)?);
        // SAFETY: the caller's word.
        unsafe { create_qp(&mut extended) }.inspect(|_| asked.cap = extended.cap)
    })
}

pub(super) unsafe extern "C" fn create_qp_ex(
    _: Option<&Context>,
    asked: Option<&mut ibv_qp_init_attr_ex>,
) -> *mut Qp {
    // SAFETY: the caller's word.
    or_null(|| unsafe { create_qp(given(asked)?) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Option<&Qp>) -> Option<&Qp> {
    qp.filter(|qp| qp.is_extended)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_destroy_qp(qp: *mut Qp) -> c_int {
    let end = |qp: &Qp| {
        let groups = qp.host.device.with_engine(|engine| engine.groups_of(qp.qpn));
        require(
            groups.is_empty(),
            Failure::Plain(libc::EBUSY, "the queue pair is attached to a multicast group"),
        )?;
        qp.host.device.destroy_qp(qp.qpn)?;
        qp.discard_completions();
        qp.host.objects.remove(Key::Qp(qp.qpn), qp);
        Ok(())
    };
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Qp::destroy(qp, end) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: Option<&Qp>, group: Option<&[u8; 16]>, _lid: u16) -> c_int {
    or_errno(|| {
        let qp = Qp::live(qp)?;
        Ok(qp.host.device.attach(qp.qpn, Gid(*given(group)?))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: Option<&Qp>, group: Option<&[u8; 16]>, _lid: u16) -> c_int {
    or_errno(|| {
        let qp = Qp::live(qp)?;
        Ok(qp.host.device.detach(qp.qpn, Gid(*given(group)?))?)
    })
}

/// Only the last byte of each packet is sure to come after the rest.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: Option<&Qp>, _operation: u32, _flags: u32) -> c_int {
    0
}
