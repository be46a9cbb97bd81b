//! Who turns the NIC.
//!
//! Posting transmits and polling receives, on the caller's thread. A background thread covers the
//! rest: one-sided operations, timers, and what a post left unsent. It blocks and never spins.
//! While the program polls, it does not even watch the link, since waking it would cost the sender
//! more than the packets do.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use softrnic_link::Waker;

use super::nic::{Clock, Nic};
use crate::LinkError;

/// How often the thread looks whether the program still polls.
const NAP: Duration = Duration::from_millis(1);

pub(super) struct Progress {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    /// Notified when there are new completions, or a connection has changed.
    completed: Condvar,
    waker: Waker,
    polled: AtomicBool,
    closing: AtomicBool,
}

struct State {
    nic: Nic,
    thread: Thread,
    /// How many of those have been announced.
    announced: u64,
}

#[derive(Clone, Copy)]
enum Thread {
    /// Working or napping. It will look at the NIC again soon.
    Near,
    /// Until a packet arrives, or until this time.
    Asleep(Option<Instant>),
}

impl Progress {
    /// On virtual time there is no thread.
    pub(super) fn start(nic: Nic) -> Result<Self, LinkError> {
        let is_real = matches!(nic.clock, Clock::Real(_));
        let link = nic.descriptors().map_err(LinkError::during("duplicate a socket"))?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State { nic, thread: Thread::Near, announced: 0 }),
            completed: Condvar::new(),
            waker: Waker::new()?,
            polled: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&shared);
        let thread = is_real.then(|| {
            thread::Builder::new().name("softrnic".into()).spawn(move || theirs.run(&link))
        });
        Ok(Self {
            shared,
            thread: thread.transpose().map_err(LinkError::during("start a thread"))?,
        })
    }

    /// Uses the NIC, and wakes the thread if that leaves work which it would sleep through.
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut Nic) -> T) -> T {
        let mut state = self.shared.state.lock();
        let result = act(&mut state.nic);
        self.shared.announce(&mut state);
        if let Thread::Asleep(until) = state.thread
            && state.nic.deadline().is_some_and(|due| until.is_none_or(|until| due < until))
        {
            state.thread = Thread::Near;
            self.shared.waker.wake();
        }
        result
    }

    /// The program is turning the NIC itself.
    pub(super) fn take_over(&self) {
        self.shared.polled.store(true, Relaxed);
    }

    /// Whether the program has polled of late. If it stops, the thread takes over within two naps.
    pub(super) fn is_polled(&self) -> bool {
        self.thread.is_some() && self.shared.polled.load(Relaxed)
    }

    /// Blocks while `idle` holds, which is asked again after any completion or change of a
    /// connection.
    pub(super) fn block_while(&self, timeout: Duration, mut idle: impl FnMut(&mut Nic) -> bool) {
        self.hand_back();
        let mut state = self.shared.state.lock();
        self.shared.completed.wait_while_for(&mut state, |state| idle(&mut state.nic), timeout);
    }

    /// The program is about to block.
    pub(super) fn hand_back(&self) {
        self.shared.polled.store(false, Relaxed);
        if matches!(self.shared.state.lock().thread, Thread::Near) {
            self.shared.waker.wake();
        }
    }
}

impl Shared {
    fn run(&self, link: &[OwnedFd]) {
        let link: Vec<_> = link.iter().map(AsFd::as_fd).collect();
        while !self.closing.load(Relaxed) {
            if self.polled.swap(false, Relaxed) {
                self.waker.sleep(&[], Some(NAP));
            } else if let Thread::Asleep(until) = self.turn() {
                let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
                self.waker.sleep(&link, timeout);
                self.state.lock().thread = Thread::Near;
            }
        }
    }

    fn turn(&self) -> Thread {
        let mut state = self.state.lock();
        if !state.nic.turn() {
            state.thread = Thread::Asleep(state.nic.deadline());
        }
        self.announce(&mut state);
        state.thread
    }

    fn announce(&self, state: &mut State) {
        state.nic.announce();
        let changes = state.nic.engine.completions() + state.nic.engine.connection_changes();
        if std::mem::replace(&mut state.announced, changes) != changes {
            self.completed.notify_all();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.shared.closing.store(true, Relaxed);
        self.shared.waker.wake();
        // A panic there has been printed, and there is nothing more to do about it.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
