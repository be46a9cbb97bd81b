//! Waiting for events as on the kernel's descriptors, and counting those not yet acknowledged.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::eventfd::EventFd;
use parking_lot::{Condvar, Mutex};
use softrnic_link::EventQueue;

use crate::edge::{Outcome, attempt};

/// The queue's descriptor, for this thread's next [`await_event`].
pub(crate) fn prepare_wait<T>(queue: &EventQueue<T>) -> c_int {
    let _ = WAIT.try_with(|wait| wait.counter.set(Some(Arc::clone(queue.counter()))));
    descriptor(queue)
}

pub(crate) fn descriptor<T>(queue: &EventQueue<T>) -> c_int {
    queue.counter().as_raw_fd()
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

/// Reads counts from a [prepared](prepare_wait) descriptor, until `take` has an event for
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
