//! Posting lists of work requests.

use std::ffi::c_int;
use std::ptr;

use softrnic_qp::Engine;
use softrnic_verbs::abi::*;
use softrnic_verbs::{
    Data, Destination, Immediate, Lkey, Qkey, QpType, Qpn, RecvRequest, Refusal, Remote, Rkey,
    SendOp, SendRequest, Sge, limits,
};

use super::address::Ah;
use super::qp::Qp;
use super::srq::Srq;
use super::window::{self, Mw};
use crate::edge::{Outcome, invalid, or_errno, require, slice, unsupported};

pub(super) fn request(qp: &Qp, op: SendOp, id: u64, flags: u32) -> SendRequest<'static> {
    let mut request = SendRequest::new(op, Data::EMPTY).id(id);
    request.signaled = qp.signals_all || flags & IBV_SEND_SIGNALED != 0;
    request.solicited = flags & IBV_SEND_SOLICITED != 0;
    request.fence = flags & IBV_SEND_FENCE != 0;
    request
}

pub(super) fn remote(address: u64, rkey: u32) -> Remote {
    Remote { address, rkey: Rkey(rkey) }
}

pub(super) fn destination(ah: &Ah, qpn: u32, qkey: u32) -> Destination {
    Destination { ah: ah.own, qpn: Qpn::new(qpn), qkey: Qkey(qkey) }
}

pub(super) fn read_sge(sge: &ibv_sge) -> Sge {
    Sge { address: sge.addr, length: sge.length, lkey: Lkey(sge.lkey) }
}

/// Calls `post` with the list in the engine's form.
fn with_sges(list: &[ibv_sge], post: impl FnOnce(Data<'_>) -> Result<(), Refusal>) -> Outcome {
    if let [only] = list {
        return Ok(post(read_sge(only).into())?);
    }
    let mut room = [Sge::default(); limits::SGES as usize];
    let sges = room.get_mut(..list.len()).ok_or(invalid("a request has 32 SGEs at most"))?;
    for (to, from) in sges.iter_mut().zip(list) {
        *to = read_sge(from);
    }
    Ok(post(Data::List(sges))?)
}

/// # Safety
/// The caller's word that each address is its own pointer.
unsafe fn gather<'a>(list: &[ibv_sge], room: &'a mut [u8]) -> Outcome<&'a [u8]> {
    let mut length = 0;
    for sge in list {
        let place = room[length..]
            .get_mut(..sge.length as usize)
            .ok_or(invalid("that is too much inline data"))?;
        // SAFETY: as above.
        place.copy_from_slice(unsafe {
            slice(ptr::with_exposed_provenance(sge.addr as usize), sge.length)?
        });
        length += place.len();
    }
    Ok(&room[..length])
}

/// All but its data.
///
/// # Safety
/// The caller's word for the objects that it names.
unsafe fn read_send(qp: &Qp, work: &ibv_send_wr) -> Outcome<SendRequest<'static>> {
    // SAFETY: each is called only for the opcodes that the caller has to set it for.
    let (range, word, compare_add, swap) = unsafe {
        (
            || remote(work.wr.rdma.remote_addr, work.wr.rdma.rkey),
            || remote(work.wr.atomic.remote_addr, work.wr.atomic.rkey),
            || work.wr.atomic.compare_add,
            || work.wr.atomic.swap,
        )
    };
    let op = match work.opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV => SendOp::Send,
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => SendOp::Write(range()),
        IBV_WR_RDMA_READ => SendOp::Read(range()),
        IBV_WR_ATOMIC_FETCH_AND_ADD => SendOp::FetchAdd { remote: word(), add: compare_add() },
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            SendOp::CompareSwap { remote: word(), compare: compare_add(), swap: swap() }
        }
        IBV_WR_LOCAL_INV => SendOp::Invalidate(Rkey(work.imm_data)),
        // SAFETY: as above.
        IBV_WR_BIND_MW => unsafe {
            window::bind(Mw::at(work.bind_mw.mw)?, work.bind_mw.rkey, &work.bind_mw.bind_info)?
        },
        _ => return Err(unsupported("there is no such operation")),
    };
    let mut request = request(qp, op, work.wr_id, work.send_flags);
    request.immediate = matches!(work.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM)
        .then_some(Immediate(work.imm_data.to_ne_bytes()));
    request.invalidate = (work.opcode == IBV_WR_SEND_WITH_INV).then_some(Rkey(work.imm_data));
    if (qp.qp_type, op) == (QpType::Ud, SendOp::Send) {
        // SAFETY: as above.
        let (ah, ud) = unsafe { (Ah::at(work.wr.ud.ah)?, work.wr.ud) };
        request.destination = Some(destination(ah, ud.remote_qpn, ud.remote_qkey));
    }
    Ok(request)
}

/// # Safety
/// The caller's word for the request.
unsafe fn send(engine: &mut Engine, qp: &Qp, work: &ibv_send_wr) -> Outcome {
    // SAFETY: as above.
    let (request, list) = unsafe { (read_send(qp, work)?, slice(work.sg_list, work.num_sge)?) };
    let mut post = |data: Data<'_>| {
        let mut whole: SendRequest<'_> = request;
        whole.data = data;
        engine.post_send(qp.qpn, &whole)
    };
    match request.op {
        SendOp::Bind(_) | SendOp::Invalidate(_) => Ok(post(Data::EMPTY)?),
        SendOp::Send | SendOp::Write(_) if work.send_flags & IBV_SEND_INLINE != 0 => {
            let mut room = [0; limits::INLINE_BYTES as usize];
            // SAFETY: as above.
            Ok(post(Data::Inline(unsafe { gather(list, &mut room)? }))?)
        }
        _ => with_sges(list, post),
    }
}

/// Follows a list until a request fails, and leaves that in `bad`.
///
/// # Safety
/// The caller's word for the list.
unsafe fn each<T>(
    mut next: *mut T,
    bad: Option<&mut *mut T>,
    mut post: impl FnMut(&T) -> Outcome<*mut T>,
) -> Outcome {
    // SAFETY: as above.
    while let Some(work) = unsafe { next.as_ref() } {
        match post(work) {
            Ok(following) => next = following,
            Err(failure) => {
                if let Some(bad) = bad {
                    *bad = next;
                }
                return Err(failure);
            }
        }
    }
    Ok(())
}

/// # Safety
/// The caller's word for the list.
unsafe fn receive(
    first: *mut ibv_recv_wr,
    bad: Option<&mut *mut ibv_recv_wr>,
    mut post: impl FnMut(&RecvRequest<'_>) -> Result<(), Refusal>,
) -> Outcome {
    // SAFETY: as above.
    unsafe {
        each(first, bad, |work| {
            with_sges(slice(work.sg_list, work.num_sge)?, |data| {
                post(&RecvRequest::new(data).id(work.wr_id))
            })
            .map(|()| work.next)
        })
    }
}

pub(super) unsafe extern "C" fn post_send(
    qp: Option<&Qp>,
    first: *mut ibv_send_wr,
    bad: Option<&mut *mut ibv_send_wr>,
) -> c_int {
    or_errno(|| {
        let qp = Qp::live(qp)?;
        require(!first.is_null(), invalid("the list is empty"))?;
        // SAFETY: the caller's word.
        qp.host.device.post(qp.qpn, |engine| unsafe {
            each(first, bad, |work| send(engine, qp, work).map(|()| work.next))
        })
    })
}

pub(super) unsafe extern "C" fn post_recv(
    qp: Option<&Qp>,
    first: *mut ibv_recv_wr,
    bad: Option<&mut *mut ibv_recv_wr>,
) -> c_int {
    or_errno(|| {
        let qp = Qp::live(qp)?;
        // SAFETY: the caller's word.
        qp.host.device.post_receives(|engine| unsafe {
            receive(first, bad, |request| engine.post_recv(qp.qpn, request))
        })
    })
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: Option<&Srq>,
    first: *mut ibv_recv_wr,
    bad: Option<&mut *mut ibv_recv_wr>,
) -> c_int {
    or_errno(|| {
        let srq = Srq::live(srq)?;
        // SAFETY: the caller's word.
        srq.host.device.post_receives(|engine| unsafe {
            receive(first, bad, |request| engine.post_srq_recv(srq.id, request))
        })
    })
}
