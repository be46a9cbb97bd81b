//! What the device and its port say of themselves.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use softrnic_link::survey;
use softrnic_verbs::abi::convert::mtu_code;
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, Gid, Mtu, limits};

use super::device::{Context, guid, text};
use super::device_memory::LARGEST;
use crate::edge::{Failure, Outcome, attempt, given, invalid, or_errno, or_minus_one, require};
use crate::host::Host;

pub(super) const PORT: u8 = 1;
/// The entries after the device's own are empty, as on a NIC.
const GID_TABLE: u32 = 4;
/// IEEE assigns this to nobody.
const VENDOR: u32 = 0xff_ffff;

pub(super) fn check_port(port: impl Into<u32>) -> Outcome {
    require(port.into() == u32::from(PORT), invalid("the device has only port 1"))
}

/// It takes no lock, so a child may ask it of its parent's context.
fn describe(host: &Host) -> ibv_device_attr {
    let objects = limits::OBJECTS as u32;
    let rd_atomic = limits::RD_ATOMIC.into();
    ibv_device_attr {
        fw_ver: text(env!("CARGO_PKG_VERSION")),
        node_guid: guid(),
        sys_image_guid: guid(),
        max_mr_size: u64::MAX,
        page_size_cap: 0xffff_f000,
        vendor_id: VENDOR,
        max_qp: limits::QUEUE_PAIRS as u32,
        max_qp_wr: limits::QUEUE_DEPTH,
        device_cap_flags: IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: limits::SGES,
        max_sge_rd: limits::SGES,
        max_cq: objects,
        max_cqe: limits::CQ_DEPTH,
        max_mr: objects,
        max_pd: objects,
        max_qp_rd_atom: rd_atomic,
        max_res_rd_atom: rd_atomic * limits::QUEUE_PAIRS as u32,
        max_qp_init_rd_atom: rd_atomic,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: objects,
        max_mcast_grp: limits::GROUPS as u32,
        max_mcast_qp_attach: limits::GROUP_MEMBERS as u32,
        max_total_mcast_qp_attach: (limits::GROUPS * limits::GROUP_MEMBERS) as u32,
        max_ah: objects,
        max_srq: objects,
        max_srq_wr: limits::QUEUE_DEPTH,
        max_srq_sge: limits::SGES,
        max_pkeys: host.device.pkeys().len() as u16,
        local_ca_ack_delay: 15,
        phys_port_cnt: PORT,
        ..Default::default()
    }
}

/// A program that was built with another header has a structure of another length.
unsafe fn fill<T>(into: *mut T, length: usize, value: &T) -> Outcome {
    require(!into.is_null(), invalid("an argument is null"))?;
    // SAFETY: the caller's word for `length` bytes.
    unsafe {
        into.cast::<u8>().write_bytes(0, length);
        into.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), length.min(size_of::<T>()));
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ibv_query_device(
    context: Option<&Context>,
    into: Option<&mut ibv_device_attr>,
) -> c_int {
    or_errno(|| {
        *given(into)? = describe(given(context)?.host);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_device_ex(
    context: Option<&Context>,
    _input: *const c_void,
    into: *mut ibv_device_attr_ex,
    length: usize,
) -> c_int {
    or_errno(|| {
        let orig_attr = describe(given(context)?.host);
        let described = ibv_device_attr_ex {
            orig_attr,
            completion_timestamp_mask: u64::MAX,
            // In kHz: a tick is a nanosecond.
            hca_core_clock: 1_000_000,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            max_dm_size: LARGEST as u64,
            phys_port_cnt_ex: PORT.into(),
            ..Default::default()
        };
        // SAFETY: the caller's word.
        unsafe { fill(into, length, &described) }
    })
}

pub(super) unsafe extern "C" fn query_port(
    context: Option<&Context>,
    port: u8,
    into: *mut ibv_port_attr,
    length: usize,
) -> c_int {
    or_errno(|| {
        let device = &Context::live(context)?.host.device;
        let described = ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: mtu_code(Mtu::B4096),
            active_mtu: mtu_code(device.port().mtu),
            gid_tbl_len: GID_TABLE,
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: limits::MESSAGE_BYTES,
            pkey_tbl_len: device.pkeys().len() as u16,
            max_vl_num: 1,
            // One lane of 25 Gbit/s, with its link up.
            active_width: 1,
            active_speed: 32,
            phys_state: 5,
            link_layer: IBV_LINK_LAYER_ETHERNET as u8,
            flags: IBV_QPF_GRH_REQUIRED as u8,
            ..Default::default()
        };
        // SAFETY: the caller's word.
        check_port(port).and_then(|()| unsafe { fill(into, length, &described) })
    })
}

/// The symbol is for programs from before the structure grew.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_query_port(
    context: Option<&Context>,
    port: u8,
    into: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's word.
    unsafe { query_port(context, port, into, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub(super) extern "C" fn query_rt_values(
    context: Option<&Context>,
    into: Option<&mut ibv_values_ex>,
) -> c_int {
    or_errno(|| {
        let into = given(into)?;
        let now = Context::live(context)?.host.device.clock();
        into.comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
        (into.raw_clock.tv_sec, into.raw_clock.tv_nsec) = (0, now.as_nanos() as _);
        Ok(())
    })
}

/// Nothing, for an entry that is empty.
fn gid_entry(context: Option<&Context>, port: u32, index: u32) -> Outcome<Option<ibv_gid_entry>> {
    let device = &Context::live(context)?.host.device;
    check_port(port)?;
    require(index < GID_TABLE, invalid("that index is beyond the GID table"))?;
    Ok(device.gids().get(index as usize).map(|&Gid(raw)| ibv_gid_entry {
        gid: ibv_gid { raw },
        gid_index: index,
        port_num: port,
        gid_type: if device.port().roce_v1 { IBV_GID_TYPE_ROCE_V1 } else { IBV_GID_TYPE_ROCE_V2 },
        ndev_ifindex: survey::index(&device.port().interface),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: Option<&Context>,
    port: u8,
    index: u32,
    into: Option<&mut [u8; 16]>,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: any bytes are a GID.
        *given(into)? =
            unsafe { gid_entry(context, port.into(), index)?.unwrap_or_default().gid.raw };
        Ok(())
    })
}

/// sysfs has 1 for RoCEv2, and 0 for the rest.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Option<&Context>,
    port: u8,
    index: u32,
    into: Option<&mut u32>,
) -> c_int {
    or_minus_one(|| {
        let entry = gid_entry(context, port.into(), index)?.unwrap_or_default();
        *given(into)? = u32::from(entry.gid_type == IBV_GID_TYPE_ROCE_V2);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: Option<&Context>,
    port: u32,
    index: u32,
    into: *mut ibv_gid_entry,
    flags: u32,
    length: usize,
) -> c_int {
    or_errno(|| {
        require(flags == 0, invalid("there are no flags"))?;
        let entry = gid_entry(context, port, index)?
            .ok_or(Failure::Plain(libc::ENODATA, "that entry is empty"))?;
        // SAFETY: the caller's word.
        unsafe { fill(into, length, &entry) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Option<&Context>,
    into: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    length: usize,
) -> isize {
    let count = attempt(|| {
        let count = Context::live(context)?.host.device.gids().len();
        require(
            flags == 0 && room >= count,
            invalid("the table does not fit, or there are flags"),
        )?;
        for index in 0..count {
            let entry = gid_entry(context, PORT.into(), index as u32)?.unwrap_or_default();
            // SAFETY: the caller's word for `room` entries.
            unsafe { fill(into.wrapping_byte_add(index * length), length, &entry)? };
        }
        Ok(count as isize)
    });
    count.unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: Option<&Context>,
    port: u8,
    index: u32,
    into: Option<&mut u16>,
) -> c_int {
    or_minus_one(|| {
        let pkey = Context::live(context)?.host.device.pkeys().get(index as usize);
        check_port(port)?;
        *given(into)? = pkey.ok_or(invalid("that index is beyond the partition table"))?.0.to_be();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: Option<&Context>, port: u8, wanted: u16) -> c_int {
    let index = attempt(|| {
        check_port(port)?;
        let pkeys = Context::live(context)?.host.device.pkeys();
        let index = pkeys.iter().position(|pkey| pkey.0.to_be() == wanted);
        index.ok_or(Failure::Plain(libc::ENOENT, "the port is not in that partition"))
    });
    index.map_or(-1, |index| index as c_int)
}
