//! The reading end of a ring. It trusts nothing that the writer has stored.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Access, LENGTH, Mapping, SKIP, Storage, Word, footprint};

pub(in crate::shm) struct Reader<S: Storage = Mapping> {
    storage: S,
    read: u64,
    answered: u64,
}

/// The writer has not kept to the format.
#[derive(Debug, PartialEq)]
pub(in crate::shm) struct Garbled;

impl<S: Storage> Reader<S> {
    pub(in crate::shm) fn new(storage: S) -> Self {
        Self { storage, read: 0, answered: 0 }
    }

    fn written(&self) -> u64 {
        self.storage.control().published.0.written.load(Acquire)
    }

    pub(in crate::shm) fn is_empty(&self) -> bool {
        self.written() == self.read
    }

    /// Visits the oldest records, for as long as `visit` says to go on. Returns whether there were
    /// any. If so, ask [`Self::has_writer_to_wake`].
    #[inline]
    pub(in crate::shm) fn read(
        &mut self,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> Result<bool, Garbled> {
        let written = self.written();
        if written == self.read {
            return Ok(false);
        }
        let restart = self.storage.control().published.0.restart.load(Relaxed);
        self.read = self.storage.after_restart(self.read, restart);
        let waiting = match written.wrapping_sub(self.read) {
            bytes if bytes > self.storage.capacity() as u64 => return Err(Garbled),
            bytes => bytes as usize,
        };
        let (mut taken, mut goes_on) = (0, true);
        while taken < waiting && goes_on {
            let offset = self.storage.offset_of(self.read.wrapping_add(taken as u64));
            let rest = self.storage.capacity() - offset;
            let published = rest.min(waiting - taken);
            let head = self.bytes(offset, LENGTH, published)?.try_into().map_err(|_| Garbled)?;
            taken += match u32::from_ne_bytes(head) {
                SKIP => rest,
                length => {
                    let length = (length as usize).min(published);
                    goes_on = visit(&self.bytes(offset, LENGTH + length, published)?[LENGTH..]);
                    footprint(length)
                }
            };
        }
        self.read = self.read.wrapping_add(taken as u64);
        self.storage.control().progress.0.read.store(self.read, Release);
        if taken <= waiting { Ok(true) } else { Err(Garbled) }
    }

    fn bytes(&self, offset: usize, length: usize, published: usize) -> Result<&[u8], Garbled> {
        // SAFETY: they are mapped, and the writer has published them and leaves them alone. It is
        // a process of the same user, which could change our memory in other ways too.
        (length <= published)
            .then(|| unsafe { &*self.storage.bytes(offset, length, Access::Read) })
            .ok_or(Garbled)
    }

    pub(in crate::shm) fn has_writer_to_wake(&self) -> bool {
        self.storage.control().rare.0.wants_room.take_request()
    }

    /// Says that the responses to all that has been read are sent. `time` is the writer's
    /// timestamp on the last record.
    pub(in crate::shm) fn mark_answered(&mut self, time: u64) {
        if self.answered != self.read {
            self.answered = self.read;
            self.set_answered_time(time);
            self.storage.control().progress.0.answered.store(self.read, Release);
        }
    }

    pub(in crate::shm) fn set_answered_time(&self, time: u64) {
        self.storage.control().progress.0.answered_time.store(time, Relaxed);
    }

    /// Asks to be woken for the next record. Returns false if there is one already.
    pub(in crate::shm) fn arm(&self) -> bool {
        self.storage.control().wants_doorbell.0.request();
        self.is_empty()
    }

    pub(in crate::shm) fn disarm(&self) {
        self.storage.control().wants_doorbell.0.swap(0, Relaxed);
    }

    /// Lets the writer leave out the ICRC.
    pub(in crate::shm) fn waive_icrc(&self) {
        self.storage.control().rare.0.waives_icrc.store(1, Relaxed);
    }

    /// Tells the writer to send no more this way.
    pub(in crate::shm) fn close(&self) {
        self.storage.control().rare.0.is_closed.store(1, Relaxed);
    }
}

impl<S: Storage> Drop for Reader<S> {
    fn drop(&mut self) {
        self.close();
    }
}
