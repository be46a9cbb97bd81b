//! Waiting for events as on the kernel's descriptors, and counting those not yet acknowledged.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use softrnic_link::{EventQueue, Readiness};

use crate::edge::{Outcome, attempt};

/// The queue's descriptor, for this thread's next [`await_event`].
pub(crate) fn prepare_wait<T>(queue: &EventQueue<T>) -> c_int {
    let _ = AWAITED.try_with(|awaited| awaited.set(Some(Arc::clone(queue.readiness()))));
    descriptor(queue)
}

pub(crate) fn descriptor<T>(queue: &EventQueue<T>) -> c_int {
    queue.as_fd().as_raw_fd()
}

thread_local! {
    /// It keeps the descriptor open during a wait, and is dropped if the thread is cancelled.
    static AWAITED: Cell<Option<Arc<Readiness>>> = const { Cell::new(None) };
}

/// Waits on a [prepared](prepare_wait) descriptor, until `take` has an event. Returns 0 or -1.
///
/// This is where a program cancels its event thread, so its callers hold nothing to drop.
pub(crate) fn await_event(fd: c_int, mut take: impl FnMut() -> Outcome<Option<()>>) -> c_int {
    unsafe extern "C-unwind" {
        fn recv(fd: c_int, into: *mut u8, length: usize, flags: c_int) -> isize;
    }
    let mut byte = 0;
    // SAFETY: the kernel writes at most the one byte.
    let mut becomes_readable = || unsafe { recv(fd, &raw mut byte, 1, libc::MSG_PEEK) > 0 };
    let mut outcome = Ok(None);
    while outcome == Ok(None) && becomes_readable() {
        outcome = attempt(&mut take);
    }
    // The queue may have been destroyed meanwhile, and then this closes its descriptor.
    let _ = attempt(|| Ok(AWAITED.try_with(|awaited| drop(awaited.take()))));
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
