//! The oracle for memory. It works out by itself what may be touched, and hears of all that is.
//!
//! A work request grants its buffers until it completes. A packet grants the range that it names,
//! if it has a key to that. Every access has to lie within a grant.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use softrnic_packet::{Headers, Kind, Rkey};
use softrnic_qp::{Access, Bind, Keys, Memory, Remote, Sge};

const GUARD: [u8; 64] = [0xa5; 64];

#[derive(Clone, Debug)]
struct Touch {
    region: usize,
    range: Range<u64>,
    writes: bool,
}

#[derive(Clone)]
pub(crate) struct Ram {
    index: usize,
    /// With a guard at each end.
    bytes: Arc<Mutex<Vec<u8>>>,
    touches: Arc<Mutex<Vec<Touch>>>,
}

impl Ram {
    /// A range that strays is let into the guards, where it shows.
    fn touch<T>(
        &self,
        offset: usize,
        length: usize,
        writes: bool,
        act: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        self.touches.lock().unwrap().push(Touch {
            region: self.index,
            range: offset as u64..(offset + length) as u64,
            writes,
        });
        act(&mut self.bytes.lock().unwrap()[GUARD.len() + offset..][..length])
    }
}

impl Memory for Ram {
    fn size(&self) -> usize {
        self.bytes.lock().unwrap().len() - 2 * GUARD.len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        self.touch(offset, into.len(), false, |bytes| into.copy_from_slice(bytes));
    }

    fn write(&self, offset: usize, from: &[u8]) {
        self.touch(offset, from.len(), true, |bytes| bytes.copy_from_slice(from));
    }

    fn update(&self, offset: usize, change: &dyn Fn(u64) -> u64) -> u64 {
        self.touch(offset, 8, true, |bytes| {
            let old = u64::from_ne_bytes((*bytes).try_into().unwrap());
            bytes.copy_from_slice(&change(old).to_ne_bytes());
            old
        })
    }
}

pub(crate) struct Region {
    pub(crate) keys: Keys,
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(super) domain: usize,
    pub(super) access: Access,
    pub(super) is_registered: bool,
    pub(super) ram: Ram,
}

impl Region {
    pub(crate) fn sge(&self, offset: u64, length: u32) -> Sge {
        Sge { address: self.address.wrapping_add(offset), length, lkey: self.keys.lkey }
    }

    pub(crate) fn remote(&self, offset: u64) -> Remote {
        Remote { address: self.address.wrapping_add(offset), rkey: self.keys.rkey }
    }

    pub(crate) fn bytes(&self, offset: u64, length: usize) -> Vec<u8> {
        self.ram.bytes.lock().unwrap()[GUARD.len() + offset as usize..][..length].into()
    }
}

/// Where a range lies within another, by arithmetic that is too wide to overflow.
fn place((start, length): (u64, u64), (outer, outer_length): (u64, u64)) -> Option<Range<u64>> {
    let offset = i128::from(start) - i128::from(outer);
    (offset >= 0 && offset + i128::from(length) <= i128::from(outer_length))
        .then(|| offset as u64..offset as u64 + length)
}

/// What a grant lasts for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Work(u64),
    /// The peer of this queue pair.
    Peer(usize),
}

#[derive(Default)]
pub(super) struct Warden {
    pub(super) regions: Vec<Region>,
    /// Each that has been posted, with its domain and its work request, until it is surely undone.
    pub(super) binds: Vec<(Bind, usize, u64)>,
    grants: Vec<(Holder, Touch)>,
    touches: Arc<Mutex<Vec<Touch>>>,
}

impl Warden {
    /// For the next region.
    pub(super) fn ram(&self, contents: &[u8]) -> Ram {
        let bytes = Arc::new(Mutex::new([&GUARD, contents, &GUARD].concat()));
        Ram { index: self.regions.len(), bytes, touches: Arc::clone(&self.touches) }
    }

    fn grant(
        &mut self,
        holder: Holder,
        (key, domain): (u32, usize),
        range: (u64, u64),
        rights: Access,
        writes: bool,
    ) {
        let suits = |region: &Region| {
            region.is_registered
                && region.keys.lkey.0 == key
                && region.domain == domain
                && region.access.contains(rights)
        };
        let found = self.regions.iter().enumerate().filter(|(_, region)| suits(region));
        let touches = found.filter_map(|(index, region)| {
            Some(Touch {
                region: index,
                range: place(range, (region.address, region.length))?,
                writes,
            })
        });
        self.grants.extend(touches.map(|touch| (holder, touch)));
    }

    /// A receive is filled packet by packet, so the part of a buffer that is within its region counts.
    pub(super) fn grant_buffers(&mut self, id: u64, sges: &[Sge], domain: usize, writes: bool) {
        for sge in sges {
            let region = self.regions.iter().find(|region| region.keys.lkey == sge.lkey);
            let (first, end) =
                region.map_or((0, 0), |region| (region.address, region.address + region.length));
            let (start, end) =
                (sge.address.max(first), sge.address.saturating_add(sge.length.into()).min(end));
            let rights = if writes { Access::LOCAL_WRITE } else { Access::empty() };
            self.grant(
                Holder::Work(id),
                (sge.lkey.0, domain),
                (start, end.saturating_sub(start)),
                rights,
                writes,
            );
        }
    }

    /// `allowed` are the rights of the queue pair that the packet is for.
    pub(super) fn grant_packet(
        &mut self,
        headers: &Headers,
        pair: usize,
        domain: usize,
        allowed: Access,
    ) {
        let Some((_, operation)) = headers.bth.opcode.split() else { return };
        let (right, (Rkey(key), address, length)) =
            match (operation.kind(), headers.reth, headers.atomic) {
                (Kind::Read, Some(reth), _) => {
                    (Access::REMOTE_READ, (reth.rkey, reth.address, reth.length))
                }
                (Kind::Write | Kind::AtomicWrite, Some(reth), _) => {
                    (Access::REMOTE_WRITE, (reth.rkey, reth.address, reth.length))
                }
                (Kind::Atomic, _, Some(atomic)) => {
                    (Access::REMOTE_ATOMIC, (atomic.rkey, atomic.address, 8))
                }
                _ => return,
            };
        let (holder, writes, length) =
            (Holder::Peer(pair), right != Access::REMOTE_READ, u64::from(length));
        if !allowed.contains(right) {
            return;
        }
        self.grant(holder, (key, domain), (address, length), right, writes);
        for (bind, ..) in self.binds.clone().into_iter().filter(|&(bind, own, _)| {
            (bind.rkey.0, own) == (key, domain) && bind.access.contains(right)
        }) {
            let rights =
                Access::MW_BIND | if writes { Access::LOCAL_WRITE } else { Access::empty() };
            let window = (if bind.zero_based { 0 } else { bind.address }, bind.length);
            if let Some(range) = place((address, length), window) {
                self.grant(
                    holder,
                    (bind.region.0, domain),
                    (bind.address.wrapping_add(range.start), length),
                    rights,
                    writes,
                );
            }
        }
    }

    pub(super) fn revoke(&mut self, holder: Holder) {
        self.grants.retain(|&(own, _)| own != holder);
    }

    /// Judges what has been touched since the last time, for which `may` names the possible holders.
    pub(super) fn audit(&self, may: impl Fn(Holder) -> bool) {
        for touch in self.touches.lock().unwrap().drain(..).filter(|touch| !touch.range.is_empty())
        {
            let covers = |&(holder, ref grant): &(Holder, Touch)| {
                let is_within =
                    grant.range.start <= touch.range.start && touch.range.end <= grant.range.end;
                (grant.region, grant.writes) == (touch.region, touch.writes)
                    && is_within
                    && may(holder)
            };
            assert!(
                self.regions[touch.region].is_registered && self.grants.iter().any(covers),
                "nothing allows {touch:?}"
            );
        }
    }

    pub(super) fn check_guards(&self) {
        for bytes in self.regions.iter().map(|region| region.ram.bytes.lock().unwrap()) {
            assert!(bytes.starts_with(&GUARD) && bytes.ends_with(&GUARD), "a guard is overwritten");
        }
    }
}
