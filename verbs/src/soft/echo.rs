//! Noticing a program that answers each message at once.
//!
//! Its ACK can then wait for the answer, and leave in the same system call.

use std::time::Duration;

use softrnic_qp::Time;

const AT_ONCE: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct Echo {
    /// When the program was given a message that it has not answered yet.
    heard: Option<Time>,
    has_answered: bool,
}

impl Echo {
    /// A poll has brought a message. Returns whether an answer is to be expected.
    pub(super) fn note_message(&mut self, now: Time) -> bool {
        self.heard = Some(now);
        std::mem::take(&mut self.has_answered)
    }

    pub(super) fn note_post(&mut self, now: Time) {
        self.has_answered |= self.heard.take().is_some_and(|heard| now.since(heard) < AT_ONCE);
    }

    /// The program has asked for more before it has answered.
    pub(super) fn note_poll(&mut self) {
        self.heard = None;
    }
}
