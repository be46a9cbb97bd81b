//! The oracle for completions: each work request has one, in the order of posting.

use std::collections::VecDeque;

use softrnic_qp::{Completion, Status};

#[derive(Default)]
pub(super) struct Ledger {
    /// The requests of one queue that have not completed, each with whether it is signalled.
    open: VecDeque<(u64, bool)>,
    newest_completed: u64,
}

impl Ledger {
    pub(super) fn post(&mut self, id: u64, is_signaled: bool) {
        self.open.push_back((id, is_signaled));
    }

    pub(super) fn has(&self, id: u64) -> bool {
        self.open.iter().any(|&(own, _)| own == id)
    }

    /// Returns all that it ends: itself, and the unsignalled ones before it.
    pub(super) fn complete(&mut self, done: &Completion) -> Vec<u64> {
        let place = self.open.iter().position(|&(id, _)| id == done.id);
        let ended = Vec::from_iter(
            self.open.drain(..=place.unwrap_or_else(|| panic!("{done:?} is not outstanding"))),
        );
        let (&(_, is_signaled), earlier) = ended.split_last().unwrap();
        assert!(
            earlier.iter().all(|&(_, is_signaled)| !is_signaled),
            "{done:?} overtakes {earlier:?}"
        );
        assert!(is_signaled || done.status != Status::Success, "{done:?} is not signalled");
        ended.into_iter().map(|(id, _)| id).collect()
    }

    /// From a shared queue, whose queue pairs each go at their own pace.
    pub(super) fn complete_any(&mut self, done: &Completion) -> Vec<u64> {
        assert!(self.has(done.id), "{done:?} is not outstanding");
        self.open.retain(|&(id, _)| id != done.id);
        self.newest_completed = self.newest_completed.max(done.id);
        vec![done.id]
    }

    /// Those that a queue pair has taken from a shared queue, since a later one has completed.
    pub(super) fn passed_over(&self) -> usize {
        self.open.iter().filter(|&&(id, _)| id < self.newest_completed).count()
    }

    pub(super) fn discard(&mut self) -> Vec<u64> {
        self.open.drain(..).map(|(id, _)| id).collect()
    }

    /// After a flush, only what has succeeded without a signal is left.
    pub(super) fn assert_flushed(&self) {
        assert!(
            self.open.iter().all(|&(_, is_signaled)| !is_signaled),
            "{:?} never complete",
            self.open
        );
    }
}
