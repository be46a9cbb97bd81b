//! `ibv_wr_*`: requests are built call by call, and posted together.

use std::ffi::c_int;
use std::ops::Range;

use softrnic_verbs::abi::*;
use softrnic_verbs::{Data, Immediate, Lkey, Refusal, Rkey, SendOp, SendRequest, Sge};

use super::address::Ah;
use super::post::{self, read_sge, remote};
use super::qp::Qp;
use super::window::{self, Mw};
use crate::edge::{Failure, Outcome, get, invalid, or_errno, require, slice, without_panic};

#[derive(Default)]
pub(super) struct Batch {
    drafts: Vec<Draft>,
    sges: Vec<Sge>,
    inline: Vec<u8>,
    /// The first mistake, which only `ibv_wr_complete` can report.
    failure: Option<Failure>,
}

struct Draft {
    request: SendRequest<'static>,
    sges: Range<usize>,
    inline: Option<Range<usize>>,
}

impl Batch {
    fn latest(&mut self) -> Outcome<&mut Draft> {
        self.drafts.last_mut().ok_or(invalid("no operation has been begun"))
    }

    fn post(&mut self, qp: &Qp) -> Outcome {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let requests = self.drafts.iter().map(|draft| {
            let mut whole: SendRequest<'_> = draft.request;
            whole.data = match draft.inline.clone() {
                Some(range) => Data::Inline(&self.inline[range]),
                None => Data::List(&self.sges[draft.sges.clone()]),
            };
            whole
        });
        Ok(qp.host.device.post(qp.qpn, |engine| engine.post_all(qp.qpn, requests))?)
    }
}

/// Only the table's calls come here, and the program makes them after `ibv_wr_start`.
fn edit(qp: &Qp, change: impl FnOnce(&mut Batch) -> Outcome) {
    // SAFETY: the caller's word that it has begun a batch, and so has the lock.
    let batch = unsafe { &mut *qp.batch.data_ptr() };
    if batch.failure.is_none() {
        batch.failure = without_panic(|| change(batch)).err();
    }
}

fn begin(
    qp: &Qp,
    op: Outcome<SendOp>,
    finish: impl FnOnce(SendRequest<'static>) -> SendRequest<'static>,
) {
    edit(qp, |batch| {
        let depth = qp.capacity.max_send_wr;
        require(
            batch.drafts.len() < depth as usize,
            Refusal::QueueFull { queue: "send", depth }.into(),
        )?;
        let request = finish(post::request(qp, op?, get!(qp, wr_id), get!(qp, wr_flags)));
        batch.drafts.push(Draft { request, sges: 0..0, inline: None });
        Ok(())
    });
}

fn begin_plain(qp: &Qp, op: SendOp) {
    begin(qp, Ok(op), |request| request);
}

pub(super) fn with_calls(qp_base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base,
        wr_atomic_cmp_swp: compare_swap as Call,
        wr_atomic_fetch_add: fetch_add as Call,
        wr_atomic_write: atomic_write as Call,
        wr_bind_mw: bind as Call,
        wr_local_inv: invalidate as Call,
        wr_rdma_read: read as Call,
        wr_rdma_write: write as Call,
        wr_rdma_write_imm: write_immediate as Call,
        wr_send: send as Call,
        wr_send_imm: send_immediate as Call,
        wr_send_inv: send_invalidate as Call,
        wr_set_ud_addr: set_destination as Call,
        wr_set_inline_data: set_inline as Call,
        wr_set_inline_data_list: set_inline_list as Call,
        wr_set_sge: set_sge as Call,
        wr_set_sge_list: set_sge_list as Call,
        wr_start: start as Call,
        wr_complete: complete as Call,
        wr_abort: abort as Call,
        ..Default::default()
    }
}

extern "C" fn start(qp: &Qp) {
    let mut batch = qp.batch.lock();
    batch.drafts.clear();
    batch.sges.clear();
    batch.inline.clear();
    batch.failure = None;
    std::mem::forget(batch);
}

unsafe extern "C" fn complete(qp: &Qp) -> c_int {
    // SAFETY: the caller's word that it has begun a batch.
    unsafe {
        let result = or_errno(|| (*qp.batch.data_ptr()).post(Qp::live(Some(qp))?));
        abort(qp);
        result
    }
}

unsafe extern "C" fn abort(qp: &Qp) {
    // SAFETY: the caller's word that it has begun a batch.
    unsafe { qp.batch.force_unlock() };
}

extern "C" fn compare_swap(qp: &Qp, rkey: u32, address: u64, compare: u64, swap: u64) {
    begin_plain(qp, SendOp::CompareSwap { remote: remote(address, rkey), compare, swap });
}

extern "C" fn fetch_add(qp: &Qp, rkey: u32, address: u64, add: u64) {
    begin_plain(qp, SendOp::FetchAdd { remote: remote(address, rkey), add });
}

extern "C" fn atomic_write(qp: &Qp, rkey: u32, address: u64, &value: &[u8; 8]) {
    begin_plain(qp, SendOp::AtomicWrite { remote: remote(address, rkey), value });
}

unsafe extern "C" fn bind(qp: &Qp, mw: &Mw, rkey: u32, asked: &ibv_mw_bind_info) {
    // SAFETY: the caller's word.
    begin(qp, unsafe { window::bind(mw, rkey, asked) }, |request| request);
}

extern "C" fn invalidate(qp: &Qp, rkey: u32) {
    begin_plain(qp, SendOp::Invalidate(Rkey(rkey)));
}

extern "C" fn read(qp: &Qp, rkey: u32, address: u64) {
    begin_plain(qp, SendOp::Read(remote(address, rkey)));
}

extern "C" fn write(qp: &Qp, rkey: u32, address: u64) {
    begin_plain(qp, SendOp::Write(remote(address, rkey)));
}

extern "C" fn write_immediate(qp: &Qp, rkey: u32, address: u64, data: u32) {
    begin(qp, Ok(SendOp::Write(remote(address, rkey))), |request| {
        request.immediate(Immediate(data.to_ne_bytes()))
    });
}

extern "C" fn send(qp: &Qp) {
    begin_plain(qp, SendOp::Send);
}

extern "C" fn send_immediate(qp: &Qp, data: u32) {
    begin(qp, Ok(SendOp::Send), |request| request.immediate(Immediate(data.to_ne_bytes())));
}

extern "C" fn send_invalidate(qp: &Qp, rkey: u32) {
    begin(qp, Ok(SendOp::Send), |request| request.invalidating(Rkey(rkey)));
}

extern "C" fn set_destination(qp: &Qp, ah: Option<&Ah>, qpn: u32, qkey: u32) {
    edit(qp, |batch| {
        batch.latest()?.request.destination = Some(post::destination(Ah::live(ah)?, qpn, qkey));
        Ok(())
    });
}

unsafe extern "C" fn set_inline(qp: &Qp, addr: *const u8, length: usize) {
    // SAFETY: the caller's word.
    unsafe { set_inline_list(qp, 1, &ibv_data_buf { addr, length }) };
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, list: *const ibv_data_buf) {
    edit(qp, |batch| {
        let start = batch.inline.len();
        // SAFETY: the caller's word.
        for piece in unsafe { slice(list, count)? } {
            let room = qp.capacity.max_inline_data as usize - (batch.inline.len() - start);
            require(
                piece.length <= room,
                Failure::Plain(libc::ENOMEM, "that is more than max_inline_data"),
            )?;
            // SAFETY: the caller's word.
            batch.inline.extend(unsafe { slice(piece.addr, piece.length)? });
        }
        batch.latest()?.inline = Some(start..batch.inline.len());
        Ok(())
    });
}

extern "C" fn set_sge(qp: &Qp, lkey: u32, address: u64, length: u32) {
    edit(qp, |batch| {
        batch.latest()?.sges = batch.sges.len()..batch.sges.len() + 1;
        batch.sges.push(Sge { address, length, lkey: Lkey(lkey) });
        Ok(())
    });
}

unsafe extern "C" fn set_sge_list(qp: &Qp, count: usize, list: *const ibv_sge) {
    edit(qp, |batch| {
        require(
            count <= qp.capacity.max_send_sge as usize,
            invalid("that is more than max_send_sge"),
        )?;
        batch.latest()?.sges = batch.sges.len()..batch.sges.len() + count;
        // SAFETY: the caller's word.
        batch.sges.extend(unsafe { slice(list, count)? }.iter().map(read_sge));
        Ok(())
    });
}
