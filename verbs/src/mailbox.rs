//! News that a program can wait for, or poll a descriptor for.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use softrnic_link::Waker;

use crate::LinkError;

/// A queue whose descriptor is readable exactly while it is not empty.
pub(crate) struct Mailbox<T> {
    letters: Mutex<VecDeque<T>>,
    arrived: Condvar,
    flag: Waker,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> Result<Self, LinkError> {
        Ok(Self { letters: Mutex::default(), arrived: Condvar::new(), flag: Waker::new()? })
    }

    /// Adds a letter, if `is_wanted` says so of those that wait.
    pub(crate) fn put_if(&self, letter: T, is_wanted: impl FnOnce(&VecDeque<T>) -> bool) {
        let mut letters = self.letters.lock();
        if is_wanted(&letters) {
            if letters.is_empty() {
                self.flag.wake();
            }
            letters.push_back(letter);
            self.arrived.notify_one();
        }
    }

    pub(crate) fn take(&self, timeout: Duration) -> Option<T> {
        let mut letters = self.letters.lock();
        self.arrived.wait_while_for(&mut letters, |letters| letters.is_empty(), timeout);
        let letter = letters.pop_front()?;
        self.lower_flag(&letters);
        Some(letter)
    }

    pub(crate) fn retain(&self, keep: impl FnMut(&T) -> bool) {
        let mut letters = self.letters.lock();
        letters.retain(keep);
        self.lower_flag(&letters);
    }

    fn lower_flag(&self, letters: &VecDeque<T>) {
        if letters.is_empty() {
            self.flag.clear();
        }
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.flag.as_fd()
    }
}
