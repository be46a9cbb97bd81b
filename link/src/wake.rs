//! Sleeping until a link has packets, a deadline passes, or another thread says so.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Error;

/// Lets one thread end another's sleep. A wake-up that comes before the sleep is kept for it.
pub struct Waker(EventFd);

impl Waker {
    /// A waker with no wake-up pending.
    pub fn new() -> Result<Self, Error> {
        Self::create().map_err(Error::during("create an eventfd"))
    }

    pub(crate) fn create() -> std::io::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))
    }

    /// Ends the current sleep, or the next.
    pub fn wake(&self) {
        // It fails only when the counter is full, and then a wake-up is pending anyway.
        let _ = self.0.write(1);
    }

    /// Takes back any wake-up that is pending.
    pub(crate) fn clear(&self) {
        let _ = self.0.read();
    }

    /// Sleeps until a wake-up, until one of up to three `others` is readable, or for `timeout`. It
    /// may end early.
    pub fn sleep(&self, others: &[BorrowedFd<'_>], timeout: Option<Duration>) {
        let watch = |index| {
            others.get(index).map_or(self.watch(), |&fd| PollFd::new(fd, PollFlags::POLLIN))
        };
        let mut watched = [self.watch(), watch(0), watch(1), watch(2)];
        self.sleep_among(&mut watched[..=others.len()], timeout);
    }

    pub(crate) fn watch(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }

    /// `watched` starts with [`Self::watch`].
    pub(crate) fn sleep_among(&self, watched: &mut [PollFd<'_>], timeout: Option<Duration>) {
        if ppoll(watched, timeout.map(Into::into), None).is_ok() && watched[0].any() == Some(true) {
            self.clear();
        }
    }
}

impl AsFd for Waker {
    /// It is readable while a wake-up is pending.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) fn is_readable(descriptor: impl AsFd) -> bool {
    let mut watched = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
    ppoll(&mut watched, Some(Duration::ZERO.into()), None).is_ok_and(|ready| ready > 0)
}

/// One descriptor that is readable when any of these is.
pub(crate) fn watch<'a>(
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
) -> Result<Epoll, Error> {
    let epoll =
        Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::during("create an epoll"))?;
    for fd in descriptors {
        epoll.add(fd, readable(&fd)).map_err(Error::during("watch a descriptor"))?;
    }
    Ok(epoll)
}

/// Closing a descriptor is not enough while a child has a copy.
pub(crate) fn unwatch(epoll: &Epoll, descriptor: impl AsFd) {
    let _ = epoll.delete(descriptor);
}

/// The event carries the descriptor's number.
pub(crate) fn readable(descriptor: &impl AsFd) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, descriptor.as_fd().as_raw_fd() as u64)
}
