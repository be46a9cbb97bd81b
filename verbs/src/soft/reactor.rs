//! Progress: which thread polls the link and runs the timers, and when it sleeps.
//!
//! As under Linux's NAPI, the link is either armed or polled:
//!
//! | [`Mode`] | Begins | Ends |
//! |---|---|---|
//! | `Armed` | When nobody polls | With a packet or a timer, or the program's poll |
//! | `Program` | When the program polls a completion queue | When it is about to wait, or is found not to poll |
//! | `Thread` | When the reactor's thread wakes | When there is nothing to do, or the program polls |
//!
//! Changing between the first two takes no wake-up, and on shared memory no system call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use softrnic_link::Poller;
use softrnic_qp::{Engine, Time};

use super::nic::{Clock, Nic, Work};
use crate::backend::Polled;
use crate::{Completion, CompletionKind, CqId, Error, LinkError, Qpn};

/// A program that has not polled for this long has stopped polling.
const POLL_GAP: Duration = Duration::from_micros(50);
/// How often the thread checks that, in microseconds. The time doubles while the program keeps it up.
const CHECK_INTERVALS: [u32; 2] = [100, 1000];
/// A program that has made no call for this long is only the target of one-sided operations.
const PASSIVE: Duration = Duration::from_millis(1);
/// The thread then polls for this long after a packet, as io_uring's SQPOLL does. Beside an active
/// program it would only take that one's core.
const BUSY_POLL: Duration = Duration::from_micros(50);
/// In a ping-pong of WRITEs the reply follows the ACK within this, which is about what waking the
/// thread for it would cost.
const REPLY_POLL: Duration = Duration::from_micros(5);
/// About a round trip's worth. After that the peer may need this core.
const IDLE_POLLS_BEFORE_YIELDING: u32 = 32;

/// Takes the engine's events. It is called with the device locked.
pub type EventHandler = Box<dyn Fn(&mut Engine) + Send>;

pub(super) struct Reactor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    /// Notified when there are new completions, or a connection has changed.
    changed: Condvar,
    poller: Arc<Poller>,
    has_polled: AtomicBool,
    check_interval: AtomicU32,
    is_closing: AtomicBool,
}

struct State {
    nic: Nic,
    mode: Mode,
    on_events: EventHandler,
    /// The completions and changes of connections that have been announced.
    announced: u64,
    program_polled: Time,
    program_called: Time,
    idle_polls: u32,
    /// How many WRITEs had come in by the last post, and whether one had come since the post before.
    last_post: (u64, bool),
    /// When the poller's timer expires, unless the thread has dealt with that.
    timer: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Armed,
    Program,
    Thread,
    /// On virtual time there is no thread, and nothing sleeps.
    Manual,
}

impl Reactor {
    pub(super) fn start(nic: Nic, on_events: EventHandler) -> Result<Self, LinkError> {
        let is_real = matches!(nic.clock, Clock::Real(_));
        let shared = Arc::new(Shared {
            poller: Arc::clone(nic.link.poller()),
            state: Mutex::new(State {
                nic,
                mode: if is_real { Mode::Thread } else { Mode::Manual },
                on_events,
                announced: 0,
                program_polled: Time::ZERO,
                program_called: Time::ZERO,
                idle_polls: 0,
                last_post: (0, false),
                timer: None,
            }),
            changed: Condvar::new(),
            has_polled: AtomicBool::new(false),
            check_interval: AtomicU32::new(CHECK_INTERVALS[0]),
            is_closing: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&shared);
        let spawn = || thread::Builder::new().name("softrnic".into()).spawn(move || theirs.run());
        let thread =
            is_real.then(spawn).transpose().map_err(LinkError::during("start a thread"))?;
        Ok(Self { shared, thread })
    }

    /// Uses the NIC, and sees to it that what this leaves to do gets done.
    #[inline]
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut Nic) -> T) -> T {
        let mut state = self.shared.state.lock();
        let result = act(&mut state.nic);
        self.shared.finish_call(&mut state);
        result
    }

    /// While the program polls, posts behind several others wait for the next poll or a full
    /// quantum, and share a doorbell or a system call.
    #[inline]
    pub(super) fn post<T>(&self, qpn: Qpn, verb: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.shared.state.lock();
        // For work that completes at once. A post that only waits cannot afford to read the clock.
        if !(state.mode == Mode::Program && state.nic.engine.is_streaming(qpn)) {
            state.nic.engine_now();
        }
        let result = verb(&mut state.nic.engine);
        let is_streaming = state.nic.engine.is_streaming(qpn);
        if !(is_streaming && state.mode == Mode::Program) {
            let now = state.nic.now();
            state.on_post(now);
            if is_streaming && now.since(state.program_polled) < POLL_GAP {
                self.shared.start_polling(&mut state, now);
            }
            state.nic.transmit(now);
        }
        self.shared.finish_call(&mut state);
        result
    }

    /// Completions that are waiting go first, since they free the receives that new packets will
    /// need. But a long backlog of them must not stop the device.
    pub(super) fn poll_cq(
        &self,
        cq: CqId,
        into: &mut Vec<Completion>,
        most: usize,
    ) -> Result<Polled, Error> {
        let mut state = self.shared.state.lock();
        let now = state.nic.now();
        state.program_called = now;
        // Once a queue that is to notify is empty, the program is going to sleep.
        if !state.nic.engine.cq_is_armed(cq) {
            self.shared.start_polling(&mut state, now);
        }
        let is_due = state.nic.engine.cq_is_idle(cq) || now.since(state.nic.last_poll) > POLL_GAP;
        let work = if is_due { state.nic.poll(now) } else { Work::default() };
        let completions = state.nic.engine.poll_cq(cq, into, most);
        let has_any = completions.as_ref().is_ok_and(|&count| count > 0);
        if work.any() && state.mode == Mode::Program {
            state.program_polled = state.nic.last_poll;
        }
        // After its last WRITE, a program may wait for the answer by spinning on memory.
        let may_spin = has_any
            && into.last().is_some_and(|done| done.kind == CompletionKind::Write)
            && !state.nic.engine.has_outstanding_sends();
        if may_spin {
            state.poll_for_reply();
        }
        if may_spin || is_due && state.mode == Mode::Armed {
            self.shared.stop_polling(&mut state);
        }
        self.shared.finish_call(&mut state);
        if state.should_yield(has_any || work.any()) {
            drop(state);
            thread::yield_now();
        }
        Ok(Polled { completions: completions?, moved_packets: work.any() })
    }

    /// The program is about to wait for a notification.
    pub(super) fn stop_polling(&self) {
        let mut state = self.shared.state.lock();
        if state.mode == Mode::Program {
            self.shared.stop_polling(&mut state);
            self.shared.finish_call(&mut state);
        }
    }

    /// Blocks while `idle` holds, which is asked again after any completion or change of a
    /// connection.
    pub(super) fn block_while(&self, timeout: Duration, mut idle: impl FnMut(&mut Nic) -> bool) {
        if !timeout.is_zero() {
            self.stop_polling();
        }
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, |state| idle(&mut state.nic), timeout);
        self.shared.finish_call(&mut state);
    }
}

impl State {
    fn on_post(&mut self, now: Time) {
        let writes = self.nic.engine.remote_writes();
        let is_reply = writes != self.last_post.0 && now.since(self.program_called) < PASSIVE;
        (self.last_post, self.program_called, self.idle_polls) = ((writes, is_reply), now, 0);
    }

    fn poll_for_reply(&mut self) {
        let ((writes, is_ping_pong), end) = (self.last_post, self.nic.last_poll + REPLY_POLL);
        while is_ping_pong
            && self.mode == Mode::Program
            && self.nic.engine.remote_writes() == writes
            && self.nic.last_poll < end
        {
            self.nic.poll(self.nic.now());
        }
    }

    fn should_yield(&mut self, was_busy: bool) -> bool {
        self.idle_polls = if was_busy { 0 } else { self.idle_polls.saturating_add(1) };
        self.idle_polls > IDLE_POLLS_BEFORE_YIELDING
    }

    fn is_program_polling(&self, now: Time) -> bool {
        self.mode == Mode::Program && now.since(self.program_polled) < POLL_GAP
    }

    /// Returns false if there is work to do first.
    fn arm(&mut self) -> bool {
        let is_armed = !self.nic.can_send() && self.nic.link.arm();
        self.mode = if is_armed { Mode::Armed } else { Mode::Thread };
        is_armed
    }
}

/// On the program's threads.
impl Shared {
    #[inline]
    fn start_polling(&self, state: &mut State, now: Time) {
        self.has_polled.store(true, Relaxed);
        state.program_polled = now;
        if matches!(state.mode, Mode::Armed | Mode::Thread) {
            state.mode = Mode::Program;
            state.nic.link.disarm();
            self.wake_by(state, now + self.check_interval());
        }
    }

    fn stop_polling(&self, state: &mut State) {
        if matches!(state.mode, Mode::Program | Mode::Armed) && !state.arm() {
            // What has just come in takes less time than a wake-up would.
            state.nic.poll(state.nic.now());
            if !state.arm() {
                self.poller.wake();
            }
        }
    }

    #[inline]
    fn finish_call(&self, state: &mut State) {
        self.announce(state);
        if state.mode == Mode::Armed {
            // A ring that has filled has to be asked for a wake-up too.
            let needs_arming = state.nic.can_send() || state.nic.engine.has_blocked();
            if needs_arming && !state.arm() {
                self.poller.wake();
            } else if let Some(deadline) = state.nic.deadline() {
                self.wake_by(state, deadline);
            }
        }
    }

    #[inline]
    fn announce(&self, state: &mut State) {
        let engine = &mut state.nic.engine;
        if engine.has_events() {
            (state.on_events)(engine);
        }
        let changes = engine.shown_completions() + engine.connection_changes();
        if std::mem::replace(&mut state.announced, changes) != changes {
            self.changed.notify_all();
        }
    }

    /// A timer that is early is left as it is, which saves a system call.
    fn wake_by(&self, state: &mut State, deadline: Time) {
        if state.timer.is_none_or(|timer| deadline < timer) {
            state.timer = Some(deadline);
            self.poller.set_timer(deadline.since(state.nic.now()));
        }
    }

    fn check_interval(&self) -> Duration {
        Duration::from_micros(self.check_interval.load(Relaxed).into())
    }
}

/// On the reactor's thread.
impl Shared {
    fn run(&self) {
        softrnic_link::ask_for_short_slice();
        self.serve(self.state.lock());
        while !self.is_closing.load(Relaxed) {
            let woken = self.poller.wait();
            if !woken.by_timer {
                self.serve(self.state.lock());
            } else if let Some(state) = self.on_timer(woken.by_link) {
                self.serve(state);
            }
        }
    }

    /// Returns the lock, unless the program is seeing to everything.
    fn on_timer(&self, has_other_work: bool) -> Option<MutexGuard<'_, State>> {
        let [shortest, longest] = CHECK_INTERVALS;
        self.check_interval.store(longest.min(2 * self.check_interval.load(Relaxed)), Relaxed);
        let has_polled = self.has_polled.swap(false, Relaxed);
        let mut state = match self.state.try_lock() {
            Some(state) => state,
            // Waiting for the lock would cost the program a system call at each unlock.
            None if has_polled && !has_other_work => {
                self.poller.set_timer(self.check_interval());
                return None;
            }
            None => self.state.lock(),
        };
        state.timer = None;
        let now = state.nic.now();
        if state.is_program_polling(now) && !has_other_work {
            self.wake_by(&mut state, now + self.check_interval());
            return None;
        } else if state.mode == Mode::Program {
            self.check_interval.store(shortest, Relaxed);
        }
        Some(state)
    }

    /// Polls until the link is armed, or the program polls.
    fn serve(&self, mut state: MutexGuard<'_, State>) {
        let (mut busy_poll_until, mut polls) = (Time::ZERO, 0_u32);
        while !self.is_closing.load(Relaxed) {
            // One poll that finds a packet and one that does not are not worth it. But a link that
            // is armed leaves its idle sockets to the poller, which nobody now waits on.
            polls = polls.saturating_add(1);
            if polls > 2 {
                state.nic.link.disarm();
            }
            let now = state.nic.now();
            let work = state.nic.poll(now);
            self.announce(&mut state);
            if state.is_program_polling(now) {
                return self.wake_by(&mut state, now + self.check_interval());
            }
            state.mode = Mode::Thread;
            let is_passive = now.since(state.program_called) >= PASSIVE;
            if work.has_received && is_passive {
                busy_poll_until = state.nic.last_poll + BUSY_POLL;
            }
            if !work.any() && (now >= busy_poll_until || !is_passive) && state.arm() {
                return self.finish_call(&mut state);
            }
            if state.should_yield(work.any()) {
                MutexGuard::unlocked_fair(&mut state, thread::yield_now);
            } else {
                MutexGuard::bump(&mut state);
            }
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Relaxed);
        self.shared.poller.wake();
        // A panic there has been printed, and there is nothing more to do about it.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
