//! Address handles, and the way back to a datagram's sender.

use std::ffi::c_int;

use softrnic_qp::AhId;
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, GRH_LEN, Gid, Route};

use super::device::Context;
use super::domain::Pd;
use super::query::{PORT, check_port};
use crate::edge::{Handle, Outcome, get, given, invalid, or_errno, or_minus_one, or_null, require};
use crate::host::Host;

pub(super) type Ah = Handle<ibv_ah, AhId>;

/// As in Linux, the hop limit is the route's and not the program's, which often asks for 1.
pub(super) fn read_route(host: &Host, address: &ibv_ah_attr) -> Outcome<Route> {
    let ibv_global_route { dgid, flow_label, sgid_index, traffic_class, .. } = address.grh;
    require(
        address.is_global != 0,
        invalid(
            "RoCE has no LIDs: set ah_attr.is_global, and the peer's GID in grh.dgid (stock \
             programs take -g 0)",
        ),
    )?;
    require(
        usize::from(sgid_index) < host.device.gids().len(),
        invalid("there is no GID at that index: use 0 or 1"),
    )?;
    check_port(address.port_num)?;
    // SAFETY: any bytes are a GID.
    let mut route = Route::to(Gid(unsafe { dgid.raw }));
    route.flow_label = flow_label & 0xf_ffff;
    route.traffic_class = traffic_class;
    route.service_level = address.sl & 15;
    Ok(route)
}

pub(crate) fn describe_route(route: Route) -> ibv_ah_attr {
    convert::route(route, convert::Source { port: PORT, gid_index: 0 })
}

fn create(pd: &Pd, address: &ibv_ah_attr) -> Outcome<*mut Ah> {
    let id = pd.host.device.create_ah(pd.id(), read_route(pd.host, address)?)?;
    let ah = ibv_ah { context: get!(pd, context), pd: pd.pointer(), handle: id.0 as u32 };
    Ok(Handle::new(pd.host, ah, id).share())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Option<&Pd>, address: Option<&ibv_ah_attr>) -> *mut Ah {
    or_null(|| create(Pd::live(pd)?, given(address)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut Ah) -> c_int {
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Ah::destroy(ah, |ah| Ok(ah.host.device.destroy_ah(ah.own)?)) })
}

fn way_back(
    port: u8,
    done: Option<&ibv_wc>,
    header: Option<&[u8; GRH_LEN]>,
) -> Outcome<ibv_ah_attr> {
    require(
        given(done)?.wc_flags & IBV_WC_GRH != 0,
        invalid("that completion has no network header"),
    )?;
    check_port(port)?;
    Ok(describe_route(Route::reply_to(given(header)?)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    _: Option<&Context>,
    port: u8,
    done: Option<&ibv_wc>,
    header: Option<&[u8; GRH_LEN]>,
    into: Option<&mut ibv_ah_attr>,
) -> c_int {
    or_minus_one(|| {
        *given(into)? = way_back(port, done, header)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Option<&Pd>,
    done: Option<&ibv_wc>,
    header: Option<&[u8; GRH_LEN]>,
    port: u8,
) -> *mut Ah {
    or_null(|| create(Pd::live(pd)?, &way_back(port, done, header)?))
}
