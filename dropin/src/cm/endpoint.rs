//! `rdma_getaddrinfo`, and the calls that make an endpoint in one step.

use std::ffi::{c_char, c_int, c_void};
use std::net::SocketAddr;
use std::ptr::{self, null_mut};

use softrnic_verbs::abi::*;

use super::addresses::{read_address, storage};
use super::events::{Letters, forget_last_event, take_event};
use super::id::{Id, rdma_destroy_id, usual_qp_type};
use super::queues::{rdma_destroy_qp, rdma_destroy_srq};
use crate::edge::{Failure, Outcome, attempt, given, invalid, or_minus_one, set};
use crate::host::Host;
use crate::queue::{await_event, prepare_wait};

/// With the addresses that it points to.
#[repr(C)]
struct Answer(rdma_addrinfo, [[u64; 16]; 2]);

/// It prefers the device's IP version. The error is `getaddrinfo`'s.
///
/// # Safety
/// The caller's word for the strings.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<Option<SocketAddr>, c_int> {
    let flag = |theirs, ours| if hints.ai_flags & theirs == 0 { 0 } else { ours };
    let is_ipv6 = crate::host::asked_address().is_some_and(|own| own.is_ipv6());
    // SAFETY: as above; and the list is used only until it is freed.
    unsafe {
        let mut asked = std::mem::zeroed::<libc::addrinfo>();
        let mut list = null_mut();
        asked.ai_family = hints.ai_family;
        asked.ai_socktype = libc::SOCK_STREAM;
        asked.ai_flags =
            flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST);
        let error = libc::getaddrinfo(node, service, &raw const asked, &raw mut list);
        if error != 0 {
            return Err(error);
        }
        let entries = std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref());
        let best = entries
            .filter_map(|entry| read_address(entry.ai_addr).ok()?)
            .min_by_key(|address| address.is_ipv6() != is_ipv6);
        libc::freeaddrinfo(list);
        Ok(best)
    }
}

fn answer(hints: &rdma_addrinfo, addresses: [Option<SocketAddr>; 2]) -> *mut Answer {
    let is_datagram = hints.ai_port_space == RDMA_PS_UDP
        || hints.ai_port_space == 0 && hints.ai_qp_type == IBV_QPT_UD;
    let (space, qp_type) =
        if is_datagram { (RDMA_PS_UDP, IBV_QPT_UD) } else { (RDMA_PS_TCP, IBV_QPT_RC) };
    let [(source, ai_src_len), (peer, ai_dst_len)] =
        addresses.map(|address| address.map_or(([0; 16], 0), storage));
    let described = rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: if addresses.iter().flatten().any(SocketAddr::is_ipv6) {
            libc::AF_INET6
        } else {
            libc::AF_INET
        },
        ai_qp_type: if hints.ai_qp_type == 0 { qp_type } else { hints.ai_qp_type },
        ai_port_space: if hints.ai_port_space == 0 { space } else { hints.ai_port_space },
        ai_src_len,
        ai_dst_len,
        ..Default::default()
    };
    let answer = Box::into_raw(Box::new(Answer(described, [source, peer])));
    // SAFETY: it has just been made.
    unsafe {
        if ai_src_len > 0 {
            (*answer).0.ai_src_addr = (&raw mut (*answer).1[0]).cast();
        }
        if ai_dst_len > 0 {
            (*answer).0.ai_dst_addr = (&raw mut (*answer).1[1]).cast();
        }
    }
    answer
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    into: Option<&mut *mut Answer>,
) -> c_int {
    let result = attempt(|| {
        let is_named = !node.is_null() || !service.is_null();
        let hints = given(hints.copied().or(is_named.then(rdma_addrinfo::default)))?;
        let hinted = [(hints.ai_src_addr, hints.ai_src_len), (hints.ai_dst_addr, hints.ai_dst_len)];
        let [source, peer] = hinted.map(|(address, length)| {
            // SAFETY: the caller's word.
            if length == 0 { Ok(None) } else { unsafe { read_address(address) } }
        });
        let (mut source, mut peer) = (source?, peer?);
        if is_named {
            // SAFETY: the caller's word.
            match unsafe { look_up(node, service, &hints) } {
                Ok(found) if hints.ai_flags & RAI_PASSIVE != 0 => source = found,
                Ok(found) => peer = found,
                Err(error) => return Ok(error),
            }
        }
        *given(into)? = answer(&hints, [source, peer]);
        Ok(0)
    });
    result.unwrap_or(-1)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_freeaddrinfo(_answer: Option<Box<Answer>>) {}

/// # Safety
/// The caller's word for the addresses and objects.
unsafe fn set_up(
    id: &Id,
    place: &rdma_addrinfo,
    pd: *mut c_void,
    mut qp: Option<&mut ibv_qp_init_attr>,
) -> Outcome {
    // SAFETY: as above.
    let (source, peer) =
        unsafe { (read_address(place.ai_src_addr)?, read_address(place.ai_dst_addr)?) };
    if let Some(qp) = &mut qp {
        qp.qp_type = place.ai_qp_type;
    }
    if place.ai_flags & RAI_PASSIVE != 0 {
        let mut state = id.state.lock();
        state.template = qp.map(|qp| (*qp, pd));
        id.bind(&mut state, given(source)?)?;
        if !pd.is_null() {
            set!(id, pd = pd);
        }
        return Ok(());
    }
    id.resolve_address(source, given(peer)?)?;
    id.resolve_route()?;
    // SAFETY: as above.
    qp.map_or(Ok(()), |qp| unsafe { id.create_qp(pd, qp) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    into: Option<&mut *mut Id>,
    place: Option<&rdma_addrinfo>,
    pd: *mut c_void,
    qp: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    or_minus_one(|| {
        let (into, place) = (given(into)?, given(place)?);
        usual_qp_type(place.ai_port_space)?;
        let id = Id::create(Host::get()?, None, null_mut(), place.ai_port_space, place.ai_qp_type)?;
        // SAFETY: it has just been made, and the rest has the caller's word.
        unsafe {
            set_up(&*id, place, pd, qp).map(|()| *into = id).inspect_err(|_| rdma_destroy_ep(id))
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *mut Id) {
    // SAFETY: the caller's word.
    unsafe {
        rdma_destroy_qp(id.as_ref());
        rdma_destroy_srq(id.as_ref());
        rdma_destroy_id(id);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_request(
    listener: Option<&Id>,
    into: Option<&mut *mut Id>,
) -> c_int {
    let prepare = || {
        let listener = Id::live(listener)?;
        Ok((listener, prepare_wait(&*requests_of(listener)?), given(into)?))
    };
    let Ok((listener, fd, into)) = attempt(prepare) else { return -1 };
    await_event(fd, || {
        forget_last_event(listener);
        let Some(mut event) = take_event(&requests_of(listener)?)? else { return Ok(None) };
        if event.c.event != RDMA_CM_EVENT_CONNECT_REQUEST {
            return Err(invalid("the listener's next event is no request"));
        }
        // SAFETY: a request has a new identifier.
        let id = unsafe { Id::at(event.c.id)? };
        event.hand_to(id);
        set!(id, event = Box::into_raw(event).cast());
        *into = ptr::from_ref(id).cast_mut();
        let Some((mut qp, pd)) = listener.state.lock().template else { return Ok(Some(())) };
        // SAFETY: the caller's word, from `rdma_create_ep`.
        unsafe {
            id.create_qp(pd, &mut qp).map(Some).inspect_err(|_: &Failure| rdma_destroy_ep(*into))
        }
    })
}

fn requests_of(listener: &Id) -> Outcome<Letters> {
    let state = listener.state.lock();
    let channel = state.own_channel.as_deref().filter(|_| state.is_listening);
    channel.ok_or(invalid("it needs a listener that has no channel"))?.queue()
}
