//! The writing end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Access, LENGTH, LINE, Mapping, SKIP, Storage, Word, footprint};

const SMALL_RECORD: usize = 1024;

pub(in crate::shm) struct Writer<S = Mapping> {
    storage: S,
    pub(super) written: u64,
    restart: u64,
    /// As the reader last said it. Asking again costs a cache miss.
    read: u64,
    /// How much of the capacity is used.
    limit: usize,
    /// How much of it may have memory behind it.
    touched: usize,
}

impl<S: Storage> Writer<S> {
    pub(in crate::shm) fn new(storage: S) -> Self {
        Self { limit: storage.capacity(), storage, written: 0, restart: 0, read: 0, touched: 0 }
    }

    pub(in crate::shm) fn limit(&self) -> usize {
        self.limit
    }

    pub(in crate::shm) fn set_limit(&mut self, limit: usize) {
        self.limit = limit.min(self.storage.capacity()) / LINE * LINE;
    }

    /// Gives back the memory beyond the limit. Returns false if records there are still unread.
    pub(in crate::shm) fn trim(&mut self) -> bool {
        if self.touched > self.limit {
            self.refresh();
            let is_below = self.is_reader_in_this_lap() && self.offset() < self.limit;
            if is_below || self.read == self.written {
                self.storage.release_from(self.limit);
                self.touched = self.limit;
            }
        }
        self.touched <= self.limit
    }

    fn offset(&self) -> usize {
        self.storage.offset_of(self.written)
    }

    fn is_reader_in_this_lap(&self) -> bool {
        self.written.wrapping_sub(self.read) <= self.offset() as u64
    }

    fn refresh(&mut self) {
        let read = self.storage.control().progress.0.read.load(Acquire);
        self.read = self.storage.after_restart(read, self.restart);
    }

    /// The free bytes, in one or two pieces. It asks the reader only if fewer than `wanted` are
    /// known to be free.
    #[inline]
    pub(in crate::shm) fn free(&mut self, wanted: usize) -> usize {
        if self.known_free() < wanted {
            self.refresh();
        }
        self.known_free()
    }

    fn known_free(&self) -> usize {
        let (end, offset) = (self.limit - LINE, self.offset());
        let behind_reader = self.storage.offset_of(self.read).min(end);
        match self.is_reader_in_this_lap() {
            true => end.saturating_sub(offset) + behind_reader,
            false => behind_reader.saturating_sub(offset),
        }
    }

    /// Room for the next record, unless the ring is full. Rather than fail, it goes beyond the limit.
    #[inline]
    pub(in crate::shm) fn append(&mut self, length: usize) -> Option<&mut [u8]> {
        if length <= SMALL_RECORD
            && self.offset() % S::HOT_BYTES + footprint(length) >= S::HOT_BYTES
        {
            self.restart_if_empty();
        }
        // The last line is kept for the mark that skips the rest.
        let (end, capacity) = (self.offset() + footprint(length) + LINE, self.storage.capacity());
        if end > self.limit && self.has_room(capacity - self.offset() + footprint(length)) {
            self.skip();
        } else if end > capacity || !self.has_room(footprint(length)) {
            return None;
        }
        let (head, record) = self.take(footprint(length)).split_at_mut(LENGTH);
        head.copy_from_slice(&(length as u32).to_ne_bytes());
        Some(&mut record[..length])
    }

    fn has_room(&mut self, bytes: usize) -> bool {
        let end = self.written.wrapping_add(bytes as u64);
        let capacity = self.storage.capacity() as u64;
        if end.wrapping_sub(self.read) > capacity {
            self.refresh();
        }
        end.wrapping_sub(self.read) <= capacity
    }

    fn skip(&mut self) {
        let rest = self.storage.capacity() - self.offset();
        self.take(LINE)[..LENGTH].copy_from_slice(&SKIP.to_ne_bytes());
        self.written = self.written.wrapping_add((rest - LINE) as u64);
    }

    pub(super) fn take(&mut self, length: usize) -> &mut [u8] {
        let bytes = self.storage.bytes(self.offset(), length, Access::Write);
        self.touched = self.touched.max(self.offset() + length);
        self.written = self.written.wrapping_add(length as u64);
        // SAFETY: they are mapped. The reader has left them, and stays away until they are
        // published.
        unsafe { &mut *bytes }
    }

    /// Publishes the records so far, and returns whether the reader has to be woken.
    #[inline]
    pub(in crate::shm) fn publish(&mut self) -> bool {
        let control = self.storage.control();
        control.published.0.written.store(self.written, Release);
        control.wants_doorbell.0.take_request()
    }

    /// Light traffic starts over early, and so touches no new pages and stays in the cache.
    fn restart_if_empty(&mut self) {
        self.refresh();
        if self.read == self.written {
            self.restart = self.written;
            self.storage.control().published.0.restart.store(self.restart, Relaxed);
            self.written = self.storage.after_restart(self.written, self.restart);
            self.read = self.written;
        }
    }

    pub(in crate::shm) fn was_never_read(&mut self) -> bool {
        self.refresh();
        self.read == 0
    }

    /// Asks to be woken when the reader next makes room. Look at [`Self::free`] afterwards.
    pub(in crate::shm) fn ask_for_room(&self) {
        self.storage.control().rare.0.wants_room.request();
    }

    /// Whether a record with this timestamp or an earlier one may still await its response.
    pub(in crate::shm) fn has_unanswered(&self, time: u64) -> bool {
        let progress = &self.storage.control().progress.0;
        progress.answered.load(Acquire) != self.written
            && progress.answered_time.load(Relaxed) <= time
    }

    pub(in crate::shm) fn needs_icrc(&self) -> bool {
        self.storage.control().rare.0.waives_icrc.load(Relaxed) == 0
    }

    pub(in crate::shm) fn is_closed(&self) -> bool {
        self.storage.control().rare.0.is_closed.load(Relaxed) != 0
    }
}
