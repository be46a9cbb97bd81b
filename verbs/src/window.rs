//! Memory windows.

use std::ops::RangeBounds;

use crate::backend::Owned;
use crate::{Access, Bind, Error, MemoryRegion, ProtectionDomain, Rkey, WindowType};

/// A key for part of a region, which work requests give out and take back: `ibv_mw`.
///
/// Dropping the window, or the region that it is bound to, closes it.
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # connect_pair(&client, &server)?;
/// // The region itself gives a peer no rights.
/// let region = pd.register(4096, Access::LOCAL_WRITE | Access::MW_BIND)?;
/// let mut window = pd.alloc_window(WindowType::Two)?;
/// let bind = window.next_bind(&region, 100..105, Access::REMOTE_WRITE);
/// server.post_send(&SendRequest::bind(bind))?;
/// cq.wait_one(Duration::from_secs(5))?;
///
/// client.post_send(&SendRequest::write(Data::Inline(b"hello"), bind.remote()))?;
/// cq.wait_one(Duration::from_secs(5))?;
/// assert_eq!(region.to_vec(100..105)?, b"hello");
/// # Ok::<(), Error>(())
/// ```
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
        // The upper 24 bits name the window, and the lowest byte counts its binds.
        self.latest = Rkey(self.latest.0 & !0xff | self.latest.0.wrapping_add(1) & 0xff);
        let sge = region.sge((range.start_bound(), range.end_bound()));
        // A window may be longer than an SGE can say.
        let (_, length) = region.resolve(range);
        Bind::new(self.latest, sge.lkey, sge.address, length as u64, access)
    }
}
