//! Protection domains; and parent and thread domains, which only name one again.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Weak};

use softrnic_qp::DomainId;
use softrnic_verbs::Backend;
use softrnic_verbs::abi::*;

use super::device::Context;
use super::events::{AsyncQueue, Key};
use crate::edge::{Failure, Handle, Outcome, given, invalid, or_errno, or_null, require};

pub(crate) type Pd = Handle<ibv_pd, Domain>;
type Td = Handle<ibv_td, ()>;

#[derive(Clone)]
pub(crate) struct Domain {
    /// Its parent domains share it.
    shared: Arc<DomainId>,
    is_parent: bool,
    /// Its context's. A domain that is left over must not keep the descriptor open.
    events: Weak<AsyncQueue>,
}

impl Domain {
    pub(super) fn id(&self) -> DomainId {
        *self.shared
    }

    pub(super) fn events(&self) -> Outcome<Arc<AsyncQueue>> {
        self.events.upgrade().ok_or(invalid("the domain's context has been closed"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: Option<&Context>) -> *mut Pd {
    or_null(|| alloc_pd(Context::live(context)?))
}

pub(crate) fn alloc_pd(context: &Context) -> Outcome<*mut Pd> {
    let shared = Arc::new(context.host.device.create_domain()?);
    let key = Key::Domain(*shared);
    let pd = share(context, Domain { shared, is_parent: false, events: Arc::downgrade(context) });
    Ok(context.host.objects.add(key, pd, Arc::default(), context, None))
}

fn share(context: &Context, domain: Domain) -> *mut Pd {
    let pd = ibv_pd { context: context.pointer(), handle: domain.id().0 as u32 };
    Handle::new(context.host, pd, domain).share()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut Pd) -> c_int {
    let end = |pd: &Pd| {
        if !pd.is_parent {
            require(
                Arc::strong_count(&pd.shared) == 1,
                Failure::Plain(libc::EBUSY, "a parent domain still uses it"),
            )?;
            pd.host.device.destroy_domain(pd.id())?;
            pd.host.objects.remove(Key::Domain(pd.id()), pd);
        }
        Ok(())
    };
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Pd::destroy(pd, end) })
}

/// The program's allocators are never called, since no queue lies in its memory.
pub(super) unsafe extern "C" fn alloc_parent_domain(
    context: Option<&Context>,
    asked: Option<&ibv_parent_domain_init_attr>,
) -> *mut Pd {
    or_null(|| {
        // SAFETY: the caller's word.
        let pd = unsafe { Pd::at(given(asked)?.pd)? };
        Ok(share(Context::live(context)?, Domain { is_parent: true, ..pd.own.clone() }))
    })
}

pub(super) extern "C" fn alloc_td(context: Option<&Context>, _asked: *const c_void) -> *mut Td {
    or_null(|| {
        let context = Context::live(context)?;
        Ok(Handle::new(context.host, ibv_td { context: context.pointer() }, ()).share())
    })
}

pub(super) unsafe extern "C" fn dealloc_td(td: *mut Td) -> c_int {
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Td::destroy(td, |_| Ok(())) })
}
