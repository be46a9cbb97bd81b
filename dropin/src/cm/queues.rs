//! The queue pair, completion queues and SRQ that an identifier makes for its program.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use softrnic_verbs::abi::*;
use softrnic_verbs::{Access, Psn, Qkey, QpAttributes, QpState, QpType};

use super::id::Id;
use crate::edge::{Outcome, get, given, invalid, or_errno, or_minus_one, require, set};
use crate::verbs::{self, Context, Pd, Qp, describe_change};

impl Id {
    pub(super) fn qp(&self) -> Option<&Qp> {
        // SAFETY: the caller's word that it destroys the queue pair through the identifier.
        unsafe { get!(self, qp).cast::<Qp>().as_ref() }
    }

    /// The moves that need no peer.
    fn first_moves(&self) -> Vec<QpAttributes> {
        let init = QpAttributes::new(QpState::Init).pkey_index(0);
        match self.qp_type() {
            QpType::Ud => vec![
                init.qkey(Qkey(RDMA_UDP_QKEY)),
                QpAttributes::new(QpState::Rtr),
                QpAttributes::new(QpState::Rts).sq_psn(Psn::default()),
            ],
            _ => vec![init.access(Access::all())],
        }
    }

    fn domain<'a>(&self, pd: *mut c_void) -> Outcome<&'a Pd> {
        require(
            !get!(self, verbs).is_null(),
            invalid("the identifier has no device yet: bind or resolve an address"),
        )?;
        // SAFETY: the caller's word for its own.
        unsafe { Pd::at(if pd.is_null() { get!(self, pd) } else { pd }) }
    }

    /// Returns it with a channel of its own.
    fn create_cq(&self, depth: u32) -> Outcome<[*mut c_void; 2]> {
        // SAFETY: the context is never freed, and the channel has just been made.
        unsafe {
            let context = Context::at(get!(self, verbs))?;
            let channel = verbs::create_channel(context)?;
            let cq = verbs::create_cq(context, depth.max(1), self.pointer(), channel.as_ref());
            let cq = cq.inspect_err(|_| _ = verbs::ibv_destroy_comp_channel(channel))?;
            Ok([cq.cast(), channel.cast()])
        }
    }

    fn need_recv_cq(&self, depth: u32) -> Outcome<*mut c_void> {
        if get!(self, recv_cq).is_null() {
            let [cq, channel] = self.create_cq(depth)?;
            set!(self, recv_cq = cq);
            set!(self, recv_cq_channel = channel);
        }
        Ok(get!(self, recv_cq))
    }

    fn destroy_cqs(&self) {
        for [cq, channel] in [
            [get!(self, send_cq), get!(self, send_cq_channel)],
            [get!(self, recv_cq), get!(self, recv_cq_channel)],
        ] {
            if !channel.is_null() {
                // SAFETY: they are from `create_cq`.
                unsafe {
                    verbs::ibv_destroy_cq(cq.cast());
                    verbs::ibv_destroy_comp_channel(channel.cast());
                }
            }
        }
        set!(self, send_cq = null_mut());
        set!(self, send_cq_channel = null_mut());
        set!(self, recv_cq = null_mut());
        set!(self, recv_cq_channel = null_mut());
    }

    /// # Safety
    /// The caller's word for the objects that are named.
    unsafe fn create_qp_ex(&self, asked: &mut ibv_qp_init_attr_ex) -> Outcome {
        require(self.qp().is_none(), invalid("the identifier has a queue pair already"))?;
        let named = if asked.comp_mask & IBV_QP_INIT_ATTR_PD == 0 { null_mut() } else { asked.pd };
        asked.pd = self.domain(named)?.pointer();
        asked.comp_mask |= IBV_QP_INIT_ATTR_PD;
        if asked.srq.is_null() {
            asked.srq = get!(self, srq).cast();
        }
        if asked.recv_cq.is_null() {
            asked.recv_cq = self.need_recv_cq(asked.cap.max_recv_wr)?;
        }
        if asked.send_cq.is_null() {
            let [cq, channel] = self.create_cq(asked.cap.max_send_wr)?;
            asked.send_cq = cq;
            set!(self, send_cq = cq);
            set!(self, send_cq_channel = channel);
        }
        // SAFETY: as above.
        let qp = unsafe { verbs::create_qp(asked) }.inspect_err(|_| self.destroy_cqs())?;
        set!(self, qp = qp.cast());
        set!(self, pd = asked.pd);
        set!(self, qp_type = asked.qp_type);
        self.first_moves().iter().try_for_each(|step| given(self.qp())?.modify(step))
    }

    /// # Safety
    /// As for [`Self::create_qp_ex`].
    pub(super) unsafe fn create_qp(
        &self,
        pd: *mut c_void,
        asked: &mut ibv_qp_init_attr,
    ) -> Outcome {
        let mut extended = verbs::extend_qp_request(asked, self.domain(pd)?);
        // SAFETY: as above.
        unsafe { self.create_qp_ex(&mut extended) }.map(|()| asked.cap = extended.cap)
    }

    /// # Safety
    /// The caller's word for the domain.
    unsafe fn create_srq(&self, mut asked: ibv_srq_init_attr_ex) -> Outcome {
        let named = if asked.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { null_mut() } else { asked.pd };
        asked.pd = self.domain(named)?.pointer();
        asked.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        // SAFETY: as above.
        set!(self, srq = unsafe { verbs::create_srq(&asked)? }.cast());
        set!(self, pd = asked.pd);
        self.need_recv_cq(asked.attr.max_wr).map(drop)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: Option<&Id>,
    pd: *mut c_void,
    asked: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    // SAFETY: the caller's word.
    or_minus_one(|| unsafe { Id::live(id)?.create_qp(pd, given(asked)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(
    id: Option<&Id>,
    asked: Option<&mut ibv_qp_init_attr_ex>,
) -> c_int {
    or_minus_one(|| {
        let asked = given(asked)?;
        // After a failure the caller must not be left with queues that are gone.
        let mut copy = *asked;
        // SAFETY: the caller's word.
        unsafe { Id::live(id)?.create_qp_ex(&mut copy)? };
        *asked = copy;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_qp(id: Option<&Id>) {
    or_errno(|| {
        let id = Id::live(id)?;
        let state = id.state.lock();
        let qp = get!(id, qp);
        set!(id, qp = null_mut());
        drop(state);
        if !qp.is_null() {
            // SAFETY: it is from `create_qp_ex`, and an event thread finds it only under that lock.
            unsafe { verbs::ibv_destroy_qp(qp.cast()) };
        }
        if get!(id, srq).is_null() {
            id.destroy_cqs();
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: Option<&Id>,
    pd: *mut c_void,
    asked: Option<&ibv_srq_init_attr>,
) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let extended = verbs::extend_srq_request(given(asked)?, id.domain(pd)?);
        // SAFETY: the caller's word.
        unsafe { id.create_srq(extended) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(
    id: Option<&Id>,
    asked: Option<&ibv_srq_init_attr_ex>,
) -> c_int {
    // SAFETY: the caller's word.
    or_minus_one(|| unsafe { Id::live(id)?.create_srq(*given(asked)?) })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_srq(id: Option<&Id>) {
    or_errno(|| {
        let id = Id::live(id)?;
        let srq = get!(id, srq);
        if !srq.is_null() {
            // SAFETY: it is from `create_srq`.
            unsafe { verbs::ibv_destroy_srq(srq.cast()) };
        }
        set!(id, srq = null_mut());
        if id.qp().is_none() {
            id.destroy_cqs();
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: Option<&Id>,
    asked: Option<&mut ibv_qp_attr>,
    mask: Option<&mut u32>,
) -> c_int {
    or_minus_one(|| {
        let (id, asked, mask) = (Id::live(id)?, given(asked)?, given(mask)?);
        let agreed = id
            .connection()
            .ok()
            .and_then(|name| id.host.device.with_engine(|engine| engine.terms(name)).ok()?.moves);
        let mut moves = id.first_moves().into_iter().chain(agreed.into_iter().flatten());
        let step = moves
            .find(|step| step.state == convert::state(asked.qp_state))
            .ok_or(invalid("the attributes of that state are not known yet"))?;
        (*asked, *mask) = describe_change(QpState::Reset, &step);
        Ok(())
    })
}
