//! `ibv_start_poll` and the calls that read one completion at a time.

use std::ffi::{c_int, c_void};
use std::time::{Duration, SystemTime};

use softrnic_verbs::Backend;
use softrnic_verbs::abi::*;

use super::cq::{Cq, take};
use crate::edge::{attempt, set};

pub(super) fn with_calls(base: ibv_cq) -> ibv_cq_ex {
    macro_rules! reader {
        ($type:ty, |$done:pat_param, $time:pat_param| $value:expr) => {{
            extern "C" fn read(cq: &Cq) -> $type {
                // SAFETY: the caller's word that it has the cursor, and so the lock.
                let ($done, $time) = unsafe { *cq.current.data_ptr() };
                $value
            }
            read as Call
        }};
    }
    ibv_cq_ex {
        _base: base,
        start_poll: start_poll as Call,
        next_poll: next_poll as Call,
        end_poll: end_poll as Call,
        read_opcode: reader!(u32, |done, _| done.opcode),
        read_vendor_err: reader!(u32, |done, _| done.vendor_err),
        read_byte_len: reader!(u32, |done, _| done.byte_len),
        read_imm_data: reader!(u32, |done, _| done.imm_data),
        read_qp_num: reader!(u32, |done, _| done.qp_num),
        read_src_qp: reader!(u32, |done, _| done.src_qp),
        read_wc_flags: reader!(u32, |done, _| done.wc_flags),
        read_slid: reader!(u32, |done, _| done.slid.into()),
        read_sl: reader!(u8, |done, _| done.sl),
        read_dlid_path_bits: reader!(u8, |done, _| done.dlid_path_bits),
        read_completion_ts: reader!(u64, |_, time| time),
        read_completion_wallclock_ns: read_wall_clock as Call,
        ..Default::default()
    }
}

/// If it fails, the program does not call `end_poll`.
unsafe extern "C" fn start_poll(cq: &Cq, _asked: *const c_void) -> c_int {
    if !cq.host.is_ours() {
        return libc::EIO;
    }
    std::mem::forget(cq.current.lock());
    // SAFETY: the lock is ours.
    unsafe {
        let result = next_poll(cq);
        if result != 0 {
            end_poll(cq);
        }
        result
    }
}

unsafe extern "C" fn next_poll(cq: &Cq) -> c_int {
    let mut next = None;
    let taken = attempt(|| {
        take(cq, 1, |_, done, whole| next = Some((done, whole.timestamp.as_nanos() as u64)))
    });
    let Some(next) = next else { return taken.err().unwrap_or(libc::ENOENT) };
    set!(cq, status = next.0.status);
    set!(cq, wr_id = next.0.wr_id);
    // SAFETY: the caller's word that it has the cursor.
    unsafe { *cq.current.data_ptr() = next };
    0
}

unsafe extern "C" fn end_poll(cq: &Cq) {
    // SAFETY: the caller's word that it has the cursor.
    unsafe { cq.current.force_unlock() };
}

unsafe extern "C" fn read_wall_clock(cq: &Cq) -> u64 {
    // SAFETY: the caller's word that it has the cursor.
    let (_, stamp) = unsafe { *cq.current.data_ptr() };
    let age = attempt(|| Ok(cq.host.device.clock()))
        .unwrap_or_default()
        .saturating_sub(Duration::from_nanos(stamp));
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age).as_nanos() as u64
}
