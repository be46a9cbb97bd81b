//! Posting work requests, as linked lists.

use std::ptr;

use super::context::{Context, Objects, Qp};
use super::library::{check, failure};
use crate::abi::*;
use crate::{
    Bind, Data, Error, PostError, QpType, RecvRequest, Refusal, Remote, SendOp, SendRequest,
    WindowType,
};

pub(super) fn unsupported(action: &str) -> Error {
    failure(action, std::io::ErrorKind::Unsupported.into())
}

/// Inline bytes are named by their own address, which only the provider's copy uses.
fn elements(data: &Data<'_>) -> Vec<ibv_sge> {
    match data {
        Data::Inline(bytes) => {
            let length = bytes.len().try_into().unwrap_or(u32::MAX);
            vec![ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length, lkey: 0 }]
        }
        _ => data
            .sges()
            .iter()
            .map(|sge| ibv_sge { addr: sge.address, length: sge.length, lkey: sge.lkey.0 })
            .collect(),
    }
    .into_iter()
    // To some devices a length of 0 means 2 GiB.
    .filter(|element| element.length > 0)
    .collect()
}

/// Links `requests` through `next`, and posts them. `object` has to be alive.
unsafe fn post_list<O, R>(
    call: Post<O, R>,
    object: *mut O,
    requests: &mut [R],
    next: unsafe fn(*mut R) -> *mut *mut R,
) -> Result<(), PostError> {
    let (first, mut bad) = (requests.as_mut_ptr(), ptr::null_mut::<R>());
    let Some(call) = call.filter(|_| !requests.is_empty()) else { return Ok(()) };
    // SAFETY: every link stays within `requests`, whose elements outlive the call.
    let result = unsafe {
        (1..requests.len()).for_each(|index| *next(first.add(index - 1)) = first.add(index));
        call(object, first, &raw mut bad)
    };
    let posted = bad.addr().saturating_sub(first.addr()) / size_of::<R>();
    check("post the work request", result).map_err(|cause| PostError { posted, cause })
}

/// `object` has to be alive.
pub(super) unsafe fn receives<O>(
    call: Post<O, ibv_recv_wr>,
    object: *mut O,
    requests: &[RecvRequest<'_>],
) -> Result<(), PostError> {
    let posted =
        requests.iter().take_while(|request| !matches!(request.data, Data::Inline(_))).count();
    let mut lists: Vec<_> =
        requests[..posted].iter().map(|request| elements(&request.data)).collect();
    let describe = |(request, list): (&RecvRequest<'_>, &mut Vec<_>)| ibv_recv_wr {
        wr_id: request.id,
        next: ptr::null_mut(),
        sg_list: list.as_mut_ptr(),
        num_sge: list.len() as _,
    };
    let mut described: Vec<_> = requests.iter().zip(&mut lists).map(describe).collect();
    // SAFETY: the caller vouches for the object, and the lists outlive the call.
    unsafe { post_list(call, object, &mut described, |request| &raw mut (*request).next)? };
    if posted < requests.len() {
        Err(PostError { posted, cause: NOT_INLINE.into() })
    } else {
        Ok(())
    }
}

const NOT_INLINE: Refusal =
    Refusal::Invalid("only a SEND or WRITE can be inline: give registered memory");

pub(super) fn sends(
    context: &Context,
    objects: &Objects,
    qp: &Qp,
    requests: &[SendRequest<'_>],
) -> Result<(), PostError> {
    let mut lists: Vec<_> = requests.iter().map(|request| elements(&request.data)).collect();
    let (mut run, mut start) = (Vec::with_capacity(requests.len()), 0);
    let flush = |run: &mut Vec<ibv_send_wr>, start: usize| {
        // SAFETY: the tables hold all that the requests name, and the lists outlive the call.
        let posted = unsafe {
            post_list(context.ops().post_send, qp.handle.get(), run, |request| {
                &raw mut (*request).next
            })
        };
        run.clear();
        posted.map_err(|error| PostError { posted: start + error.posted, ..error })
    };
    for (posted, (request, list)) in requests.iter().zip(&mut lists).enumerate() {
        match describe(objects, qp, request, list) {
            Ok(described) if !binds_type_one(objects, request) => run.push(described),
            alone => {
                flush(&mut run, start)?;
                alone
                    .and_then(|bind| bind_type_one(context, qp, &bind))
                    .map_err(|cause| PostError { posted, cause })?;
                start = posted + 1;
            }
        }
    }
    flush(&mut run, start)
}

fn binds_type_one(objects: &Objects, request: &SendRequest<'_>) -> bool {
    let SendOp::Bind(bind) = request.op else { return false };
    matches!(objects.windows.get(bind.rkey.0 >> 8), Ok((_, WindowType::One)))
}

/// It has a call of its own, which gives the window the same next key as we do.
fn bind_type_one(context: &Context, qp: &Qp, request: &ibv_send_wr) -> Result<(), Error> {
    let call = context.ops().bind_mw.ok_or_else(|| unsupported("bind a window"))?;
    let mut bind = ibv_mw_bind {
        wr_id: request.wr_id,
        send_flags: request.send_flags,
        bind_info: request.bind_mw.bind_info,
    };
    // SAFETY: the caller holds the tables, and so the queue pair, the window and the region.
    check("bind a window", unsafe { call(qp.handle.get(), request.bind_mw.mw, &raw mut bind) })
}

fn describe(
    objects: &Objects,
    qp: &Qp,
    request: &SendRequest<'_>,
    list: &mut [ibv_sge],
) -> Result<ibv_send_wr, Error> {
    let is_inline = matches!(request.data, Data::Inline(_));
    // libmlx5 compares the length with its limit as an `int`, which 2 GiB would pass.
    if is_inline && list.iter().any(|element| element.length > u16::MAX.into()) {
        return Err(unsupported("post more than 65,535 bytes inline"));
    }
    let flags = [
        (request.fence, IBV_SEND_FENCE),
        (request.signaled, IBV_SEND_SIGNALED),
        (request.solicited, IBV_SEND_SOLICITED),
        (is_inline, IBV_SEND_INLINE),
    ];
    let mut described = ibv_send_wr {
        wr_id: request.id,
        sg_list: list.as_mut_ptr(),
        num_sge: list.len() as _,
        send_flags: flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum(),
        imm_data: request
            .immediate
            .map(|data| u32::from_ne_bytes(data.0))
            .or(request.invalidate.map(|key| key.0))
            .unwrap_or(0),
        ..Default::default()
    };
    if is_inline && !matches!(request.op, SendOp::Send | SendOp::Write(_)) {
        return Err(NOT_INLINE.into());
    }
    described.opcode = set_operation(objects, request, &mut described)?;
    // A provider would take whatever else stands there for the pointer to an address handle.
    match (qp.qp_type, request.destination, request.op) {
        (QpType::Ud, Some(to), SendOp::Send) => {
            described.wr.ud = wr_ud {
                ah: objects.routes.get(to.ah)?.get(),
                remote_qpn: to.qpn.get(),
                remote_qkey: to.qkey.0,
            };
        }
        (QpType::Ud, ..) => {
            return Err(Refusal::Invalid("UD takes only a SEND with a destination").into());
        }
        (_, Some(_), _) => {
            return Err(Refusal::Invalid("only a UD send takes a destination").into());
        }
        _ => {}
    }
    Ok(described)
}

/// Returns the opcode.
fn set_operation(
    objects: &Objects,
    request: &SendRequest<'_>,
    described: &mut ibv_send_wr,
) -> Result<u32, Error> {
    let atomic = |Remote { address, rkey }, compare_add, swap| wr_atomic {
        remote_addr: address,
        compare_add,
        swap,
        rkey: rkey.0,
    };
    match request.op {
        SendOp::Write(remote) | SendOp::Read(remote) => {
            described.wr.rdma = wr_rdma { remote_addr: remote.address, rkey: remote.rkey.0 }
        }
        SendOp::FetchAdd { remote, add } => described.wr.atomic = atomic(remote, add, 0),
        SendOp::CompareSwap { remote, compare, swap } => {
            described.wr.atomic = atomic(remote, compare, swap)
        }
        SendOp::Bind(bind) => described.bind_mw = describe_bind(objects, &bind)?,
        SendOp::Invalidate(rkey) => described.imm_data = rkey.0,
        _ => {}
    }
    Ok(match (request.op, request.immediate, request.invalidate) {
        (SendOp::Send, None, None) => IBV_WR_SEND,
        (SendOp::Send, Some(_), None) => IBV_WR_SEND_WITH_IMM,
        (SendOp::Send, None, Some(_)) => IBV_WR_SEND_WITH_INV,
        (SendOp::Write(_), None, None) => IBV_WR_RDMA_WRITE,
        (SendOp::Write(_), Some(_), None) => IBV_WR_RDMA_WRITE_WITH_IMM,
        (SendOp::Read(_), None, None) => IBV_WR_RDMA_READ,
        (SendOp::FetchAdd { .. }, None, None) => IBV_WR_ATOMIC_FETCH_AND_ADD,
        (SendOp::CompareSwap { .. }, None, None) => IBV_WR_ATOMIC_CMP_AND_SWP,
        (SendOp::AtomicWrite { .. }, ..) => return Err(unsupported("post an ATOMIC WRITE")),
        (SendOp::Bind(_), None, None) => IBV_WR_BIND_MW,
        (SendOp::Invalidate(_), None, None) => IBV_WR_LOCAL_INV,
        _ => {
            return Err(Refusal::Invalid(
                "that operation takes no immediate data or key to invalidate",
            )
            .into());
        }
    })
}

fn describe_bind(objects: &Objects, bind: &Bind) -> Result<wr_bind, Error> {
    let bind_info = ibv_mw_bind_info {
        mr: objects.regions.get(bind.region)?.get(),
        addr: bind.address,
        length: bind.length,
        mw_access_flags: bind.access.bits()
            | if bind.zero_based { IBV_ACCESS_ZERO_BASED } else { 0 },
    };
    Ok(wr_bind { mw: objects.windows.get(bind.rkey.0 >> 8)?.0.get(), rkey: bind.rkey.0, bind_info })
}
