//! The device list, and contexts with their tables of inline calls.

use std::ffi::{c_char, c_int};
use std::mem::{offset_of, transmute};
use std::ptr;
use std::sync::{Arc, LazyLock};

use softrnic_verbs::abi::*;

use super::events::AsyncQueue;
use super::{cq, device_memory, domain, post, qp, query, srq, window};
use crate::edge::{Handle, Outcome, attempt, given, or_minus_one, or_null};
use crate::host::{self, Host};
use crate::queue::descriptor;

pub(crate) type Context = Handle<ibv_context, Arc<AsyncQueue>>;

/// The header finds the extended calls by looking before the context.
#[repr(C)]
struct Opened {
    extended: verbs_context,
    context: Context,
}

/// The libraries of mlx5 and efa tell their own devices by the pointer that follows.
#[repr(C)]
struct Listed(ibv_device, usize);

// SAFETY: nothing changes it, and its pointers are null.
unsafe impl Sync for Listed {}
// SAFETY: the same.
unsafe impl Send for Listed {}

static DEVICE: LazyLock<Listed> = LazyLock::new(|| {
    let device = ibv_device {
        node_type: IBV_NODE_CA,
        name: text("softrnic0"),
        dev_name: text("uverbs0"),
        dev_path: text("/sys/class/infiniband_verbs/uverbs0"),
        ibdev_path: text("/sys/class/infiniband/softrnic0"),
        ..Default::default()
    };
    Listed(device, 0)
});

pub(super) fn text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut [*const ibv_device; 2] {
    if let Some(count) = count {
        *count = 1;
    }
    Box::into_raw(Box::new([&raw const DEVICE.0, ptr::null()]))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: Option<Box<[*const ibv_device; 2]>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *const ibv_device) -> *const c_char {
    DEVICE.0.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *const ibv_device) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *const ibv_device) -> u64 {
    attempt(|| Ok(guid())).unwrap_or(0)
}

/// In network order. It follows the address that was asked for, so listing opens nothing.
pub(super) fn guid() -> u64 {
    let address = host::asked_address();
    let bits =
        address.map_or(0, |address| u128::from_be_bytes(softrnic_verbs::Gid::from(address).0));
    ((bits >> 64) as u64 ^ bits as u64 | 0x02 << 56).to_be()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Option<&ibv_device>) -> *mut Context {
    or_null(|| given(device).and_then(|_| open_context(Host::get()?)))
}

pub(crate) fn open_context(host: &'static Host) -> Outcome<*mut Context> {
    let events = Arc::new(AsyncQueue::new()?);
    let context = ibv_context {
        device: (&raw const DEVICE.0).cast_mut().cast(),
        ops: plain_calls(),
        // Programs copy it, though there is nothing that they can do with it.
        cmd_fd: descriptor(&events),
        async_fd: descriptor(&events),
        num_comp_vectors: 1,
        // All ones says that the extended calls are there.
        abi_compat: ptr::without_provenance_mut(usize::MAX),
        ..Default::default()
    };
    let opened = Opened { extended: extended_calls(), context: Handle::new(host, context, events) };
    Ok(Box::into_raw(Box::new(opened)).wrapping_byte_add(offset_of!(Opened, context)).cast())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    or_minus_one(|| {
        // SAFETY: the caller's word.
        let closing = unsafe { Context::at(context)? };
        closing.host.objects.end_all_of(closing);
        // SAFETY: it is from `open_context`.
        drop(unsafe {
            Box::from_raw(context.byte_sub(offset_of!(Opened, context)).cast::<Opened>())
        });
        Ok(())
    })
}

#[expect(clippy::missing_transmute_annotations, reason = "each field says its type")]
fn plain_calls() -> ibv_context_ops {
    // SAFETY: each takes what the header passes, with our handles in place of its structures.
    unsafe {
        ibv_context_ops {
            _compat_query_device: query::ibv_query_device as Call,
            _compat_query_port: query::ibv_query_port as Call,
            alloc_mw: transmute(window::alloc_mw as Call),
            bind_mw: transmute(window::bind_mw as Call),
            dealloc_mw: transmute(window::dealloc_mw as Call),
            poll_cq: transmute(cq::poll_cq as Call),
            req_notify_cq: transmute(cq::req_notify_cq as Call),
            post_srq_recv: transmute(post::post_srq_recv as Call),
            post_send: transmute(post::post_send as Call),
            post_recv: transmute(post::post_recv as Call),
            ..Default::default()
        }
    }
}

/// The header answers `EOPNOTSUPP` for those that are null.
fn extended_calls() -> verbs_context {
    verbs_context {
        query_port: query::query_port as Call,
        reg_dm_mr: device_memory::reg_dm_mr as Call,
        alloc_dm: device_memory::alloc_dm as Call,
        free_dm: device_memory::free_dm as Call,
        alloc_parent_domain: domain::alloc_parent_domain as Call,
        dealloc_td: domain::dealloc_td as Call,
        alloc_td: domain::alloc_td as Call,
        query_rt_values: query::query_rt_values as Call,
        create_cq_ex: cq::create_cq_ex as Call,
        query_device_ex: query::query_device_ex as Call,
        create_qp_ex: qp::create_qp_ex as Call,
        create_srq_ex: srq::create_srq_ex as Call,
        sz: size_of::<verbs_context>() + size_of::<ibv_context>(),
        ..Default::default()
    }
}

/// No page is pinned, so a copy on write does no harm.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}
