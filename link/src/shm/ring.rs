//! A ring of records in shared memory, from one writer to one reader.
//!
//! ```text
//!  | written | read | signals |  record  | record |   record   | skipped |
//!  `------- one page ---------'`------------ a power of two -------------'
//! ```
//!
//! A record is its length and its bytes, in whole cache lines and in one piece. Either end may die
//! at any moment: there is no lock, and a record counts only once `written` has passed it.

#![expect(unsafe_code, reason = "shared memory")]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize, fence};

use memmap2::{Advice, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub(super) const CAPACITIES: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 30;
const CONTROL: usize = 4096;
const LINE: usize = 64;
const LENGTH: usize = size_of::<u32>();
/// In place of a length: the next record is at the ring's start.
const SKIP: u32 = u32::MAX;

/// Each part has its own pair of cache lines, since CPUs fetch them in pairs.
#[repr(C)]
struct Control {
    written: Apart<AtomicUsize>,
    read: Apart<AtomicUsize>,
    signals: Apart<Signals>,
}

#[repr(C, align(128))]
struct Apart<T>(T);

/// From the reader.
#[repr(C)]
struct Signals {
    wants_bell: AtomicU32,
    is_closed: AtomicU32,
}

struct Ring {
    map: MmapRaw,
    capacity: usize,
}

impl Ring {
    fn map(file: &File) -> io::Result<Self> {
        // A file that shrank would kill whoever touched its pages.
        let seals = SealFlag::from_bits_retain(fcntl(file, FcntlArg::F_GET_SEALS)?);
        let map = MmapRaw::map_raw(file)?;
        // A child would keep the memory after both ends have gone.
        map.advise(Advice::DontFork)?;
        let capacity = map.len().saturating_sub(CONTROL);
        let is_ring = seals.contains(SealFlag::F_SEAL_SHRINK)
            && capacity.is_power_of_two()
            && CAPACITIES.contains(&capacity);
        if is_ring { Ok(Self { map, capacity }) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    fn control(&self) -> &Control {
        // SAFETY: the first page is mapped and aligned, and any bits are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// The bytes from `position` to the ring's end.
    fn room_at(&self, position: usize) -> usize {
        self.capacity - (position & (self.capacity - 1))
    }

    fn bytes_at(&self, position: usize, length: usize) -> *mut [u8] {
        assert!(length <= self.room_at(position));
        let start = self.map.as_mut_ptr().wrapping_add(CONTROL + (position & (self.capacity - 1)));
        std::ptr::slice_from_raw_parts_mut(start, length)
    }
}

const fn footprint(length: usize) -> usize {
    (LENGTH + length).next_multiple_of(LINE)
}

pub(super) struct Writer {
    ring: Ring,
    written: usize,
    /// As the reader last said it. Asking again costs a cache miss.
    read: usize,
}

impl Writer {
    /// A new ring, and the file for its reader.
    pub(super) fn create(capacity: usize) -> io::Result<(Self, File)> {
        let file = File::from(memfd_create(
            "softrnic",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_len((CONTROL + capacity) as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        Ok((Self { ring: Ring::map(&file)?, written: 0, read: 0 }, file))
    }

    /// Room for the next record, unless the ring is full.
    #[inline]
    pub(super) fn append(&mut self, length: usize) -> Option<&mut [u8]> {
        let rest = self.ring.room_at(self.written);
        let skipped = if rest < footprint(length) { rest } else { 0 };
        if !self.has_room(skipped + footprint(length)) {
            return None;
        }
        if skipped > 0 {
            self.take(skipped)[..LENGTH].copy_from_slice(&SKIP.to_ne_bytes());
        }
        let (head, record) = self.take(footprint(length)).split_at_mut(LENGTH);
        head.copy_from_slice(&(length as u32).to_ne_bytes());
        Some(&mut record[..length])
    }

    fn has_room(&mut self, bytes: usize) -> bool {
        let end = self.written.wrapping_add(bytes);
        let capacity = self.ring.capacity;
        if end.wrapping_sub(self.read) > capacity {
            self.read = self.ring.control().read.0.load(Acquire);
        }
        end.wrapping_sub(self.read) <= capacity
    }

    fn take(&mut self, length: usize) -> &mut [u8] {
        let bytes = self.ring.bytes_at(self.written, length);
        self.written = self.written.wrapping_add(length);
        // SAFETY: they are mapped. The reader has left them, and stays away until they are
        // published.
        unsafe { &mut *bytes }
    }

    /// Lets a reader that is awake start on the records so far.
    pub(super) fn publish(&mut self) {
        self.ring.control().written.0.store(self.written, Release);
    }

    /// Publishes, and returns whether the reader has to be woken.
    pub(super) fn finish(&mut self) -> bool {
        self.publish();
        // With the one in `ask_for_bell`: either we see the request, or the reader sees the
        // records.
        fence(SeqCst);
        let wants_bell = &self.ring.control().signals.0.wants_bell;
        wants_bell.load(Relaxed) != 0 && wants_bell.swap(0, Relaxed) != 0
    }

    pub(super) fn is_closed(&self) -> bool {
        self.ring.control().signals.0.is_closed.load(Relaxed) != 0
    }
}

pub(super) struct Reader {
    ring: Ring,
    read: usize,
}

/// The writer has not kept to the format.
#[derive(Debug, PartialEq)]
pub(super) struct Garbled;

impl Reader {
    pub(super) fn open(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { ring: Ring::map(&file.into())?, read: 0 })
    }

    fn waiting(&self) -> usize {
        self.ring.control().written.0.load(Acquire).wrapping_sub(self.read)
    }

    /// Visits the oldest records, until they have taken `most` bytes. Returns whether there were
    /// any.
    #[inline]
    pub(super) fn read(
        &mut self,
        most: usize,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<bool, Garbled> {
        let waiting = self.waiting();
        let mut taken = 0;
        if waiting == 0 {
            return Ok(false);
        }
        while taken < waiting.min(most) {
            let position = self.read.wrapping_add(taken);
            let room = self.ring.room_at(position);
            // SAFETY: they are mapped, and the writer has published them and leaves them alone.
            // It is a process of the same user, which could change our memory in other ways too.
            let bytes = unsafe { &*self.ring.bytes_at(position, room.min(waiting - taken)) };
            let (&length, rest) = bytes.split_first_chunk().ok_or(Garbled)?;
            taken += match u32::from_ne_bytes(length) {
                SKIP => room,
                length => {
                    visit(rest.get(..length as usize).ok_or(Garbled)?);
                    footprint(length as usize)
                }
            };
        }
        self.read = self.read.wrapping_add(taken);
        self.ring.control().read.0.store(self.read, Release);
        if taken <= waiting && waiting <= self.ring.capacity { Ok(true) } else { Err(Garbled) }
    }

    /// Asks to be woken for the next record. Returns false if there is one already.
    pub(super) fn ask_for_bell(&self) -> bool {
        self.ring.control().signals.0.wants_bell.store(1, Relaxed);
        fence(SeqCst);
        self.waiting() == 0
    }

    /// Tells the writer to send no more this way.
    pub(super) fn close(&self) {
        self.ring.control().signals.0.is_closed.store(1, Relaxed);
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring() -> (Writer, Reader) {
        let (writer, file) = Writer::create(64 << 10).unwrap();
        (writer, Reader::open(file.into()).unwrap())
    }

    #[test]
    fn records_of_any_length_come_whole_and_in_order_from_another_thread() {
        let ((mut writer, mut reader), seed) = (ring(), 7);
        println!("seed {seed}");
        let records = move || {
            let mut random = fastrand::Rng::with_seed(seed);
            (0..20_000).map(move |_| vec![random.u8(..); random.usize(..4200)])
        };
        std::thread::spawn(move || {
            for record in records() {
                while writer
                    .append(record.len())
                    .map(|room| room.copy_from_slice(&record))
                    .is_none()
                {
                    std::thread::yield_now();
                }
                writer.publish();
            }
        });
        let mut expected = records().peekable();
        while expected.peek().is_some() {
            reader.read(10_000, |record| assert!(record == expected.next().unwrap())).unwrap();
            std::thread::yield_now();
        }
    }

    #[test]
    fn what_is_not_published_is_not_read_and_the_bell_rings_once() {
        let (mut writer, mut reader) = ring();
        assert!(writer.append(8).is_some() && reader.ask_for_bell());
        assert_eq!(reader.read(usize::MAX, |_| panic!()), Ok(false));
        assert_eq!([writer.finish(), writer.finish(), reader.ask_for_bell()], [true, false, false]);
        assert_eq!(std::iter::from_fn(|| writer.append(60).map(drop)).count(), 1023);
        drop(reader);
        assert!(writer.is_closed());
    }

    #[test]
    fn a_scribbling_writer_cannot_lead_the_reader_astray() {
        for seed in 0..300 {
            println!("seed {seed}");
            let ((mut writer, mut reader), mut random) = (ring(), fastrand::Rng::with_seed(seed));
            for word in writer.take(64 << 10).as_chunks_mut().0 {
                *word = random.choice([SKIP, 0, 61, 5000, 70_000]).unwrap().to_ne_bytes();
            }
            writer.written = random.usize(..) >> random.u32(..usize::BITS);
            writer.publish();
            let outcomes =
                (0..2000).map(|_| reader.read(4096, |record| assert!(record.len() < 64 << 10)));
            assert!(outcomes.take_while(|outcome| *outcome == Ok(true)).count() < 2000);
        }
    }

    #[test]
    fn a_file_that_could_shrink_is_no_ring() {
        let file = File::from(memfd_create("loose", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        file.set_len((CONTROL + (64 << 10)) as u64).unwrap();
        assert!(Reader::open(file.into()).is_err());
    }
}
