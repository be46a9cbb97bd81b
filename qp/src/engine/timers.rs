//! The engine's side towards the clock: deadlines out, and time in.

use super::Engine;
use crate::{Peer, Time};

/// What a driver knows of a packet that has had no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backlog {
    /// Nothing: it may be lost.
    None,
    /// This device has packets to read, and the response may be among them.
    Local,
    /// The peer is alive, and has not dealt with it yet.
    Peer,
}

/// Asked with a peer, the time by which the packet had been sent, and when its response was due.
pub type BacklogOf<'a> = dyn FnMut(Peer, Time, Time) -> Backlog + 'a;

impl Engine {
    /// When to call [`Engine::handle_timeout`] next. It may be early, and is never late.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.schedule.next_timer(), self.manager.deadline(), self.shared.pauses.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Runs the timers that have expired by `now`.
    pub fn handle_timeout(&mut self, now: Time) {
        self.handle_timeout_with(now, &mut |_, _, _| Backlog::None);
    }

    /// The same, for a driver that can see queues. A packet that is in one does not time out.
    pub fn handle_timeout_with(&mut self, now: Time, backlog: &mut BacklogOf<'_>) {
        self.set_time(now);
        self.resume(now);
        self.manager.handle_timeout(now);
        self.obey_manager();
        while let Some(qpn) = self.schedule.pop_due(now) {
            if let Some(slot) = self.pairs.get_mut(qpn) {
                slot.scheduled.timer = None;
            }
            let expired = self.with_pair(qpn, |pair, shared| pair.handle_timeout(shared, backlog));
            if let Some((path, unanswered)) = expired.flatten() {
                self.release_waiters(path, unanswered);
            }
        }
    }
}
