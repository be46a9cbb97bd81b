//! From the engine's events to completion channels and `async_fd`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softrnic_link::EventQueue;
use softrnic_qp::{DomainId, Engine};
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, CqId, Event, Lkey, Qpn, SrqId};

use super::cq::Cq;
use super::device::Context;
use super::qp::Qp;
use super::srq::Srq;
use crate::edge::{Failure, Handle, Outcome, attempt, get, given, or_errno, or_null, require, set};
use crate::queue::{Unacknowledged, await_event, descriptor, prepare_wait};

/// Later ones are dropped, since most programs never take any.
const MOST_WAITING: usize = 4096;

pub(crate) type AsyncQueue = EventQueue<(Subject, u32)>;
pub(crate) type Channel = Handle<ibv_comp_channel, Arc<EventQueue<Subject>>>;

/// The object that an event is about.
#[derive(Clone)]
pub(crate) struct Subject {
    /// Of its handle.
    address: usize,
    unacknowledged: Arc<Unacknowledged>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Qp(Qpn),
    Region(Lkey),
    Srq(SrqId),
    Cq(CqId),
    Domain(DomainId),
}

struct Entry {
    subject: Subject,
    context: Arc<AsyncQueue>,
    channel: Option<Arc<EventQueue<Subject>>>,
}

/// Its lock is taken after the device's, never before.
#[derive(Default)]
pub(crate) struct Registry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_key: FxHashMap<Key, Entry>,
    /// Those that are being destroyed, and whose key the engine has given to another already.
    displaced: Vec<Entry>,
}

impl Registry {
    pub(crate) fn hear(&self, engine: &mut Engine) {
        while let Some(event) = engine.poll_event() {
            let Some((key, code)) = translate(event) else { continue };
            let entries = self.0.lock();
            match (entries.by_key.get(&key), code) {
                (Some(Entry { subject, context, .. }), Some(code)) => {
                    context.put_if((subject.clone(), code), |waiting| waiting.len() < MOST_WAITING);
                }
                (Some(Entry { subject, channel: Some(channel), .. }), None) => {
                    channel.put(subject.clone())
                }
                _ => {}
            }
        }
    }

    pub(super) fn add<T>(
        &self,
        key: Key,
        handle: *mut T,
        unacknowledged: Arc<Unacknowledged>,
        context: &Arc<AsyncQueue>,
        channel: Option<&Channel>,
    ) -> *mut T {
        let subject = Subject { address: handle.expose_provenance(), unacknowledged };
        let channel = channel.map(|channel| Arc::clone(channel));
        let entry = Entry { subject, context: Arc::clone(context), channel };
        let mut entries = self.0.lock();
        let former = entries.by_key.insert(key, entry);
        entries.displaced.extend(former);
        handle
    }

    /// Takes back its events that wait, and waits for those that the program has.
    pub(super) fn remove<T>(&self, key: Key, handle: &T) {
        let address = std::ptr::from_ref(handle).addr();
        let mut entries = self.0.lock();
        let is_it = |entry: &Entry| entry.subject.address == address;
        let found = match entries.by_key.get(&key).is_some_and(is_it) {
            true => entries.by_key.remove(&key),
            false => entries.displaced.extract_if(.., |entry| is_it(entry)).next(),
        };
        let Some(Entry { subject, context, channel }) = found else { return };
        drop(entries);
        context.remove(|(other, _)| other.address == address);
        if let Some(channel) = channel {
            channel.remove(|other| other.address == address);
        }
        subject.unacknowledged.settle();
    }

    /// What a program leaves in a context must not go on using its memory.
    pub(super) fn end_all_of(&self, context: &Context) {
        let mut left: Vec<_> = self
            .0
            .lock()
            .by_key
            .extract_if(|_, entry| Arc::ptr_eq(&entry.context, context))
            .map(|(key, _)| key)
            .collect();
        // Users go before what they use.
        left.sort_by_key(|key| match key {
            Key::Qp(_) => 0,
            Key::Region(_) | Key::Srq(_) | Key::Cq(_) => 1,
            Key::Domain(_) => 2,
        });
        let device = &context.host.device;
        for key in left {
            // A queue that another context's queue pair uses stays.
            let _ = match key {
                Key::Qp(qpn) => device.destroy_qp(qpn),
                Key::Region(lkey) => device.deregister(lkey),
                Key::Srq(srq) => device.destroy_srq(srq),
                Key::Cq(cq) => device.destroy_cq(cq),
                Key::Domain(domain) => device.destroy_domain(domain),
            };
        }
    }
}

/// With no code, it is for a completion channel.
fn translate(event: Event) -> Option<(Key, Option<u32>)> {
    let (key, code) = match event {
        Event::Notified(cq) => return Some((Key::Cq(cq), None)),
        Event::CqOverrun(cq) => (Key::Cq(cq), IBV_EVENT_CQ_ERR),
        Event::Established(qpn) => (Key::Qp(qpn), IBV_EVENT_COMM_EST),
        Event::RequestError(qpn) => (Key::Qp(qpn), IBV_EVENT_QP_REQ_ERR),
        Event::AccessError(qpn) => (Key::Qp(qpn), IBV_EVENT_QP_ACCESS_ERR),
        Event::Fatal(qpn) => (Key::Qp(qpn), IBV_EVENT_QP_FATAL),
        Event::Drained(qpn) => (Key::Qp(qpn), IBV_EVENT_SQ_DRAINED),
        Event::LastReceive(qpn) => (Key::Qp(qpn), IBV_EVENT_QP_LAST_WQE_REACHED),
        Event::SrqLimit(srq) => (Key::Srq(srq), IBV_EVENT_SRQ_LIMIT_REACHED),
        _ => return None,
    };
    Some((key, Some(code)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: Option<&Context>,
    into: Option<&mut ibv_async_event>,
) -> c_int {
    let Ok((context, into)) = attempt(|| Ok((Context::live(context)?, given(into)?))) else {
        return -1;
    };
    await_event(prepare_wait(context), || {
        let event = context.try_take(|(subject, _)| subject.unacknowledged.add());
        Ok(event.map(|(subject, event_type)| {
            let element = std::ptr::with_exposed_provenance_mut(subject.address);
            *into = ibv_async_event { element, event_type };
        }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: Option<&ibv_async_event>) {
    or_errno(|| {
        let &ibv_async_event { element, event_type } = given(event)?;
        // SAFETY: the caller's word that it is as we gave it.
        let unacknowledged = unsafe {
            match event_type {
                IBV_EVENT_CQ_ERR => &Cq::at(element)?.unacknowledged,
                IBV_EVENT_SRQ_LIMIT_REACHED => &Srq::at(element)?.unacknowledged,
                _ => &Qp::at(element)?.unacknowledged,
            }
        };
        // The object may be freed as soon as this has happened.
        Arc::clone(unacknowledged).acknowledge(1);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: Option<&Context>) -> *mut Channel {
    or_null(|| create_channel(Context::live(context)?))
}

/// Brings `refcnt` up to date.
pub(super) fn count_users(channel: &Channel) {
    set!(channel, refcnt = Arc::strong_count(channel) as c_int - 1);
}

pub(crate) fn create_channel(context: &Context) -> Outcome<*mut Channel> {
    let queue = EventQueue::new()?;
    let channel =
        ibv_comp_channel { context: context.pointer(), fd: descriptor(&queue), refcnt: 0 };
    Ok(Handle::new(context.host, channel, Arc::new(queue)).share())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int {
    let in_use = Failure::Plain(libc::EBUSY, "a completion queue still uses the channel");
    // SAFETY: the caller's word.
    or_errno(|| unsafe {
        Channel::destroy(channel, |channel| require(Arc::strong_count(channel) == 1, in_use))
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Option<&Channel>,
    cq: Option<&mut *mut Cq>,
    cq_context: Option<&mut *mut c_void>,
) -> c_int {
    let prepare = || {
        let channel = Channel::live(channel)?;
        channel.host.device.stop_polling();
        Ok((channel, given(cq)?, given(cq_context)?))
    };
    let Ok((channel, cq, cq_context)) = attempt(prepare) else { return -1 };
    await_event(prepare_wait(channel), || {
        let Some(subject) = channel.try_take(|subject| subject.unacknowledged.add()) else {
            return Ok(None);
        };
        *cq = std::ptr::with_exposed_provenance_mut(subject.address);
        // SAFETY: it lasts until the event is acknowledged.
        let notified = unsafe { Cq::at(*cq)? };
        *cq_context = get!(notified, _base.cq_context);
        Ok(Some(()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut Cq, events: u32) {
    or_errno(|| {
        // SAFETY: the caller's word.
        let unacknowledged = Arc::clone(&unsafe { Cq::at(cq)? }.unacknowledged);
        // The queue may be freed as soon as this has happened.
        unacknowledged.acknowledge(events);
        Ok(())
    });
}
