//! Memory windows.

use std::ffi::c_int;

use softrnic_verbs::abi::*;
use softrnic_verbs::{Access, Backend, Bind, Lkey, Rkey, SendOp, WindowType};

use super::domain::Pd;
use super::post;
use super::qp::Qp;
use super::region::Mr;
use crate::edge::{Handle, Outcome, get, given, invalid, or_errno, or_null, set};

/// It keeps its first key, whose upper bits name it for good.
pub(super) type Mw = Handle<ibv_mw, Rkey>;

pub(super) extern "C" fn alloc_mw(pd: Option<&Pd>, code: u32) -> *mut Mw {
    or_null(|| {
        let kind = match code {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(invalid("a window is of type 1 or 2")),
        };
        let pd = Pd::live(pd)?;
        let rkey = pd.host.device.create_window(pd.id(), kind)?;
        let window = ibv_mw {
            context: get!(pd, context),
            pd: pd.pointer(),
            rkey: rkey.0,
            handle: rkey.0,
            _type: code,
        };
        Ok(Handle::new(pd.host, window, rkey).share())
    })
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut Mw) -> c_int {
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Mw::destroy(mw, |mw| Ok(mw.host.device.destroy_window(mw.own)?)) })
}

/// Only the lowest byte of `key` counts.
///
/// # Safety
/// The caller's word for the region.
pub(super) unsafe fn bind(mw: &Mw, key: u32, asked: &ibv_mw_bind_info) -> Outcome<SendOp> {
    // SAFETY: as above.
    let region = (asked.length > 0).then(|| unsafe { Mr::at(asked.mr) }).transpose()?;
    let lkey = region.map_or(Lkey::default(), |mr| Lkey(get!(mr, lkey)));
    let access = Access::from_bits_truncate(asked.mw_access_flags);
    let mut bind =
        Bind::new(Rkey(mw.own.0 & !0xff | key & 0xff), lkey, asked.addr, asked.length, access);
    bind.zero_based = asked.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0;
    Ok(SendOp::Bind(bind))
}

/// For type 1, whose next key the library picks.
pub(super) unsafe extern "C" fn bind_mw(
    qp: Option<&Qp>,
    mw: Option<&Mw>,
    asked: Option<&ibv_mw_bind>,
) -> c_int {
    or_errno(|| {
        let (qp, mw, asked) = (Qp::live(qp)?, Mw::live(mw)?, given(asked)?);
        let key = mw.own.0 & !0xff | get!(mw, rkey).wrapping_add(1) & 0xff;
        // SAFETY: the caller's word.
        let op = unsafe { bind(mw, key, &asked.bind_info)? };
        qp.host
            .device
            .post_send(qp.qpn, &[post::request(qp, op, asked.wr_id, asked.send_flags)])?;
        set!(mw, rkey = key);
        Ok(())
    })
}
