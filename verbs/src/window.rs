//! Memory windows.

use std::ops::RangeBounds;

use crate::backend::Owned;
use crate::{Access, Bind, Error, MemoryRegion, ProtectionDomain, Rkey, WindowType};

/// A key for part of a region, which work requests give out and take back: `ibv_mw`.
///
/// Dropping the window, or the region that it is bound to, closes it.
#[derive(Debug)]
pub struct MemoryWindow {
    _handle: Owned<Rkey>,
    _domain: ProtectionDomain,
    latest: Rkey,
}

impl MemoryWindow {
    pub(crate) fn new(domain: &ProtectionDomain, kind: WindowType) -> Result<Self, Error> {
        let backend = &domain.0.backend;
        let latest = backend.create_window(domain.0.id, kind)?;
        let _handle = Owned::new(backend, latest, |backend, rkey| backend.destroy_window(rkey));
        Ok(Self { _handle, _domain: domain.clone(), latest })
    }

    /// Describes a bind to `range` of `region` under the window's next key, for
    /// [`SendRequest::bind`](crate::SendRequest::bind). [`Bind::remote`] is for the peer.
    pub fn next_bind(
        &mut self,
        region: &MemoryRegion,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Bind {
        self.latest = Rkey(self.latest.0 & !0xff | self.latest.0.wrapping_add(1) & 0xff);
        let (sge, (_, length)) =
            (region.sge((range.start_bound(), range.end_bound())), region.resolve(range));
        Bind::new(self.latest, sge.lkey, sge.address, length as u64, access)
    }
}
