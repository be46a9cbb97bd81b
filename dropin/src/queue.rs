//! Events for the program, behind a descriptor that behaves as the kernel's does.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

use crate::edge::{Outcome, attempt};

/// Taking an event is a `read`. So it blocks, or not, and is interrupted, or restarted, as the
/// program has set up its descriptor and its signals.
pub(crate) struct Queue<T> {
    count: Arc<EventFd>,
    events: Mutex<VecDeque<T>>,
}

impl<T> Queue<T> {
    pub(crate) fn new() -> io::Result<Self> {
        let count = EventFd::from_flags(EfdFlags::EFD_SEMAPHORE | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { count: Arc::new(count), events: Mutex::default() })
    }

    pub(crate) fn fd(&self) -> c_int {
        self.count.as_raw_fd()
    }

    /// The descriptor, for this thread's next [`await_event`].
    pub(crate) fn prepare_wait(&self) -> c_int {
        let _ = WAIT.try_with(|wait| wait.counter.set(Some(Arc::clone(&self.count))));
        self.fd()
    }

    pub(crate) fn len(&self) -> usize {
        self.events.lock().len()
    }

    pub(crate) fn put(&self, event: T) {
        let mut events = self.events.lock();
        events.push_back(event);
        // It fails only if the program has closed it.
        let _ = self.count.write(1);
    }

    /// Waits for the count of one event, where no thread can be cancelled.
    pub(crate) fn wait(&self) -> io::Result<()> {
        Ok(self.count.read().map(drop)?)
    }

    /// For whoever has read a count. There is none if it has been [removed](Self::remove)
    /// meanwhile, and `hold` runs before it can be.
    pub(crate) fn take(&self, hold: impl FnOnce(&T)) -> Option<T> {
        let mut events = self.events.lock();
        events.pop_front().inspect(hold)
    }

    pub(crate) fn remove(&self, is_unwanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        let mut events = self.events.lock();
        let (removed, kept): (VecDeque<T>, _) = events.drain(..).partition(is_unwanted);
        *events = kept;
        for _ in 0..removed.len() {
            let mut word = 0u64;
            let into = libc::iovec { iov_base: (&raw mut word).cast(), iov_len: size_of::<u64>() };
            // SAFETY: it reads into `word`. If a reader has been quicker, `take` gives it nothing.
            unsafe { libc::preadv2(self.fd(), &raw const into, 1, -1, libc::RWF_NOWAIT) };
        }
        removed
    }
}

/// A cancellation can act just after `read` has taken a count. The thread's end then gives it back.
struct Wait {
    counter: Cell<Option<Arc<EventFd>>>,
    taken: Cell<u64>,
}

thread_local! {
    static WAIT: Wait = const { Wait { counter: Cell::new(None), taken: Cell::new(0) } };
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Some(counter) = self.counter.take()
            && self.taken.get() > 0
        {
            let _ = counter.write(1);
        }
    }
}

/// Reads counts from a [prepared](Queue::prepare_wait) descriptor, until `take` has an event for
/// one. Returns 0 or -1.
///
/// This is where a program cancels its event thread, so its callers hold nothing to drop.
pub(crate) fn await_event(fd: c_int, mut take: impl FnMut() -> Outcome<Option<()>>) -> c_int {
    unsafe extern "C-unwind" {
        fn read(fd: c_int, into: *mut u64, length: usize) -> isize;
    }
    let mut spare = 0;
    let taken = WAIT.try_with(|wait| wait.taken.as_ptr()).unwrap_or(&raw mut spare);
    // SAFETY: those 8 bytes are this thread's own, and last for as long as it runs here.
    let take_count = || unsafe { read(fd, taken, 8) > 0 && taken.replace(0) > 0 };
    let mut outcome = Ok(None);
    while outcome == Ok(None) && take_count() {
        outcome = attempt(&mut take);
    }
    // The queue may have been destroyed meanwhile, and then this closes its descriptor.
    let _ = attempt(|| Ok(WAIT.try_with(|wait| drop(wait.counter.take()))));
    if outcome == Ok(Some(())) { 0 } else { -1 }
}

/// The events that name an object, and that the program has taken and not acknowledged.
#[derive(Default)]
pub(crate) struct Unacknowledged {
    count: Mutex<u32>,
    settled: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        let mut count = self.count.lock();
        *count = count.saturating_add(1);
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut count = self.count.lock();
        *count = count.saturating_sub(events);
        self.settled.notify_all();
    }

    /// Destroying an object waits for this, as its manual page says.
    pub(crate) fn settle(&self) {
        self.settled.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}
