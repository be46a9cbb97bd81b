//! The oracle for completions: each work request has one, in the order of posting.

use std::collections::VecDeque;

use softrnic_qp::{Completion, Status};

/// The requests of one queue that have not completed, each with whether it is signalled.
#[derive(Default)]
pub(super) struct Ledger(VecDeque<(u64, bool)>);

impl Ledger {
    pub(super) fn post(&mut self, id: u64, is_signaled: bool) {
        self.0.push_back((id, is_signaled));
    }

    pub(super) fn has(&self, id: u64) -> bool {
        self.0.iter().any(|&(own, _)| own == id)
    }

    /// Returns all that it ends: itself, and the unsignalled ones before it.
    pub(super) fn complete(&mut self, done: &Completion) -> Vec<u64> {
        let place = self.0.iter().position(|&(id, _)| id == done.id);
        let ended = Vec::from_iter(
            self.0.drain(..=place.unwrap_or_else(|| panic!("{done:?} is not outstanding"))),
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
        self.0.retain(|&(id, _)| id != done.id);
        vec![done.id]
    }

    pub(super) fn discard(&mut self) -> Vec<u64> {
        self.0.drain(..).map(|(id, _)| id).collect()
    }

    /// After a flush, only what has succeeded without a signal is left.
    pub(super) fn assert_flushed(&self) {
        assert!(self.0.iter().all(|&(_, is_signaled)| !is_signaled), "{:?} never complete", self.0);
    }
}
