//! A ring of records in shared memory, from one writer to one reader.
//!
//! ```text
//!  | written | read | signals |  record  | record |   record   | skipped |
//!  `------- one page ---------'`------------ a power of two -------------'
//! ```
//!
//! A record is its length and its bytes, in whole cache lines and in one piece. Either end may die
//! at any moment: there is no lock, and a record counts only once `written` has passed it. The
//! writer may skip to the start from anywhere, and so use only as much memory as it wants to.
//!
//! Either end can ask to be woken. It stores the request and then looks at the other's position,
//! while the other stores its position and then looks for a request. With a fence between the two
//! steps at each end, one of them sees the other.

#![expect(unsafe_code, reason = "shared memory")]

mod mapping;
#[cfg(test)]
mod model;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

pub(super) use self::mapping::{CAPACITIES, Mapping};
pub(super) use self::reader::{Garbled, Reader};
pub(super) use self::writer::Writer;

const LINE: usize = 64;
const LENGTH: usize = size_of::<u32>();
/// In place of a length: the next record is at the ring's start.
const SKIP: u32 = u32::MAX;

/// What a ring is kept in. The model checker has a kind of its own.
pub(super) trait Storage {
    type Word: Word;
    /// A ring that carries little traffic stays within this many bytes.
    const HOT_BYTES: usize;

    fn control(&self) -> &Control<Self::Word>;
    /// A power of two.
    fn capacity(&self) -> usize;
    /// It panics if they are not within the capacity.
    fn bytes(&self, offset: usize, length: usize, access: Access) -> *mut [u8];
    /// Gives back the memory from `offset` on.
    fn release_from(&self, _offset: usize) {}

    fn offset_of(&self, position: u64) -> usize {
        position as usize & (self.capacity() - 1)
    }

    /// Where the record after `position` is, if the ring has been restarted at `restart`.
    fn after_restart(&self, position: u64, restart: u64) -> u64 {
        let mask = self.capacity() as u64 - 1;
        if position == restart { position.wrapping_add(mask) & !mask } else { position }
    }
}

pub(super) enum Access {
    Read,
    Write,
}

/// An atomic `u64`.
pub(super) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);

    /// Asks to be woken. The other end's position has to be looked at afterwards.
    fn request(&self) {
        // A store would do, but loom does not order that after the other end's swap.
        self.swap(1, Relaxed);
        Self::fence(SeqCst);
    }

    /// After a position has been stored: whether the other end has to be woken.
    #[inline]
    fn take_request(&self) -> bool {
        Self::fence(SeqCst);
        self.load(Relaxed) != 0 && self.swap(0, Relaxed) != 0
    }
}

/// Each part has its own pair of cache lines, since CPUs fetch them in pairs.
#[derive(Default)]
#[repr(C)]
pub(super) struct Control<W> {
    published: Apart<Published<W>>,
    progress: Apart<Progress<W>>,
    wants_doorbell: Apart<W>,
    rare: Apart<RareSignals<W>>,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T>(T);

/// From the writer.
#[derive(Default)]
#[repr(C)]
struct Published<W> {
    written: W,
    /// The ring was empty at this position, and the next record is at its start.
    restart: W,
}

/// From the reader.
#[derive(Default)]
#[repr(C)]
struct Progress<W> {
    read: W,
    /// The reader has sent its responses to the records before this position.
    answered: W,
    /// The writer's timestamp on the last of those.
    answered_time: W,
}

#[derive(Default)]
#[repr(C)]
struct RareSignals<W> {
    wants_room: W,
    is_closed: W,
    waives_icrc: W,
}

const fn footprint(length: usize) -> usize {
    (LENGTH + length).next_multiple_of(LINE)
}
