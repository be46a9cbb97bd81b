//! Memory that is shared with the kernel: the frames, and the rings that pass them to and fro.

#![expect(unsafe_code, reason = "memory that is shared with the kernel")]

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, ptr, slice};

pub(super) struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: a mapping belongs to its one owner, and to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Zeros, or a socket's ring at this offset.
    pub(super) fn new(length: usize, of: Option<(BorrowedFd<'_>, u64)>) -> io::Result<Self> {
        let anonymous = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        let (flags, fd, offset) =
            of.map_or(anonymous, |(fd, offset)| (libc::MAP_SHARED, fd.as_raw_fd(), offset));
        // SAFETY: the kernel chooses the place, so nothing that exists is replaced.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                length,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                fd,
                offset as _,
            )
        };
        if start == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self { start: start.cast(), length })
        }
    }

    pub(super) fn address(&self) -> u64 {
        self.start as u64
    }

    fn at<T>(&self, offset: u64, count: usize) -> *mut T {
        let end = offset.saturating_add(count.saturating_mul(size_of::<T>()) as u64);
        assert!(end <= self.length as u64, "outside the mapping");
        self.start.wrapping_add(offset as usize).cast()
    }

    /// Part of a frame. The caller has to hold it: it may be in no ring.
    pub(super) unsafe fn frame(&mut self, offset: u64, length: usize) -> &mut [u8] {
        // SAFETY: the bytes are within the mapping, and the kernel touches only frames that it has
        // been given through a ring.
        unsafe { slice::from_raw_parts_mut(self.at(offset, length), length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is ours, and nothing that is borrowed from it is left.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}

/// Where the parts of a ring are in its mapping.
pub(super) struct Layout {
    pub(super) producer: u64,
    pub(super) consumer: u64,
    pub(super) entries: u64,
}

/// A ring at which we are either the only producer or the only consumer.
pub(super) struct Ring<T> {
    mapping: Mapping,
    layout: Layout,
    /// A power of two.
    size: u32,
    entries: PhantomData<T>,
}

/// What a ring holds: numbers, for which any bits are valid.
pub(super) trait Entry: Copy {}
impl Entry for u64 {}
impl Entry for libc::xdp_desc {}

impl<T: Entry> Ring<T> {
    pub(super) fn map(
        socket: BorrowedFd<'_>,
        which: u64,
        layout: Layout,
        size: u32,
    ) -> io::Result<Self> {
        let length = layout.entries as usize + size as usize * size_of::<T>();
        let mapping = Mapping::new(length, Some((socket, which)))?;
        Ok(Self { mapping, layout, size, entries: PhantomData })
    }

    fn indexes(&self) -> [&AtomicU32; 2] {
        let Layout { producer, consumer, .. } = self.layout;
        // SAFETY: the kernel has placed both, aligned, and uses them only atomically.
        [producer, consumer].map(|at| unsafe { AtomicU32::from_ptr(self.mapping.at(at, 1)) })
    }

    fn entry(&self, index: u32) -> *mut T {
        let offset = u64::from(index & (self.size - 1)) * size_of::<T>() as u64;
        self.mapping.at(self.layout.entries + offset, 1)
    }

    pub(super) fn len(&self) -> u32 {
        let [producer, consumer] = self.indexes();
        producer.load(Ordering::Acquire).wrapping_sub(consumer.load(Ordering::Acquire))
    }

    /// There has to be room, which there is if the ring is as large as its stock of frames.
    pub(super) fn produce(&mut self, entries: impl IntoIterator<Item = T>) {
        let [producer, _] = self.indexes();
        let room = self.size - self.len();
        let mut next = producer.load(Ordering::Relaxed);
        for entry in entries.into_iter().take(room as usize) {
            // SAFETY: the kernel is done with this entry, and reads it only after the store below.
            unsafe { self.entry(next).write(entry) };
            next = next.wrapping_add(1);
        }
        producer.store(next, Ordering::Release);
    }

    pub(super) fn consume(&mut self, most: usize, mut take: impl FnMut(T)) {
        let [_, consumer] = self.indexes();
        let count = self.len().min(most.try_into().unwrap_or(u32::MAX));
        let first = consumer.load(Ordering::Relaxed);
        for index in 0..count {
            // SAFETY: the kernel has written these entries, and leaves them until the store below.
            take(unsafe { self.entry(first.wrapping_add(index)).read() });
        }
        consumer.store(first.wrapping_add(count), Ordering::Release);
    }
}
