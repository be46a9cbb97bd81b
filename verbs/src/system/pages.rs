//! The memory behind a region of the system backend.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use softrnic_qp::Memory;

use crate::Error;

const LARGEST_PAGE: usize = 64 << 10;

/// A mapping of its own. If the device will not let go of it, the kernel keeps the pages after the
/// mapping ends, so a peer can never write into memory that has been used again.
pub(super) struct Pages {
    mapping: MmapRaw,
    offset: usize,
    length: usize,
}

impl Pages {
    /// The kernel wants a region and its `address` to start at the same place in a page.
    pub(super) fn zeroed(length: usize, address: u64) -> Result<Self, Error> {
        let offset = address as usize % LARGEST_PAGE;
        let mapping = MmapOptions::new()
            .len(length.max(1).saturating_add(offset))
            .map_anon()
            .map_err(|_| Error::OutOfMemory(length))?;
        Ok(Self { mapping: mapping.into(), offset, length })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.offset)
    }

    fn bytes(&self, offset: usize, length: usize) -> &[AtomicU8] {
        // SAFETY: the mapping is at least this long, and atomics may change under a reference.
        let all = unsafe { std::slice::from_raw_parts(self.start().cast(), self.length) };
        &all[offset..][..length]
    }
}

impl Memory for Pages {
    fn size(&self) -> usize {
        self.length
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        self.bytes(offset, into.len())
            .iter()
            .zip(into)
            .for_each(|(from, to)| *to = from.load(Relaxed));
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.bytes(offset, bytes.len())
            .iter()
            .zip(bytes)
            .for_each(|(to, from)| to.store(*from, Relaxed));
    }

    fn update(&self, _: usize, _: &dyn Fn(u64) -> u64) -> u64 {
        unreachable!("the device does its own atomics")
    }
}
