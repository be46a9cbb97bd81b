//! Registered memory, and the one gate through which every access to it passes.

use std::ops::Range;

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

impl Admitted<'_> {
    pub(crate) fn read(&self, into: &mut [u8]) {
        self.memory.read(self.offset, &mut into[..self.length]);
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

    /// Fills `into` from `offset` bytes into the list.
    pub(crate) fn gather(
        self,
        sges: impl Iterator<Item = Sge>,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), DropReason> {
        let wanted = span(offset, into.len());
        self.walk(sges, wanted, Access::empty(), |piece, at| piece.read(&mut into[at..]))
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
