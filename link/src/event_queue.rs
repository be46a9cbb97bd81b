//! Events that a program can wait for, or poll a descriptor for.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use socket2::{Domain, Socket, Type};

/// A queue with a descriptor that is readable while there are events.
///
/// Rust takes events with [`take`](Self::take). A C program first waits in a `recv` with `MSG_PEEK`,
/// so that signals, `O_NONBLOCK` and cancellation act as on the kernel's descriptors.
pub struct EventQueue<T> {
    events: Mutex<VecDeque<T>>,
    arrived: Condvar,
    readiness: Arc<Readiness>,
}

/// A socket pair that holds one byte while its queue has events. Only the holder of the queue's
/// lock adds or removes that. An eventfd would not do, since nobody can wait on one without
/// consuming its count.
pub struct Readiness {
    reader: Socket,
    writer: Socket,
}

impl Readiness {
    /// Waits as the descriptor's mode says, and consumes nothing.
    pub fn wait(&self) -> io::Result<()> {
        self.reader.peek(&mut [MaybeUninit::uninit()]).map(drop)
    }

    /// This and `remove_byte` fail only if the program has closed the descriptor.
    fn add_byte(&self) {
        let _ = self.writer.send_with_flags(&[0], libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    }

    fn remove_byte(&self) {
        let _ = self.reader.recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_DONTWAIT);
    }
}

impl<T> EventQueue<T> {
    /// An empty one, whose descriptor blocks until the program says otherwise.
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let readiness = Arc::new(Readiness { reader, writer });
        Ok(Self { events: Mutex::default(), arrived: Condvar::new(), readiness })
    }

    /// It keeps the descriptor open, for a waiter that may outlive the queue.
    pub fn readiness(&self) -> &Arc<Readiness> {
        &self.readiness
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
            // A byte for each event, since an edge-triggered epoll expects a wake-up for each.
            self.readiness.add_byte();
            if !events.is_empty() {
                self.readiness.remove_byte();
            }
            events.push_back(event);
            self.arrived.notify_one();
        }
        is_wanted
    }

    /// The oldest event, if there is one within `timeout`.
    pub fn take(&self, timeout: Duration) -> Option<T> {
        let mut events = self.events.lock();
        self.arrived.wait_while_for(&mut events, |events| events.is_empty(), timeout);
        self.pop(&mut events)
    }

    /// The same, without waiting. `hold` runs before the event's kind can be
    /// [removed](Self::remove).
    pub fn try_take(&self, hold: impl FnOnce(&T)) -> Option<T> {
        let mut events = self.events.lock();
        self.pop(&mut events).inspect(hold)
    }

    /// Takes out the events that are no longer wanted.
    pub fn remove(&self, is_unwanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        let mut events = self.events.lock();
        let (removed, kept): (VecDeque<T>, _) = events.drain(..).partition(is_unwanted);
        *events = kept;
        if events.is_empty() && !removed.is_empty() {
            self.readiness.remove_byte();
        }
        removed
    }

    fn pop(&self, events: &mut VecDeque<T>) -> Option<T> {
        let event = events.pop_front()?;
        if events.is_empty() {
            self.readiness.remove_byte();
        }
        Some(event)
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.reader.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_descriptor_is_readable_exactly_while_there_are_events() {
        let queue = EventQueue::new().unwrap();
        queue.readiness.reader.set_nonblocking(true).unwrap();
        let is_readable = || queue.readiness.wait().is_ok();
        assert!(!is_readable());
        // Far more than a socket's buffer would hold one by one.
        (0..10_000).for_each(|event| queue.put(event));
        assert_eq!(queue.remove(|&event| event < 9_998).len(), 9_998);
        assert!(is_readable() && queue.try_take(|_| ()) == Some(9_998));
        assert!(is_readable() && queue.take(Duration::ZERO) == Some(9_999));
        assert!(!is_readable());
        queue.put(0);
        assert!(is_readable() && queue.remove(|_| true) == [0] && !is_readable());
    }
}
