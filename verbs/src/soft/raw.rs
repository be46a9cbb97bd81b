//! The soft backend on plain handles, for the C library, whose callers keep the order themselves.

use std::cell::Cell;
use std::ops::Deref;
use std::time::{Duration, Instant};

use softrnic_packet::cm::ServiceId;
use softrnic_qp::Engine;

use super::Soft;
use crate::backend::Backend;
use crate::cq::POLLS_BEFORE_YIELDING;
use crate::{Completion, CompletionKind, CqId, DeviceOptions, Error, Gid, Qpn, Route};

/// So many posts in a row are followed by more, and not by a wait for an answer.
const STREAM: u32 = 32;

thread_local! {
    static IDLE_POLLS: Cell<u32> = const { Cell::new(0) };
    /// Since a send queue was last seen empty.
    static POSTS: Cell<u32> = const { Cell::new(0) };
}

/// A device with no ownership of its objects.
pub struct Raw(Soft);

impl Raw {
    /// `listener` has to take the engine's events. It is called with the device locked.
    pub fn open(
        options: &DeviceOptions,
        listener: impl Fn(&mut Engine) + Send + 'static,
    ) -> Result<Self, Error> {
        let soft = Soft::open(options)?;
        soft.progress.with(|nic| nic.listener = Box::new(listener));
        Ok(Self(soft))
    }

    /// Uses the engine, and sends what that leaves to send.
    pub fn engine<T>(&self, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.0.manage(verb)
    }

    /// The same, for posting to a send queue.
    pub fn post<T>(&self, qpn: Qpn, verb: impl FnOnce(&mut Engine) -> T) -> T {
        POSTS.set(POSTS.get().saturating_add(1));
        self.0.post(qpn, verb)
    }

    /// The same, for posting receives, which leaves nothing to send.
    pub fn post_receives<T>(&self, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.0.progress.with(|nic| verb(nic.engine_now()))
    }

    /// Polls for a program that spins, and may not say when it stops.
    pub fn poll(&self, cq: CqId, into: &mut Vec<Completion>, most: usize) -> Result<usize, Error> {
        let polled = self.0.poll_cq(cq, into, most)?;
        let is_idle = |qpn| self.0.progress.with(|nic| nic.engine.outstanding_sends(qpn)) == Ok(0);
        let idle_polls = if polled.completions > 0 || polled.moved_packets {
            0
        } else {
            IDLE_POLLS.get().saturating_add(1)
        };
        IDLE_POLLS.set(idle_polls);
        match into.last().filter(|_| polled.completions > 0) {
            // The peer may need this core.
            None if idle_polls > POLLS_BEFORE_YIELDING => std::thread::yield_now(),
            // After its last WRITE, a program may wait for the answer by spinning on memory.
            Some(done)
                if done.kind == CompletionKind::Write
                    && is_idle(done.qpn)
                    && POSTS.take() < STREAM =>
            {
                self.0.hand_back()
            }
            _ => {}
        }
        Ok(polled.completions)
    }

    /// Waits until the next hop is known.
    pub fn resolve(&self, peer: Gid) -> Result<(), Error> {
        self.0.resolve(Some(Route::to(peer)))
    }

    /// Takes a port of the connection manager, if no other process on the address has it.
    pub fn claim(&self, service: ServiceId) -> Result<bool, Error> {
        Ok(self.0.progress.with(|nic| nic.base().claim(service))?)
    }

    /// Gives it back.
    pub fn release(&self, service: ServiceId) {
        self.0.progress.with(|nic| nic.base().release(service));
    }

    /// Sends what waits, also behind a fault, but takes no longer than `patience`.
    pub fn flush(&self, patience: Duration) {
        let end = Instant::now() + patience;
        while let Some(due) = self.0.progress.with(|nic| {
            nic.turn();
            nic.engine.has_packets().then(Instant::now).or(nic.link_deadline())
        }) && due < end
        {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    }
}

impl Deref for Raw {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
