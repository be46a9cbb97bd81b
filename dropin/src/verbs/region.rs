//! Regions of the program's own memory.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use parking_lot::Mutex;
use softrnic_qp::{DomainId, Memory, ZeroCopySource};
use softrnic_verbs::abi::*;
use softrnic_verbs::{Access, Lkey};

use super::domain::Pd;
use super::events::Key;
use crate::edge::{
    Failure, Handle, Outcome, get, invalid, or_errno, or_minus_one, or_null, require, set,
    unsupported,
};

pub(super) type Mr = Handle<ibv_mr, Region>;

pub(super) struct Region {
    terms: Mutex<Terms>,
    /// Device memory stays for as long as it is registered.
    backing: Option<Arc<[AtomicU64]>>,
}

#[derive(Clone, Copy)]
struct Terms {
    /// The region's address for peers.
    iova: u64,
    access: Access,
    /// The C structure's `pd` may be a parent domain that is gone.
    domain: DomainId,
}

/// The program and its peers change it at any time, as under a NIC. So it is only ever copied
/// through pointers, and no reference to it is made.
#[derive(Clone, Copy)]
pub(super) struct Foreign {
    pub(super) start: *mut u8,
    pub(super) length: usize,
}

// SAFETY: the program has given the memory to the device, on whichever thread that runs.
unsafe impl Send for Foreign {}

// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl ZeroCopySource for Foreign {
    fn copy(&self, offset: usize, into: &mut [u8]) {
        assert!(offset <= self.length && into.len() <= self.length - offset);
        // SAFETY: the range is within the region, which the program keeps mapped while it is
        // registered. A reference is dropped before the device's lock is let go.
        unsafe { self.start.add(offset).copy_to(into.as_mut_ptr(), into.len()) };
    }
}

struct Registered {
    memory: Foreign,
    /// The same again, under the type that a link keeps.
    source: Arc<dyn ZeroCopySource>,
}

impl Memory for Registered {
    fn size(&self) -> usize {
        self.memory.length
    }

    fn zero_copy_source(&self) -> Option<&Arc<dyn ZeroCopySource>> {
        Some(&self.source)
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        self.memory.copy(offset, into);
    }

    /// Programs spin on a message's last byte, so that comes last.
    fn write(&self, offset: usize, bytes: &[u8]) {
        let Some((&last, rest)) = bytes.split_last() else { return };
        // SAFETY: the engine has checked the range, and the program keeps it mapped while it is
        // registered.
        unsafe {
            self.memory.start.add(offset).copy_from(rest.as_ptr(), rest.len());
            AtomicU8::from_ptr(self.memory.start.add(offset + rest.len()))
                .store(last, Ordering::Release);
        }
    }

    fn update(&self, offset: usize, change: &dyn Fn(u64) -> u64) -> u64 {
        let word = self.memory.start.wrapping_add(offset).cast::<u64>();
        // SAFETY: as for `write`. A word that is aligned only by its IOVA has the device's lock
        // alone.
        unsafe {
            if word.is_aligned() {
                return AtomicU64::from_ptr(word).update(
                    Ordering::SeqCst,
                    Ordering::SeqCst,
                    change,
                );
            }
            let original = word.read_unaligned();
            word.write_unaligned(change(original));
            original
        }
    }
}

impl Foreign {
    fn into_memory(self) -> Box<dyn Memory> {
        Box::new(Registered { memory: self, source: Arc::new(self) })
    }

    /// Does what pinning would: brings the pages in, and finds those that cannot be used.
    fn check(self, access: Access) -> Outcome<Self> {
        let (first, length) = self.pages().ok_or(invalid("the region is too long"))?;
        let is_written = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        let advice = if is_written { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        // SAFETY: neither call changes a byte.
        let result = unsafe {
            match self.length {
                0 => 0,
                _ if can_populate() => libc::madvise(first, length, advice),
                _ => libc::msync(first, length, libc::MS_ASYNC),
            }
        };
        let unusable =
            Failure::Plain(libc::EFAULT, "that memory is not mapped, or not with those rights");
        require(result == 0, unusable)?;
        Ok(self)
    }

    /// The start of its first page, and the length from there.
    fn pages(self) -> Option<(*mut c_void, usize)> {
        // SAFETY: it only asks.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let first = self.start.map_addr(|address| address / page * page).cast();
        Some((first, self.length.checked_add(self.start.addr() % page)?))
    }
}

/// Linux before 5.14 cannot, nor can gVisor, which takes any advice for an empty range. So this
/// tries it on a page of the stack.
fn can_populate() -> bool {
    let mut byte = 0;
    Foreign { start: &raw mut byte, length: 1 }.pages().is_some_and(|(first, length)| {
        // SAFETY: the advice changes no byte.
        unsafe { libc::madvise(first, length, libc::MADV_POPULATE_READ) == 0 }
    })
}

fn read_access(flags: u32) -> Outcome<Access> {
    require(flags & IBV_ACCESS_ON_DEMAND == 0, unsupported("there is no paging on demand"))?;
    let hints = IBV_ACCESS_HUGETLB | IBV_ACCESS_ZERO_BASED | !(IBV_ACCESS_OPTIONAL_FIRST - 1);
    Access::from_bits(flags & !hints).ok_or(invalid("an access flag is unknown"))
}

pub(super) fn register(
    pd: &Pd,
    memory: Foreign,
    iova: u64,
    flags: u32,
    backing: Option<Arc<[AtomicU64]>>,
) -> Outcome<*mut Mr> {
    let access = read_access(flags)?;
    let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
    let checked = memory.check(access)?.into_memory();
    let events = pd.events()?;
    let keys =
        pd.host.device.with_engine(|engine| engine.register(pd.id(), iova, checked, access))?;
    let region = ibv_mr {
        context: get!(pd, context),
        pd: pd.pointer(),
        addr: if backing.is_some() { std::ptr::null_mut() } else { memory.start.cast() },
        length: memory.length,
        handle: keys.lkey.0,
        lkey: keys.lkey.0,
        rkey: keys.rkey.0,
    };
    let terms = Mutex::new(Terms { iova, access, domain: pd.id() });
    let mr = Handle::new(pd.host, region, Region { terms, backing }).share();
    Ok(pd.host.objects.add(Key::Region(keys.lkey), mr, Arc::default(), &events, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Option<&Pd>,
    start: *mut u8,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut Mr {
    or_null(|| register(Pd::live(pd)?, Foreign { start, length }, iova, flags, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: Option<&Pd>,
    start: *mut u8,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut Mr {
    // SAFETY: the caller's word.
    unsafe { ibv_reg_mr_iova2(pd, start, length, iova, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: Option<&Pd>,
    start: *mut u8,
    length: usize,
    flags: u32,
) -> *mut Mr {
    or_null(|| register(Pd::live(pd)?, Foreign { start, length }, start.addr() as u64, flags, None))
}

/// A failure is always -1, which says that the region is as it was.
#[unsafe(no_mangle)]
extern "C" fn ibv_rereg_mr(
    mr: Option<&Mr>,
    what: u32,
    pd: Option<&Pd>,
    start: *mut u8,
    length: usize,
    flags: u32,
) -> c_int {
    or_minus_one(|| {
        let mr = Mr::live(mr)?;
        let changes = |bit| what & bit != 0;
        require((1..8).contains(&what), invalid("it is not known what to change"))?;
        require(mr.backing.is_none(), unsupported("device memory cannot be registered anew"))?;
        let mut terms = mr.terms.lock();
        let mut memory = Foreign { start: get!(mr, addr).cast(), length: get!(mr, length) };
        let Terms { mut iova, mut access, mut domain } = *terms;
        let mut owner = get!(mr, pd);
        if changes(IBV_REREG_MR_CHANGE_TRANSLATION) {
            memory = Foreign { start, length };
            iova = start.addr() as u64;
        }
        if changes(IBV_REREG_MR_CHANGE_ACCESS) {
            access = read_access(flags)?;
        }
        if changes(IBV_REREG_MR_CHANGE_PD) {
            (domain, owner) = Pd::live(pd).map(|pd| (pd.id(), pd.pointer()))?;
        }
        let checked = memory.check(access)?.into_memory();
        mr.host.device.with_engine(|engine| {
            engine.reregister(Lkey(get!(mr, lkey)), domain, iova, Some(checked), access)
        })?;
        *terms = Terms { iova, access, domain };
        set!(mr, pd = owner);
        set!(mr, addr = memory.start.cast());
        set!(mr, length = memory.length);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut Mr) -> c_int {
    let end = |mr: &Mr| {
        // A program may have spoilt `lkey` on purpose.
        let lkey = Lkey(get!(mr, handle));
        mr.host
            .device
            .with_engine(|engine| engine.deregister(lkey))
            .map_err(|_| Failure::Plain(libc::EBUSY, "a memory window is bound to the region"))?;
        mr.host.objects.remove(Key::Region(lkey), mr);
        Ok(())
    };
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Mr::destroy(mr, end) })
}
