//! News that a program can wait for, or poll a descriptor for.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Waker};

/// A queue whose descriptor is readable exactly while it is not empty.
pub struct Mailbox<T> {
    letters: Mutex<VecDeque<T>>,
    arrived: Condvar,
    flag: Waker,
}

impl<T> Mailbox<T> {
    /// An empty one.
    pub fn new() -> Result<Self, Error> {
        Ok(Self { letters: Mutex::default(), arrived: Condvar::new(), flag: Waker::new()? })
    }

    /// Adds a letter, if `is_wanted` says so of those that wait. Returns whether it did.
    pub fn put_if(&self, letter: T, is_wanted: impl FnOnce(&VecDeque<T>) -> bool) -> bool {
        let mut letters = self.letters.lock();
        let is_wanted = is_wanted(&letters);
        if is_wanted {
            if letters.is_empty() {
                self.flag.wake();
            }
            letters.push_back(letter);
            self.arrived.notify_one();
        }
        is_wanted
    }

    /// The oldest letter, if there is one within `timeout`.
    pub fn take(&self, timeout: Duration) -> Option<T> {
        let mut letters = self.letters.lock();
        self.arrived.wait_while_for(&mut letters, |letters| letters.is_empty(), timeout);
        self.pop(&mut letters)
    }

    /// The same, without waiting.
    pub(crate) fn try_take(&self) -> Option<T> {
        self.pop(&mut self.letters.lock())
    }

    fn pop(&self, letters: &mut VecDeque<T>) -> Option<T> {
        let letter = letters.pop_front()?;
        self.lower_flag(letters);
        Some(letter)
    }

    /// Takes out the letters that are no longer wanted.
    pub fn retain(&self, keep: impl FnMut(&T) -> bool) {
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
