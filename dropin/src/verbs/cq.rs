//! Completion queues. Each has the extended structure, which starts as the plain one does.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, Completion, CqId, Notify};

use super::cursor;
use super::device::Context;
use super::events::{Channel, Key, count_users};
use crate::edge::{
    Handle, Outcome, attempt, get, given, invalid, or_errno, or_null, require, set, unsupported,
};
use crate::queue::Unacknowledged;

pub(crate) type Cq = Handle<ibv_cq_ex, Queue>;

pub(crate) struct Queue {
    pub(super) id: CqId,
    pub(super) unacknowledged: Arc<Unacknowledged>,
    /// The completion at the extended interface's cursor. It is locked from its start to its end.
    pub(super) current: Mutex<(ibv_wc, u64)>,
}

pub(crate) fn create_cq(
    context: &Context,
    depth: u32,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
) -> Outcome<*mut Cq> {
    let id = context.host.device.create_cq(depth)?;
    let unacknowledged = Arc::default();
    let base = ibv_cq {
        context: context.pointer(),
        channel: channel.map_or(std::ptr::null_mut(), Handle::pointer),
        cq_context,
        handle: id.0 as u32,
        cqe: depth as c_int,
        ..Default::default()
    };
    let queue =
        Queue { id, unacknowledged: Arc::clone(&unacknowledged), current: Mutex::default() };
    let cq = Handle::new(context.host, cursor::with_calls(base), queue).share();
    context.host.objects.add(Key::Cq(id), cq, unacknowledged, context, channel);
    if let Some(channel) = channel {
        count_users(channel);
    }
    Ok(cq)
}

fn check_vector(vector: u32) -> Outcome {
    require(vector == 0, invalid("there is only completion vector 0"))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: Option<&Context>,
    depth: u32,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: u32,
) -> *mut Cq {
    or_null(|| {
        check_vector(vector)?;
        create_cq(Context::live(context)?, depth, cq_context, channel)
    })
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: Option<&Context>,
    asked: Option<&ibv_cq_init_attr_ex>,
) -> *mut Cq {
    or_null(|| {
        let asked = given(asked)?;
        let lacking = IBV_WC_EX_WITH_CVLAN | IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_TM_INFO;
        let flags =
            if asked.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 { 0 } else { asked.flags };
        require(
            asked.comp_mask < 2 * IBV_CQ_INIT_ATTR_MASK_PD,
            invalid("comp_mask has an unknown bit"),
        )?;
        require(
            asked.wc_flags & u64::from(lacking) == 0,
            unsupported("a completion has no VLAN, flow tag or tag matching"),
        )?;
        require(
            flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
            unsupported("an overrun cannot be ignored"),
        )?;
        check_vector(asked.comp_vector)?;
        // SAFETY: the caller's word.
        let channel = unsafe { asked.channel.cast::<Channel>().as_ref() };
        create_cq(Context::live(context)?, asked.cqe, asked.cq_context, channel)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Option<&Cq>, depth: u32) -> c_int {
    or_errno(|| {
        let cq = Cq::live(cq)?;
        cq.host.device.resize_cq(cq.id, depth)?;
        set!(cq, _base.cqe = depth as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_destroy_cq(cq: *mut Cq) -> c_int {
    let end = |cq: &Cq| {
        cq.host.device.destroy_cq(cq.id)?;
        cq.host.objects.remove(Key::Cq(cq.id), cq);
        // SAFETY: a channel outlasts its queues.
        let channel = unsafe { get!(cq, _base.channel).cast::<Channel>().as_ref() };
        if let Some(channel) = channel {
            count_users(channel);
        }
        Ok(())
    };
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Cq::destroy(cq, end) })
}

pub(super) extern "C" fn req_notify_cq(cq: Option<&Cq>, solicited_only: c_int) -> c_int {
    let notify = if solicited_only == 0 { Notify::Any } else { Notify::Solicited };
    or_errno(|| Cq::live(cq).and_then(|cq| Ok(cq.host.device.arm_cq(cq.id, notify)?)))
}

pub(super) unsafe extern "C" fn poll_cq(cq: Option<&Cq>, most: c_int, into: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's word for `most` entries.
    let store = |index, done, _: &_| unsafe { into.add(index).write(done) };
    attempt(|| take(Cq::live(cq)?, most.max(0) as usize, store))
        .map_or_else(|errno| -errno, |count| count as c_int)
}

pub(super) fn take(
    cq: &Cq,
    most: usize,
    mut store: impl FnMut(usize, ibv_wc, &Completion),
) -> Outcome<usize> {
    thread_local! {
        static TAKEN: RefCell<Vec<Completion>> = const { RefCell::new(Vec::new()) };
    }
    // A thread that is ending has no buffer any more.
    let mut taken = TAKEN.try_with(RefCell::take).unwrap_or_default();
    let is_ipv4 = cq.host.gid().is_ipv4();
    taken.clear();
    let count = cq.host.device.poll_cq(cq.id, &mut taken, most)?.completions;
    for (index, done) in taken.iter().enumerate() {
        crate::remarks::note_completion(done);
        store(index, describe(done, is_ipv4), done);
    }
    let _ = TAKEN.try_with(|kept| kept.replace(taken));
    Ok(count)
}

fn describe(done: &Completion, is_ipv4: bool) -> ibv_wc {
    /// mlx5 gives the kind of network header in place of the service level, and UCX relies on that.
    const OVER_IPV4: u8 = 2;
    let flag = |is_set: bool, bit| if is_set { bit } else { 0 };
    let immediate = done.immediate.map(|data| u32::from_ne_bytes(data.0));
    ibv_wc {
        wr_id: done.id,
        status: done.status.code(),
        opcode: convert::completion_code(done.kind),
        byte_len: done.length,
        imm_data: immediate.or(done.invalidated.map(|rkey| rkey.0)).unwrap_or(0),
        qp_num: done.qpn.get(),
        src_qp: done.source_qp.unwrap_or_default().get(),
        wc_flags: flag(done.source_qp.is_some(), IBV_WC_GRH)
            | flag(immediate.is_some(), IBV_WC_WITH_IMM)
            | flag(done.invalidated.is_some(), IBV_WC_WITH_INV),
        sl: if done.source_qp.is_some() && is_ipv4 { OVER_IPV4 } else { 0 },
        ..Default::default()
    }
}
