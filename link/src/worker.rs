//! A thread that sleeps on descriptors, and ends when its owner is dropped.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Waker};

/// Dropping it tells the thread to end, and waits for that.
pub struct Worker {
    shift: Arc<Shift>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread sees of its owner.
pub struct Shift {
    is_over: AtomicBool,
    waker: Waker,
}

impl Worker {
    /// Calls `step` again and again. It should sleep through its [`Shift`].
    pub fn start(name: &str, mut step: impl FnMut(&Shift) + Send + 'static) -> Result<Self, Error> {
        let shift = Arc::new(Shift { is_over: AtomicBool::new(false), waker: Waker::new()? });
        let theirs = Arc::clone(&shift);
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            while !theirs.is_over.load(Relaxed) {
                step(&theirs);
            }
        });
        Ok(Self { shift, thread: Some(thread.map_err(Error::during("start a thread"))?) })
    }
}

impl Shift {
    /// As [`Waker::sleep`].
    pub fn sleep(&self, descriptors: &[BorrowedFd<'_>], timeout: Option<Duration>) {
        self.waker.sleep(descriptors, timeout);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shift.is_over.store(true, Relaxed);
        self.shift.waker.wake();
        // A panic there has been printed, and there is nothing more to do about it.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
