//! The shared memory behind a ring.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use memmap2::{Advice, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{Access, Control, Storage, Word};

pub(in crate::shm) const CAPACITIES: RangeInclusive<usize> = 64 << 10..=1 << 30;
pub(super) const CONTROL: usize = 4096;
/// The largest page size of Linux's common architectures.
const PAGE: usize = 64 << 10;

pub(in crate::shm) struct Mapping {
    map: MmapRaw,
    capacity: usize,
}

impl Mapping {
    /// New memory, and the file for the other end.
    pub(in crate::shm) fn create(capacity: usize) -> io::Result<(Self, File)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create("softrnic", flags)?);
        file.set_len((CONTROL + capacity) as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        Ok((Self::open(&file)?, file))
    }

    pub(in crate::shm) fn open(file: &File) -> io::Result<Self> {
        // A file that shrank would kill whoever touched its pages.
        let seals = SealFlag::from_bits_retain(fcntl(file, FcntlArg::F_GET_SEALS)?);
        let map = MmapRaw::map_raw(file)?;
        // A child would keep the memory after both ends have gone.
        map.advise(Advice::DontFork)?;
        let capacity = map.len().saturating_sub(CONTROL);
        let is_ring = seals.contains(SealFlag::F_SEAL_SHRINK)
            && capacity.is_power_of_two()
            && CAPACITIES.contains(&capacity);
        if !is_ring {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // It only saves page faults, and a kernel before 5.14 refuses it.
        let _ = map.advise_range(Advice::PopulateWrite, 0, CONTROL + Self::HOT_BYTES);
        Ok(Self { map, capacity })
    }
}

impl Storage for Mapping {
    type Word = AtomicU64;
    const HOT_BYTES: usize = 32 << 10;

    fn control(&self) -> &Control<AtomicU64> {
        // SAFETY: the first page is mapped and aligned, and any bits are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn bytes(&self, offset: usize, length: usize, _: Access) -> *mut [u8] {
        assert!(offset + length <= self.capacity);
        let start = self.map.as_mut_ptr().wrapping_add(CONTROL + offset);
        std::ptr::slice_from_raw_parts_mut(start, length)
    }

    fn release_from(&self, offset: usize) {
        // The call would round the start down to a page, and take bytes that are in use.
        let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten();
        let start = (CONTROL + offset).next_multiple_of(page.map_or(PAGE, |size| size as usize));
        if let Some(length) = self.map.len().checked_sub(start) {
            // SAFETY: the caller has no record there, so neither end has a reference to the bytes.
            let _ =
                unsafe { self.map.unchecked_advise_range(UncheckedAdvice::Remove, start, length) };
        }
    }
}

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    fn fence(order: Ordering) {
        fence(order);
    }
}
