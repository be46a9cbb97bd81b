//! Memory regions.

use std::fmt;
use std::ops::{Bound, RangeBounds};

use softrnic_qp::Memory;

use crate::backend::{Owned, Registered};
use crate::{Access, Error, Lkey, ProtectionDomain, Remote, Rkey, Sge};

/// Registered memory: `ibv_mr`, together with its buffer.
///
/// A peer may write at any moment, so the bytes are copied in and out and never borrowed. Dropping
/// the region under a transfer is safe: that work fails, with `LOC_PROT_ERR` or `REM_ACCESS_ERR`.
///
/// ```
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// let region = pd.register(4096, Access::LOCAL_WRITE | Access::REMOTE_READ)?;
/// region.write(100, b"hello")?;
/// assert_eq!(region.to_vec(100..105)?, b"hello");
///
/// // A work request names the bytes by an SGE, and a peer by address and key.
/// assert_eq!(region.sge(100..105).address, region.remote().offset(100).address);
/// assert!(region.write(4095, b"too long").is_err());
/// # Ok::<(), Error>(())
/// ```
pub struct MemoryRegion {
    // Fields drop in this order: the registration ends before the memory is freed.
    registration: Owned<Lkey>,
    memory: Box<dyn Memory + Sync>,
    _domain: ProtectionDomain,
    address: u64,
    length: usize,
    rkey: Rkey,
}

impl MemoryRegion {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        address: Option<u64>,
        length: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let backend = &domain.0.backend;
        let Registered { address, keys, memory } =
            backend.register(domain.0.id, address, length, access)?;
        let registration = Owned::new(backend, keys.lkey, |backend, key| backend.deregister(key));
        Ok(Self { registration, memory, _domain: domain.clone(), address, length, rkey: keys.rkey })
    }

    /// `ibv_rereg_mr`: gives it another domain, address or rights. Its bytes and keys stay.
    pub fn reregister(
        &mut self,
        domain: &ProtectionDomain,
        address: u64,
        access: Access,
    ) -> Result<(), Error> {
        self.registration.backend.reregister(self.registration.id, domain.0.id, address, access)?;
        self._domain = domain.clone();
        self.address = address;
        Ok(())
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// What a peer needs to reach the first byte: its address, page-aligned by default, and the
    /// key.
    pub fn remote(&self) -> Remote {
        Remote { address: self.address, rkey: self.rkey }
    }

    /// A range of the region, for a work request. A range that does not lie within the region makes
    /// that request fail.
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Sge {
        let (offset, length) = self.resolve(range);
        let address = self.address.saturating_add(offset as u64);
        Sge { address, length: length.try_into().unwrap_or(u32::MAX), lkey: self.registration.id }
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.check(offset, into.len()).map(|()| self.memory.read(offset, into))
    }

    /// Copies in `bytes` at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.check(offset, bytes.len()).map(|()| self.memory.write(offset, bytes))
    }

    /// A copy of a range.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>, Error> {
        let (offset, length) = self.resolve(range);
        self.check(offset, length)?;
        let mut bytes = vec![0; length];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    /// The native-endian word at `offset`: the target or the result of an atomic.
    pub fn read_u64(&self, offset: usize) -> Result<u64, Error> {
        let mut word = [0; 8];
        self.read(offset, &mut word).map(|()| u64::from_ne_bytes(word))
    }

    /// The offset and length. A range that ends before it starts gets a length that nothing takes.
    pub(crate) fn resolve(&self, range: impl RangeBounds<usize>) -> (usize, usize) {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.length,
        };
        (start, end.checked_sub(start).unwrap_or(usize::MAX))
    }

    fn check(&self, offset: usize, length: usize) -> Result<(), Error> {
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.length);
        fits.then_some(()).ok_or(Error::OutOfBounds { offset, length, size: self.length })
    }
}

impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion")
            .field("remote", &self.remote())
            .field("len", &self.length)
            .finish()
    }
}
