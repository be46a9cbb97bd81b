//! Device memory, which here is the library's own.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use softrnic_verbs::abi::*;

use super::device::Context;
use super::domain::Pd;
use super::region::{Foreign, Mr, register};
use crate::edge::{Failure, Handle, Outcome, given, invalid, or_errno, or_null, require};
use crate::host::Host;

/// Of one piece. NICs have as much in all.
pub(super) const LARGEST: usize = 256 << 10;

type Dm = Handle<ibv_dm, Piece>;

pub(super) struct Piece {
    words: Arc<[AtomicU64]>,
    length: usize,
}

impl Piece {
    /// A NIC copies only whole words, so a program that passes here passes there too.
    fn words(&self, offset: u64, length: usize) -> Outcome<Foreign> {
        require(
            (offset | length as u64).is_multiple_of(4),
            invalid("device memory is copied in words of 4 bytes"),
        )?;
        self.range(offset, length)
    }

    fn range(&self, offset: u64, length: usize) -> Outcome<Foreign> {
        let fits = offset.checked_add(length as u64).is_some_and(|end| end <= self.length as u64);
        require(fits, Failure::Plain(libc::EFAULT, "that range is not within the device memory"))?;
        Ok(Foreign {
            start: self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset as usize),
            length,
        })
    }
}

pub(super) extern "C" fn alloc_dm(
    context: Option<&Context>,
    asked: Option<&ibv_alloc_dm_attr>,
) -> *mut Dm {
    or_null(|| {
        let context = given(context)?;
        let &ibv_alloc_dm_attr { length, comp_mask, .. } = given(asked)?;
        require(
            (1..=LARGEST).contains(&length) && comp_mask == 0,
            invalid("device memory has from 1 byte to 256 KiB, and no comp_mask"),
        )?;
        let dm = ibv_dm {
            context: context.pointer(),
            memcpy_to_dm: copy_in as Call,
            memcpy_from_dm: copy_out as Call,
            ..Default::default()
        };
        let words = std::iter::repeat_with(AtomicU64::default).take(length.div_ceil(8)).collect();
        // A child may do this on a context of its parent's, which has no part in it.
        Ok(Handle::new(Host::get()?, dm, Piece { words, length }).share())
    })
}

pub(super) unsafe extern "C" fn free_dm(dm: *mut Dm) -> c_int {
    let in_use = Failure::Plain(libc::EBUSY, "it is still registered");
    // SAFETY: the caller's word.
    or_errno(|| unsafe { Dm::destroy(dm, |dm| require(Arc::strong_count(&dm.words) == 1, in_use)) })
}

unsafe extern "C" fn copy_in(
    dm: Option<&Dm>,
    offset: u64,
    from: *const u8,
    length: usize,
) -> c_int {
    or_errno(|| {
        let range = Dm::live(dm)?.words(offset, length)?;
        // SAFETY: the caller's word for its own end.
        unsafe { range.start.copy_from(from, length) };
        Ok(())
    })
}

unsafe extern "C" fn copy_out(to: *mut u8, dm: Option<&Dm>, offset: u64, length: usize) -> c_int {
    or_errno(|| {
        let range = Dm::live(dm)?.words(offset, length)?;
        // SAFETY: the caller's word for its own end.
        unsafe { range.start.copy_to(to, length) };
        Ok(())
    })
}

pub(super) extern "C" fn reg_dm_mr(
    pd: Option<&Pd>,
    dm: Option<&Dm>,
    offset: u64,
    length: usize,
    flags: u32,
) -> *mut Mr {
    or_null(|| {
        let dm = Dm::live(dm)?;
        require(
            flags & IBV_ACCESS_ZERO_BASED != 0,
            invalid("device memory needs IBV_ACCESS_ZERO_BASED"),
        )?;
        let range = dm
            .range(offset, length)
            .map_err(|_| invalid("that range is not within the device memory"))?;
        register(Pd::live(pd)?, range, 0, flags, Some(Arc::clone(&dm.words)))
    })
}
