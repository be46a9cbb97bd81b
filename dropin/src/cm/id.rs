//! Identifiers: their life and their options.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use softrnic_packet::cm::{CommId, ServiceId};
use softrnic_verbs::abi::*;
use softrnic_verbs::{CmOptions, Gid, QpType};

use super::events::{Channel, Mailing, create_channel, forget_last_event};
use super::registry::{Key, context_and_domain};
use crate::edge::{
    Handle, Outcome, get, given, invalid, or_minus_one, or_null, require, set, slice, unsupported,
};
use crate::host::Host;
use crate::verbs::Context;

pub(super) type Id = Handle<rdma_cm_id, Identifier>;

pub(super) struct Identifier {
    pub(super) mailing: Arc<Mailing>,
    /// It is locked before the device, never after.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// An identifier without the program's channel has one of its own, and its calls wait.
    pub(super) own_channel: Option<Box<Channel>>,
    pub(super) source: Option<SocketAddr>,
    pub(super) destination: Option<SocketAddr>,
    pub(super) path: Option<Box<ibv_sa_path_rec>>,
    /// The port that it holds on the address.
    pub(super) claim: Option<ServiceId>,
    pub(super) reuses_address: bool,
    pub(super) is_for_one_family: bool,
    pub(super) is_listening: bool,
    pub(super) connection: Option<CommId>,
    /// Whether the connection came to a listener.
    pub(super) is_passive: bool,
    pub(super) has_been_up: bool,
    pub(super) options: CmOptions<'static>,
    /// Each with whether it receives, and does not only send.
    pub(super) groups: Vec<(Gid, bool)>,
    /// For the queue pairs of `rdma_get_request`.
    pub(super) template: Option<(ibv_qp_init_attr, *mut c_void)>,
}

impl Id {
    pub(super) fn create(
        host: &'static Host,
        channel: Option<&Channel>,
        context: *mut c_void,
        ps: u32,
        qp_type: u32,
    ) -> Outcome<*mut Self> {
        let mut state = State {
            own_channel: channel.is_none().then(create_channel).transpose()?,
            ..State::default()
        };
        let channel = given(channel.or(state.own_channel.as_deref()))?;
        let queue = channel.queue()?;
        let channel = ptr::from_ref(channel).cast_mut().cast();
        state.options.timeout = USUAL_TIMEOUT;
        let mut place = Box::<Self>::new_uninit();
        let own = Identifier {
            mailing: Mailing::new(place.as_mut_ptr(), queue),
            state: Mutex::new(state),
        };
        let id = rdma_cm_id { channel, context, ps, qp_type, ..Default::default() };
        Ok(Box::into_raw(Box::write(place, Handle::new(host, id, own))))
    }

    pub(super) fn qp_type(&self) -> QpType {
        match get!(self, qp_type) {
            IBV_QPT_UD => QpType::Ud,
            IBV_QPT_UC => QpType::Uc,
            _ => QpType::Rc,
        }
    }

    fn end(&self) {
        forget_last_event(self);
        let state = std::mem::take(&mut *self.state.lock());
        let host = self.host;
        host.device.with_engine(|engine| {
            if let Some(id) = state.connection {
                host.connections.remove(Key::Connection(id));
                engine.close(id);
            }
            if let Some(service) = state.claim
                && state.is_listening
            {
                host.connections.remove(Key::Listener(service));
                engine.stop_listening(self.qp_type(), service.0 as u16);
            }
        });
        if let Some(service) = state.claim {
            host.device.release(service);
        }
        self.mailing.close();
    }
}

/// 268 ms. A process that a busy machine has set aside must not look dead.
const USUAL_TIMEOUT: u8 = 16;

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<&Channel>,
    into: Option<&mut *mut Id>,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    or_minus_one(|| {
        *given(into)? = Id::create(Host::get()?, channel, context, ps, usual_qp_type(ps)?)?;
        Ok(())
    })
}

pub(super) fn usual_qp_type(port_space: u32) -> Outcome<u32> {
    match port_space {
        RDMA_PS_TCP => Ok(IBV_QPT_RC),
        RDMA_PS_UDP => Ok(IBV_QPT_UD),
        _ => Err(unsupported("the port space is RDMA_PS_TCP or RDMA_PS_UDP")),
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_destroy_id(id: *mut Id) -> c_int {
    let end = |id: &Id| {
        id.end();
        Ok(())
    };
    // SAFETY: the caller's word.
    or_minus_one(|| unsafe { Id::destroy(id, end) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Option<&Id>, channel: Option<&Channel>) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        let own = channel.is_none().then(create_channel).transpose()?;
        let channel = given(channel.or(own.as_deref()))?;
        forget_last_event(id);
        id.mailing.move_to(channel.queue()?);
        set!(id, channel = ptr::from_ref(channel).cast_mut().cast());
        id.state.lock().own_channel = own;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: Option<&Id>,
    level: u32,
    name: u32,
    value: *const u8,
    length: usize,
) -> c_int {
    or_minus_one(|| {
        let mut state = Id::live(id)?.state.lock();
        // SAFETY: the caller's word.
        let value = unsafe { slice(value, length)? };
        require(level == RDMA_OPTION_ID, unsupported("there are no InfiniBand paths"))?;
        match (name, value) {
            (RDMA_OPTION_ID_TOS, &[class]) => state.options.traffic_class = class,
            (RDMA_OPTION_ID_ACK_TIMEOUT, &[code @ ..32]) => state.options.timeout = code,
            (RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => state.reuses_address = value != [0; 4],
            (RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => state.is_for_one_family = value != [0; 4],
            _ => return Err(invalid("there is no such option, or its value does not suit it")),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&mut c_int>) -> *mut [*const Context; 2] {
    or_null(|| {
        let (context, _) = context_and_domain(Host::get()?)?;
        if let Some(count) = count {
            *count = 1;
        }
        Ok(Box::into_raw(Box::new([ptr::from_ref(context), ptr::null()])))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_list: Option<Box<[*const Context; 2]>>) {}
