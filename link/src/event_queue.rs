//! Events that a program can wait for, or poll a descriptor for.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

use crate::{Error, sys};

/// A queue with an eventfd that counts its events, and so is readable while there are any.
///
/// Rust takes events with [`take`](Self::take). A C program waits in a `read` of the descriptor, so
/// that signals, `O_NONBLOCK` and cancellation act as on the kernel's, and then calls
/// [`take_counted`](Self::take_counted).
pub struct EventQueue<T> {
    events: Mutex<VecDeque<T>>,
    arrived: Condvar,
    count: Arc<EventFd>,
    /// Whether the descriptor may be in blocking mode.
    may_block: bool,
}

impl<T> EventQueue<T> {
    /// An empty one, whose descriptor nobody else reads.
    pub fn new() -> Result<Self, Error> {
        Self::with(EfdFlags::EFD_NONBLOCK).map_err(Error::during("create an eventfd"))
    }

    /// An empty one, whose descriptor blocks until the program says otherwise.
    pub fn for_reading() -> std::io::Result<Self> {
        Ok(Self::with(EfdFlags::empty())?)
    }

    fn with(flags: EfdFlags) -> nix::Result<Self> {
        let count = EventFd::from_flags(flags | EfdFlags::EFD_SEMAPHORE | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self {
            events: Mutex::default(),
            arrived: Condvar::new(),
            count: Arc::new(count),
            may_block: flags.is_empty(),
        })
    }

    /// The descriptor, for a reader that may outlive the queue.
    pub fn counter(&self) -> &Arc<EventFd> {
        &self.count
    }

    /// Adds an event.
    pub fn put(&self, event: T) {
        self.put_if(event, |_| true);
    }

    /// The same, if `is_wanted` says so of those that wait. Returns whether it did.
    pub fn put_if(&self, event: T, is_wanted: impl FnOnce(&VecDeque<T>) -> bool) -> bool {
        let mut events = self.events.lock();
        let is_wanted = is_wanted(&events);
        if is_wanted {
            events.push_back(event);
            // It fails only if the program has closed it.
            let _ = self.count.write(1);
            self.arrived.notify_one();
        }
        is_wanted
    }

    /// The oldest event, if there is one within `timeout`.
    pub fn take(&self, timeout: Duration) -> Option<T> {
        let mut events = self.events.lock();
        self.arrived.wait_while_for(&mut events, |events| events.is_empty(), timeout);
        events.pop_front().inspect(|_| self.uncount())
    }

    /// The same, without waiting.
    pub(crate) fn try_take(&self) -> Option<T> {
        let mut events = self.events.lock();
        events.pop_front().inspect(|_| self.uncount())
    }

    /// For whoever has read a count. There is no event if it has been [removed](Self::remove)
    /// meanwhile, and `hold` runs before it can be.
    pub fn take_counted(&self, hold: impl FnOnce(&T)) -> Option<T> {
        let mut events = self.events.lock();
        events.pop_front().inspect(hold)
    }

    /// Takes out the events that are no longer wanted.
    pub fn remove(&self, is_unwanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        let mut events = self.events.lock();
        let (removed, kept): (VecDeque<T>, _) = events.drain(..).partition(is_unwanted);
        *events = kept;
        removed.iter().for_each(|_| self.uncount());
        removed
    }

    /// It fails if a reader has been quicker, which then finds no event.
    fn uncount(&self) {
        if self.may_block {
            sys::read_without_blocking(&self.count, &mut [0; 8]);
        } else {
            let _ = self.count.read();
        }
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.count.as_fd()
    }
}
