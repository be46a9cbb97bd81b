//! Ending the wait of queue pairs that have found a window full.

use super::Engine;
use crate::pair::Unanswered;
use crate::path::{PathId, Resource, Waiter};

impl Engine {
    /// One that can send is enough for each queue: its quantum ends in this call again.
    pub(super) fn wake_waiters(&mut self, path: PathId) {
        for resource in [Resource::Window, Resource::ReceiveBuffer] {
            while let Some(waiter) = self.shared.paths.dequeue(path, resource) {
                if self.wake(waiter, resource) {
                    break;
                }
            }
        }
    }

    fn wake(&mut self, Waiter { qpn, ticket, .. }: Waiter, resource: Resource) -> bool {
        let Some(slot) = self.pairs.get_mut(qpn) else { return false };
        let can_send =
            slot.pair.wait_of(ticket) == Some(resource) && slot.pair.stop_waiting(&self.shared);
        self.book(qpn);
        can_send
    }

    /// Has all that wait on a path probe it. If the peer is dead they then fail with the others,
    /// and if only some of its queue pairs are, the healthy ones get through.
    pub(super) fn release_waiters(&mut self, path: PathId, unanswered: Unanswered) {
        for waiter in self.shared.paths.dequeue_all(path, self.shared.now, unanswered.timeout / 4) {
            self.with_pair(waiter.qpn, |pair, shared| {
                if let Some(resource) = pair.wait_of(waiter.ticket)
                    && !pair.probe_with(unanswered, shared)
                {
                    shared.paths.requeue(resource, waiter);
                }
            });
        }
    }
}
