//! Event channels, and the events that the program takes from them.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use softrnic_link::EventQueue;
use softrnic_qp::CmState;
use softrnic_verbs::Gid;
use softrnic_verbs::abi::*;

use super::id::Id;
use crate::edge::{
    Failure, Outcome, attempt, get, given, invalid, or_minus_one, or_null, require, set,
};
use crate::queue::{Unacknowledged, await_event, descriptor, prepare_wait};
use crate::remarks::note_trouble;
use crate::verbs::name;

type Letter = (Arc<Mailing>, News);
pub(super) type Letters = Arc<EventQueue<Letter>>;

#[repr(C)]
pub(super) struct Channel {
    c: rdma_event_channel,
    letters: Weak<EventQueue<Letter>>,
    /// Only destroying the channel touches it, so there is no lock for a `fork` to leave shut.
    keeper: Cell<Option<Letters>>,
    /// A child shares the descriptor, and must not take its parent's events.
    process: u32,
}

/// It becomes an event only when the program takes it.
#[derive(Clone, Copy)]
pub(super) enum News {
    /// The event and its status.
    Plain(u32, c_int),
    /// The request itself waits in the engine, within the listener's backlog.
    Request,
    Change(CmState),
    /// With the address of the program's context.
    Joined(Gid, usize),
}

/// Where an identifier's news goes.
pub(super) struct Mailing {
    id: usize,
    letters: Mutex<Letters>,
    unacknowledged: Unacknowledged,
}

#[repr(C)]
pub(super) struct Event {
    pub(super) c: rdma_cm_event,
    pub(super) private_data: Vec<u8>,
    /// That of the listener, for a request.
    receipt: Receipt,
}

/// Destroying the identifier waits until this is dropped.
pub(super) struct Receipt(Arc<Mailing>);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.unacknowledged.acknowledge(1);
    }
}

impl Mailing {
    pub(super) fn new(id: *mut Id, letters: Letters) -> Arc<Self> {
        Arc::new(Self {
            id: id.expose_provenance(),
            letters: Mutex::new(letters),
            unacknowledged: Unacknowledged::default(),
        })
    }

    /// For a call that leads to an event, at which another thread may destroy the identifier.
    pub(super) fn hold(self: &Arc<Self>) -> Receipt {
        self.unacknowledged.add();
        Receipt(Arc::clone(self))
    }

    pub(super) fn send(self: &Arc<Self>, news: News) {
        self.letters.lock().put((Arc::clone(self), news));
    }

    /// It first waits until the events taken from the former channel are acknowledged.
    pub(super) fn move_to(&self, other: Letters) {
        self.unacknowledged.settle();
        let mut letters = self.letters.lock();
        let waiting =
            std::mem::replace(&mut *letters, other).remove(|(mailing, _)| mailing.id == self.id);
        for letter in waiting {
            letters.put(letter);
        }
    }

    pub(super) fn take_back_join(&self, group: Gid) {
        let is_it = |news: &News| matches!(news, News::Joined(joined, _) if *joined == group);
        self.letters.lock().remove(|(mailing, news)| mailing.id == self.id && is_it(news));
    }

    pub(super) fn close(&self) {
        self.letters.lock().remove(|(mailing, _)| mailing.id == self.id);
        self.unacknowledged.settle();
    }
}

impl Channel {
    fn queue_unless_destroyed(&self) -> Outcome<Option<Letters>> {
        let inherited =
            Failure::Plain(libc::EIO, "that channel was made before fork: create another");
        require(self.process == std::process::id(), inherited)?;
        Ok(self.letters.upgrade())
    }

    pub(super) fn queue(&self) -> Outcome<Letters> {
        self.queue_unless_destroyed()?.ok_or(invalid("that channel has been destroyed"))
    }

    /// A thread that comes too late waits in vain, since rping would exit at an error.
    fn queue_to_await(&self) -> Outcome<Letters> {
        if let Some(letters) = self.queue_unless_destroyed()? {
            return Ok(letters);
        }
        note_trouble("rdma_get_cm_event: that channel has been destroyed, so no event will come");
        Ok(Arc::new(EventQueue::new()?))
    }
}

pub(super) fn create_channel() -> Outcome<Box<Channel>> {
    let queue = Arc::new(EventQueue::new()?);
    Ok(Box::new(Channel {
        c: rdma_event_channel { fd: descriptor(&queue) },
        letters: Arc::downgrade(&queue),
        keeper: Cell::new(Some(queue)),
        process: std::process::id(),
    }))
}

/// There is none if another thread has been quicker, or what it stood for is no news any more.
pub(super) fn take_event(letters: &Letters) -> Outcome<Option<Box<Event>>> {
    let Some((mailing, news)) = letters.try_take(|(mailing, _)| mailing.unacknowledged.add())
    else {
        return Ok(None);
    };
    let id = ptr::with_exposed_provenance_mut::<Id>(mailing.id);
    let receipt = Receipt(mailing);
    let mut event = Box::new(Event {
        c: rdma_cm_event { id: id.cast(), ..Default::default() },
        private_data: Vec::new(),
        receipt,
    });
    // SAFETY: destroying it waits for the receipt.
    let id = unsafe { Id::at(id)? };
    let is_news = match news {
        News::Plain(kind, status) => {
            (event.c.event, event.c.status) = (kind, status);
            true
        }
        News::Request => id.take_request(&mut event)?,
        News::Change(state) => id.follow(state, &mut event)?,
        News::Joined(group, context) => {
            id.finish_joining(group, ptr::with_exposed_provenance(context), &mut event.c)
        }
    };
    Ok(is_news.then_some(event))
}

fn next_event(letters: &Letters) -> Outcome<Box<Event>> {
    loop {
        letters.readiness().wait()?;
        if let Some(event) = take_event(letters)? {
            return Ok(event);
        }
    }
}

impl Event {
    /// Both kinds of parameters start so.
    pub(super) fn set_private_data(&mut self, data: Vec<u8>) {
        self.private_data = data;
        self.c.param.conn.private_data =
            if self.private_data.is_empty() { ptr::null() } else { self.private_data.as_ptr() };
        self.c.param.conn.private_data_len = self.private_data.len() as u8;
    }

    /// From now on it holds back `id`, and not its listener.
    pub(super) fn hand_to(&mut self, id: &Id) {
        self.receipt = id.mailing.hold();
    }
}

pub(super) fn forget_last_event(id: &Id) {
    let last = get!(id, event).cast::<Event>();
    set!(id, event = ptr::null_mut());
    if !last.is_null() {
        // SAFETY: only `complete` and `rdma_get_request` put one there.
        drop(unsafe { Box::from_raw(last) });
    }
}

/// An identifier with no channel waits for the event that its call leads to.
pub(super) fn complete(id: &Id) -> Outcome {
    let Some(letters) = id.state.lock().own_channel.as_deref().map(Channel::queue) else {
        return Ok(());
    };
    forget_last_event(id);
    let event = next_event(&letters?)?;
    let rdma_cm_event { event: kind, status, .. } = event.c;
    set!(id, event = Box::into_raw(event).cast());
    match status {
        0 => Ok(()),
        _ if kind == RDMA_CM_EVENT_REJECTED || status > 0 => {
            Err(Failure::Plain(libc::ECONNREFUSED, "the peer has refused"))
        }
        _ => Err(std::io::Error::from_raw_os_error(-status).into()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut Channel {
    or_null(|| create_channel().map(Box::into_raw))
}

/// The channel's memory lasts until the next is destroyed, since rping does not stop its event
/// thread first.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut Channel) {
    static LAST_DESTROYED: AtomicPtr<Channel> = AtomicPtr::new(ptr::null_mut());
    or_minus_one(|| {
        // SAFETY: the caller's word.
        let letters = given(unsafe { channel.as_ref() })?.keeper.take();
        require(letters.is_some(), invalid("that channel has been destroyed"))?;
        let former = LAST_DESTROYED.swap(channel, Ordering::AcqRel);
        if !former.is_null() {
            // SAFETY: `rdma_create_event_channel` has made it, and the program has given it up.
            drop(unsafe { Box::from_raw(former) });
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *const Channel,
    into: Option<&mut *mut Event>,
) -> c_int {
    thread_local! {
        /// The channel may be destroyed during the wait, and a cancelled thread drops only these.
        static AWAITED: RefCell<Option<Letters>> = const { RefCell::new(None) };
    }
    // For `atexit` handlers, which run when the thread's variables are gone.
    let spare = ManuallyDrop::new(RefCell::new(None));
    // SAFETY: it is this thread's own, and lasts for as long as that runs here.
    let awaited = AWAITED.try_with(|own| unsafe { &*ptr::from_ref(own) }).unwrap_or(&spare);
    let hold = || {
        // SAFETY: the caller's word, for the start of the call.
        let letters = given(unsafe { channel.as_ref() })?.queue_to_await()?;
        let fd = prepare_wait(&letters);
        awaited.replace(Some(letters));
        Ok((fd, given(into)?))
    };
    let Ok((fd, into)) = attempt(hold) else { return -1 };
    let status = await_event(fd, || {
        let event = take_event(given(awaited.borrow().as_ref())?)?;
        Ok(event.map(|event| *into = Box::into_raw(event)))
    });
    or_minus_one(|| given(awaited.take()).map(drop));
    status
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(event: Option<Box<Event>>) -> c_int {
    or_minus_one(|| given(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(event: c_int) -> *const c_char {
    let names = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ];
    name(&names, event)
}
