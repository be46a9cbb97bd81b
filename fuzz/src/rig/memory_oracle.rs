//! The oracle for memory. It works out by itself what may be touched, and hears of all that is.
//!
//! A work request grants its buffers until it completes. A packet grants its own part of the range
//! that its request names, if the key is good at that moment. Every access has to lie within a
//! grant.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use softrnic_packet::{Kind, Packet, Psn, Reth};
use softrnic_qp::{Access, Bind, Keys, Memory, Remote, Sge, ZeroCopySource};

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
    /// The same bytes.
    source: Option<Arc<dyn ZeroCopySource>>,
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

    fn zero_copy_source(&self) -> Option<&Arc<dyn ZeroCopySource>> {
        self.source.as_ref()
    }
}

impl ZeroCopySource for Ram {
    fn copy(&self, offset: usize, into: &mut [u8]) {
        self.read(offset, into);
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
    /// Those that are being received or sent.
    Packets,
}

/// A queue pair, as far as it matters here.
#[derive(Clone, Copy)]
pub(super) struct Responder {
    pub(super) pair: usize,
    pub(super) domain: usize,
    pub(super) allowed: Access,
    pub(super) mtu: u32,
}

/// A bind that has been posted, until it is surely undone.
#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub(super) bind: Bind,
    pub(super) domain: usize,
    pub(super) work: u64,
    /// The one queue pair that may use a window of type 2.
    pub(super) owner: Option<usize>,
}

/// A READ, or the first packet of a WRITE, which later packets go by.
#[derive(Clone, Copy)]
struct Request {
    pair: usize,
    psn: Psn,
    range: Reth,
    right: Access,
}

#[derive(Default)]
pub(super) struct MemoryOracle {
    pub(super) regions: Vec<Region>,
    pub(super) bindings: Vec<Binding>,
    requests: Vec<Request>,
    grants: Vec<(Holder, Touch)>,
    touches: Arc<Mutex<Vec<Touch>>>,
}

impl MemoryOracle {
    /// For the next region.
    pub(super) fn ram(&self, contents: &[u8]) -> Ram {
        let bytes = Arc::new(Mutex::new([&GUARD, contents, &GUARD].concat()));
        let ram = Ram {
            index: self.regions.len(),
            bytes,
            touches: Arc::clone(&self.touches),
            source: None,
        };
        Ram { source: Some(Arc::new(ram.clone())), ..ram }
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

    /// A receive is filled packet by packet, so the part of a buffer within its region counts.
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

    /// For a packet that has arrived, or a READ response that has left.
    pub(super) fn grant_packet(&mut self, packet: &Packet<'_>, at: Responder) {
        let headers = &packet.headers;
        let length = packet.payload.len() as u32;
        let Some((_, operation)) = headers.bth.opcode.split() else { return };
        let word =
            headers.atomic.map(|word| Reth { address: word.address, rkey: word.rkey, length: 8 });
        let right = match operation.kind() {
            Kind::Read | Kind::ReadResponse => Access::REMOTE_READ,
            Kind::Write | Kind::AtomicWrite => Access::REMOTE_WRITE,
            Kind::Atomic => Access::REMOTE_ATOMIC,
            _ => return,
        };
        let Some(range) = headers.reth.or(word) else {
            return self.grant_part(headers.bth.psn, length, right, at);
        };
        if at.allowed.contains(right) {
            self.requests.push(Request { pair: at.pair, psn: headers.bth.psn, range, right });
            if right != Access::REMOTE_READ {
                self.grant_remote(range, right, at);
            }
        }
    }

    /// The part that `psn` stands for, of each request that it could belong to.
    fn grant_part(&mut self, psn: Psn, length: u32, right: Access, at: Responder) {
        let part = |request: &Request| {
            let offset = u64::try_from(psn.since(request.psn)).ok()? * u64::from(at.mtu);
            let is_within = offset + u64::from(length) <= request.range.length.into();
            let address = request.range.address.wrapping_add(offset);
            (is_within && (request.pair, request.right) == (at.pair, right)).then_some(Reth {
                address,
                length,
                ..request.range
            })
        };
        for range in Vec::from_iter(self.requests.iter().filter_map(part)) {
            self.grant_remote(range, right, at);
        }
    }

    fn grant_remote(&mut self, Reth { address, rkey, length }: Reth, right: Access, at: Responder) {
        let writes = right != Access::REMOTE_READ;
        let length = u64::from(length);
        self.grant(Holder::Packets, (rkey.0, at.domain), (address, length), right, writes);
        let opens = |Binding { bind, domain, owner, .. }: &Binding| {
            (bind.rkey, *domain) == (rkey, at.domain)
                && bind.access.contains(right)
                && owner.is_none_or(|owner| owner == at.pair)
        };
        for Binding { bind, .. } in self.bindings.clone().into_iter().filter(opens) {
            let rights =
                Access::MW_BIND | if writes { Access::LOCAL_WRITE } else { Access::empty() };
            let window = (if bind.zero_based { 0 } else { bind.address }, bind.length);
            if let Some(range) = place((address, length), window) {
                let range = (bind.address.wrapping_add(range.start), length);
                self.grant(Holder::Packets, (bind.region.0, at.domain), range, rights, writes);
            }
        }
    }

    /// A queue pair has been reset.
    pub(super) fn forget(&mut self, pair: usize) {
        self.requests.retain(|request| request.pair != pair);
        self.bindings.retain(|binding| binding.owner != Some(pair));
    }

    pub(super) fn revoke(&mut self, holder: Holder) {
        self.grants.retain(|&(own, _)| own != holder);
    }

    /// Judges what has been touched since the last time. `may` names the possible holders.
    pub(super) fn audit(&mut self, may: impl Fn(Holder) -> bool) {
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
        self.revoke(Holder::Packets);
    }

    pub(super) fn check_guards(&self) {
        for bytes in self.regions.iter().map(|region| region.ram.bytes.lock().unwrap()) {
            assert!(bytes.starts_with(&GUARD) && bytes.ends_with(&GUARD), "a guard is overwritten");
        }
    }
}
