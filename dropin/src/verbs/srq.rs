//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, SrqAttributes, SrqId};

use super::device::Context;
use super::domain::Pd;
use super::events::Key;
use crate::edge::{Handle, Outcome, get, given, invalid, or_errno, or_null, require, unsupported};
use crate::queue::Unacknowledged;

pub(crate) type Srq = Handle<ibv_srq, Shared>;

pub(crate) struct Shared {
    pub(super) id: SrqId,
    pub(super) unacknowledged: Arc<Unacknowledged>,
}

pub(crate) fn extend(plain: &ibv_srq_init_attr, pd: &Pd) -> ibv_srq_init_attr_ex {
    let &ibv_srq_init_attr { srq_context, attr } = plain;
    ibv_srq_init_attr_ex {
        srq_context,
        attr,
        comp_mask: IBV_SRQ_INIT_ATTR_PD,
        srq_type: IBV_SRQT_BASIC,
        pd: pd.pointer(),
    }
}

/// # Safety
/// The caller's word for the domain.
pub(crate) unsafe fn create_srq(asked: &ibv_srq_init_attr_ex) -> Outcome<*mut Srq> {
    let is_basic =
        asked.comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 || asked.srq_type == IBV_SRQT_BASIC;
    require(is_basic, unsupported("there is no XRC or tag matching"))?;
    require(asked.comp_mask & IBV_SRQ_INIT_ATTR_PD != 0, invalid("an SRQ needs a domain"))?;
    // SAFETY: as above.
    let pd = unsafe { Pd::at(asked.pd)? };
    let mut attributes = SrqAttributes::new(asked.attr.max_wr);
    attributes.max_sge = asked.attr.max_sge;
    let events = pd.events()?;
    let id = pd.host.device.create_srq(pd.id(), attributes)?;
    let unacknowledged = Arc::default();
    let srq = ibv_srq {
        context: get!(pd, context),
        srq_context: asked.srq_context,
        pd: asked.pd,
        handle: id.0 as u32,
        ..Default::default()
    };
    let srq = Handle::new(pd.host, srq, Shared { id, unacknowledged: Arc::clone(&unacknowledged) })
        .share();
    Ok(pd.host.objects.add(Key::Srq(id), srq, unacknowledged, &events, None))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: Option<&Pd>, asked: Option<&ibv_srq_init_attr>) -> *mut Srq {
    // SAFETY: the domain is alive.
    or_null(|| unsafe { create_srq(&extend(given(asked)?, Pd::live(pd)?)) })
}

pub(super) unsafe extern "C" fn create_srq_ex(
    _: Option<&Context>,
    asked: Option<&ibv_srq_init_attr_ex>,
) -> *mut Srq {
    // SAFETY: the caller's word.
    or_null(|| unsafe { create_srq(given(asked)?) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Option<&Srq>, asked: Option<&ibv_srq_attr>, mask: u32) -> c_int {
    or_errno(|| {
        let (srq, asked) = (Srq::live(srq)?, given(asked)?);
        Ok(srq.host.device.with_engine(|engine| {
            let mut now = engine.query_srq(srq.id)?;
            if mask & IBV_SRQ_MAX_WR != 0 {
                now.max_wr = asked.max_wr;
            }
            if mask & IBV_SRQ_LIMIT != 0 {
                now.limit = asked.srq_limit;
            }
            engine.modify_srq(srq.id, now)
        })?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Option<&Srq>, into: Option<&mut ibv_srq_attr>) -> c_int {
    or_errno(|| {
        let srq = Srq::live(srq)?;
        let SrqAttributes { max_wr, max_sge, limit, .. } = srq.host.device.query_srq(srq.id)?;
        *given(into)? = ibv_srq_attr { max_wr, max_sge, srq_limit: limit };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_destroy_srq(srq: *mut Srq) -> c_int {
    let end = |srq: &Srq| {
        srq.host.device.destroy_srq(srq.id)?;
        srq.host.objects.remove(Key::Srq(srq.id), srq);
        Ok(())
    };
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Srq::destroy(srq, end) })
}
