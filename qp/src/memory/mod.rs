//! Registered memory: what is behind it, its rights and its keys.

mod access_check;
mod region;
mod window;

use std::ops::Range;
use std::sync::Arc;

use softrnic_packet::Rkey;

pub(crate) use self::access_check::{AccessCheck, CheckedRange};
pub(crate) use self::region::Regions;
pub use self::window::{Bind, WindowType};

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
    /// A way for a link to send straight from these bytes, with no copy.
    fn zero_copy_source(&self) -> Option<&Arc<dyn ZeroCopySource>> {
        None
    }
}

/// Memory that a link can read after the engine has built a packet's headers.
pub trait ZeroCopySource: Send + Sync {
    /// Copies out the bytes at `offset`.
    fn copy(&self, offset: usize, into: &mut [u8]);
    /// Calls `act` with all the bytes, and keeps them from changing meanwhile. Memory that
    /// others can write at any time does not call it, and can only be copied.
    fn with_bytes(&self, _act: &mut dyn FnMut(&[u8])) {}
}

/// A payload that has passed the access check, and has been left where it is.
pub struct ZeroCopyRef<'a> {
    /// Whose it is.
    pub source: &'a Arc<dyn ZeroCopySource>,
    /// Which of the source's bytes.
    pub range: Range<usize>,
}

impl ZeroCopyRef<'_> {
    /// Below this, a copy costs less than the bookkeeping.
    pub const LEAST: usize = 1024;

    /// Copies the payload after all.
    pub fn copy_to(&self, payload: &mut [u8]) {
        self.source.copy(self.range.start, payload);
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
        /// Memory windows may be bound to it.
        const MW_BIND = 16;
    }
}

impl Access {
    const fn lets_peer_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC))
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
