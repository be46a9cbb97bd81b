//! Registered memory, and the one gate through which every access to it passes.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use softrnic_packet::Rkey;

use crate::error::require;
use crate::{DropReason, Error, Sge, limits};

/// The bytes behind a region. The engine asks only for ranges within [`Memory::size`].
pub trait Memory: Send {
    /// The length in bytes. It is read once, at registration.
    fn size(&self) -> usize;
    /// Copies out the bytes at `offset`.
    fn read(&self, offset: usize, into: &mut [u8]);
    /// Copies in `bytes` at `offset`.
    fn write(&self, offset: usize, bytes: &[u8]);
    /// Replaces the native-endian word at `offset` in one step, and returns what it held.
    fn update(&self, offset: usize, change: &dyn Fn(u64) -> u64) -> u64;
    /// A way for a link to send straight from these bytes, if they can be held still meanwhile.
    fn lender(&self) -> Option<&Arc<dyn Lender>> {
        None
    }
}

/// Memory that can be borrowed whole.
pub trait Lender: Send + Sync {
    /// Calls `borrower` with all the bytes. Nothing changes them until it returns.
    fn lend(&self, borrower: &mut dyn FnMut(&[u8]));
}

/// A payload that has passed the gate, and has been left where it is.
pub struct Loan<'a> {
    /// Whose it is.
    pub lender: &'a Arc<dyn Lender>,
    /// Which of the lender's bytes.
    pub range: Range<usize>,
}

impl Loan<'_> {
    /// Below this, a copy costs less than a further element in the kernel's gather list.
    pub const LEAST: usize = 2048;

    /// Copies the payload after all.
    pub fn copy_to(&self, payload: &mut [u8]) {
        self.lender.lend(&mut |bytes| payload.copy_from_slice(&bytes[self.range.clone()]));
    }
}

bitflags::bitflags! {
    /// What may be done to a region, or through a queue pair. Local reading is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, READs and atomics may put their results here.
        const LOCAL_WRITE = 1;
        /// A peer may WRITE.
        const REMOTE_WRITE = 2;
        /// A peer may READ.
        const REMOTE_READ = 4;
        /// A peer may fetch-and-add and compare-and-swap.
        const REMOTE_ATOMIC = 8;
    }
}

/// Names a protection domain within its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DomainId(pub u64);

/// The key by which a work request names a local region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lkey(pub u32);

/// A region's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    /// For local work requests.
    pub lkey: Lkey,
    /// For peers.
    pub rkey: Rkey,
}

struct Region {
    domain: DomainId,
    address: u64,
    length: u64,
    access: Access,
    memory: Box<dyn Memory>,
}

/// A range that has passed the gate. Only this can touch a region's bytes.
pub(crate) struct Admitted<'a> {
    memory: &'a dyn Memory,
    offset: usize,
    length: usize,
}

impl<'a> Admitted<'a> {
    /// Fills `payload` from `at`. If this is the whole of a long one with no pad, lends it instead.
    pub(crate) fn provide(&self, payload: &mut [u8], at: usize) -> Option<Loan<'a>> {
        let worthwhile = self.length == payload.len()
            && self.length >= Loan::LEAST
            && self.length.is_multiple_of(4);
        let lender = worthwhile.then(|| self.memory.lender()).flatten();
        if lender.is_none() {
            self.memory.read(self.offset, &mut payload[at..][..self.length]);
        }
        lender.map(|lender| Loan { lender, range: self.offset..self.offset + self.length })
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        self.memory.write(self.offset, &bytes[..self.length]);
    }

    pub(crate) fn update(&self, change: &dyn Fn(u64) -> u64) -> u64 {
        debug_assert_eq!(self.length, size_of::<u64>());
        self.memory.update(self.offset, change)
    }
}

#[derive(Default)]
pub(crate) struct Regions(FxHashMap<u32, Region>);

impl Regions {
    pub(crate) fn register(
        &mut self,
        domain: DomainId,
        address: u64,
        memory: Box<dyn Memory>,
        access: Access,
        random: &mut fastrand::Rng,
    ) -> Result<Keys, Error> {
        let limit = limits::OBJECTS;
        require(self.0.len() < limit, Error::TooMany { what: "memory regions", limit })?;
        let peer_writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        require(
            !peer_writes || access.contains(Access::LOCAL_WRITE),
            Error::Invalid("REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE as well"),
        )?;
        let length = memory.size() as u64;
        address.checked_add(length).ok_or(Error::Invalid("the region ends beyond 2^64"))?;

        // Random, so that one key does not give away the next.
        let mut key = 0;
        while key == 0 || self.0.contains_key(&key) {
            key = random.u32(..);
        }
        self.0.insert(key, Region { domain, address, length, access, memory });
        Ok(Keys { lkey: Lkey(key), rkey: Rkey(key) })
    }

    pub(crate) fn deregister(&mut self, lkey: Lkey) -> Result<DomainId, Error> {
        self.0.remove(&lkey.0).map(|region| region.domain).ok_or(Error::NoSuch("memory region"))
    }

    /// The gate: key, domain, rights and range, with no sum that can overflow.
    fn admit(
        &self,
        domain: DomainId,
        key: u32,
        address: u64,
        length: usize,
        rights: Access,
    ) -> Result<Admitted<'_>, DropReason> {
        let region = self.0.get(&key).ok_or(DropReason::BadKey)?;
        require(region.domain == domain, DropReason::WrongDomain)?;
        require(region.access.contains(rights), DropReason::NoRights)?;
        let offset = address.checked_sub(region.address).ok_or(DropReason::OutOfRange)?;
        let room = region.length.checked_sub(offset).ok_or(DropReason::OutOfRange)?;
        require(length as u64 <= room, DropReason::OutOfRange)?;
        Ok(Admitted { memory: &*region.memory, offset: offset as usize, length })
    }

    /// The regions as the queue pairs of `domain` see them.
    pub(crate) fn of(&self, domain: DomainId) -> Gate<'_> {
        Gate { regions: self, domain }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Gate<'a> {
    regions: &'a Regions,
    domain: DomainId,
}

impl<'a> Gate<'a> {
    pub(crate) fn remote(
        self,
        rkey: Rkey,
        address: u64,
        length: usize,
        rights: Access,
    ) -> Result<Admitted<'a>, DropReason> {
        self.regions.admit(self.domain, rkey.0, address, length, rights)
    }

    /// Checks a whole scatter/gather list without touching it.
    pub(crate) fn check(
        self,
        sges: impl Iterator<Item = Sge>,
        rights: Access,
    ) -> Result<(), DropReason> {
        self.walk(sges, 0..u64::MAX, rights, |_, _| {})
    }

    /// Fills `into` from `offset` bytes into the list, or lends those bytes.
    pub(crate) fn gather(
        self,
        sges: impl Iterator<Item = Sge>,
        offset: u32,
        into: &mut [u8],
    ) -> Result<Option<Loan<'a>>, DropReason> {
        let (wanted, mut loan) = (span(offset, into.len()), None);
        self.walk(sges, wanted, Access::empty(), |piece, at| loan = piece.provide(into, at))?;
        Ok(loan)
    }

    /// Puts `bytes` at `offset` bytes into the list.
    pub(crate) fn scatter(
        self,
        sges: impl Iterator<Item = Sge>,
        offset: u32,
        bytes: &[u8],
    ) -> Result<(), DropReason> {
        let wanted = span(offset, bytes.len());
        self.walk(sges, wanted, Access::LOCAL_WRITE, |piece, at| piece.write(&bytes[at..]))
    }

    /// Visits each piece of the list that lies in `wanted`, with its offset from `wanted.start`.
    fn walk(
        self,
        sges: impl Iterator<Item = Sge>,
        wanted: Range<u64>,
        rights: Access,
        mut visit: impl FnMut(Admitted<'a>, usize),
    ) -> Result<(), DropReason> {
        let mut start = 0;
        for sge in sges {
            let end = start + u64::from(sge.length);
            let (from, to) = (wanted.start.max(start), wanted.end.min(end));
            if from < to {
                let address =
                    sge.address.checked_add(from - start).ok_or(DropReason::OutOfRange)?;
                let length = (to - from) as usize;
                let piece = self.regions.admit(self.domain, sge.lkey.0, address, length, rights)?;
                visit(piece, (from - wanted.start) as usize);
            }
            start = end;
        }
        Ok(())
    }
}

fn span(offset: u32, length: usize) -> Range<u64> {
    u64::from(offset)..u64::from(offset) + length as u64
}
