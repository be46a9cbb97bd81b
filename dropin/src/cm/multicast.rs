//! Joining and leaving groups.

use std::ffi::{c_int, c_void};

use libc::sockaddr;
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, Gid, QpType, Qpn, Route};

use super::addresses::read_address;
use super::events::{News, complete};
use super::id::Id;
use crate::edge::{Failure, Outcome, get, given, invalid, or_minus_one, require};
use crate::verbs::describe_route;

impl Id {
    fn join(&self, group: Gid, is_receiver: bool, context: *const c_void) -> Outcome {
        require(
            self.qp_type() == QpType::Ud && !get!(self, verbs).is_null(),
            invalid("joining needs RDMA_PS_UDP, and a device"),
        )?;
        require(group.is_multicast(), invalid("that is no group's address"))?;
        let _held = self.mailing.hold();
        self.state.lock().groups.push((group, is_receiver));
        self.mailing.send(News::Joined(group, context.expose_provenance()));
        complete(self)
    }

    /// Returns whether it is still wanted.
    pub(super) fn finish_joining(
        &self,
        group: Gid,
        context: *const u8,
        event: &mut rdma_cm_event,
    ) -> bool {
        let state = self.state.lock();
        let Some(&(_, is_receiver)) = state.groups.iter().find(|(joined, _)| *joined == group)
        else {
            return false;
        };
        let attached = match self.qp() {
            Some(qp) if is_receiver => self.host.device.attach(qp.qpn, group),
            _ => Ok(()),
        };
        (event.event, event.status) = match attached {
            Ok(()) => (RDMA_CM_EVENT_MULTICAST_JOIN, 0),
            Err(error) => (RDMA_CM_EVENT_MULTICAST_ERROR, -Failure::from(error).errno()),
        };
        let ah_attr = describe_route(Route::to(group));
        event.param.ud = rdma_ud_param {
            private_data: context,
            private_data_len: 0,
            ah_attr,
            qp_num: Qpn::MULTICAST.get(),
            qkey: RDMA_UDP_QKEY,
        };
        true
    }
}

/// # Safety
/// The caller's word.
unsafe fn read_group(address: *const sockaddr) -> Outcome<Gid> {
    // SAFETY: as above.
    Ok(given(unsafe { read_address(address)? })?.ip().into())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(
    id: Option<&Id>,
    address: *const sockaddr,
    context: *const c_void,
) -> c_int {
    // SAFETY: the caller's word.
    or_minus_one(|| Id::live(id)?.join(unsafe { read_group(address)? }, true, context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    id: Option<&Id>,
    asked: Option<&rdma_cm_join_mc_attr_ex>,
    context: *const c_void,
) -> c_int {
    or_minus_one(|| {
        let asked = given(asked)?;
        let id = Id::live(id)?;
        // SAFETY: the caller's word.
        let group = unsafe { read_group(asked.addr)? };
        id.join(group, asked.join_flags != RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: Option<&Id>, address: *const sockaddr) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        // SAFETY: the caller's word.
        let group = unsafe { read_group(address)? };
        let left = id.state.lock().groups.extract_if(.., |(joined, _)| *joined == group).next();
        left.ok_or(Failure::Plain(libc::EADDRNOTAVAIL, "the identifier is not in that group"))?;
        id.mailing.take_back_join(group);
        if let Some(qp) = id.qp() {
            // It may never have been attached.
            let _ = id.host.device.detach(qp.qpn, group);
        }
        Ok(())
    })
}
