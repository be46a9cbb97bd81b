//! Memory windows: a key of its own for part of a region, given and taken back by work requests.
//!
//! A window's key has the top bit set. Its upper 24 bits name the window, and each bind sets the
//! rest.

use softrnic_packet::{Qpn, Rkey};

use super::region::Extent;
use super::{Access, DomainId, Lkey, Regions};
use crate::error::require;
use crate::{DropReason, Error, Remote, limits};

const WINDOW: u32 = 1 << 31;

pub(super) const fn is_window(rkey: Rkey) -> bool {
    rkey.0 & WINDOW != 0
}

const fn index(rkey: Rkey) -> u32 {
    rkey.0 >> 8
}

/// How a memory window is bound: `ibv_mw_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WindowType {
    /// It serves the whole domain, and lasts until the next bind. One of no length unbinds it.
    One,
    /// It serves only the queue pair that bound it, and lasts until either end invalidates it.
    Two,
}

/// What a memory window is to open: `ibv_mw_bind_info`, with the window's next key.
/// `MemoryWindow::next_bind` makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bind {
    /// The window's key from now on. Only its lowest byte may differ from the last.
    pub rkey: Rkey,
    /// The region, which needs [`Access::MW_BIND`].
    pub region: Lkey,
    /// The first byte, as the region knows it.
    pub address: u64,
    /// The length in bytes.
    pub length: u64,
    /// What the peer may do. It need not be among the region's own remote rights.
    pub access: Access,
    /// Whether the peer knows the first byte as address 0. Only for type 2.
    pub zero_based: bool,
}

impl Bind {
    /// A window that keeps the region's addresses.
    #[doc(hidden)]
    pub const fn new(rkey: Rkey, region: Lkey, address: u64, length: u64, access: Access) -> Self {
        Self { rkey, region, address, length, access, zero_based: false }
    }

    /// What the peer needs to reach the first byte.
    pub const fn remote(&self) -> Remote {
        Remote { address: if self.zero_based { 0 } else { self.address }, rkey: self.rkey }
    }

    /// The region's address for a range that a peer asks of the window.
    pub(super) fn translate(
        &self,
        address: u64,
        length: u64,
        rights: Access,
    ) -> Result<u64, DropReason> {
        require(self.access.contains(rights), DropReason::NoRights)?;
        let seen = Extent { address: self.remote().address, length: self.length };
        seen.offset_of(address, length).map(|offset| self.address + offset)
    }
}

pub(super) struct Window {
    domain: DomainId,
    kind: WindowType,
    rkey: Rkey,
    bound: Option<(Bind, Qpn)>,
}

impl Window {
    pub(super) fn binding(&self) -> Result<&Bind, DropReason> {
        self.bound.as_ref().map(|(bind, _)| bind).ok_or(DropReason::BadKey)
    }
}

impl Regions {
    pub(crate) fn create_window(
        &mut self,
        domain: DomainId,
        kind: WindowType,
        random: &mut fastrand::Rng,
    ) -> Result<Rkey, Error> {
        let limit = limits::OBJECTS;
        require(self.windows.len() < limit, Error::TooMany { what: "memory windows", limit })?;
        loop {
            let rkey = Rkey(random.u32(WINDOW..));
            if let std::collections::hash_map::Entry::Vacant(place) =
                self.windows.entry(index(rkey))
            {
                place.insert(Window { domain, kind, rkey, bound: None });
                return Ok(rkey);
            }
        }
    }

    pub(crate) fn destroy_window(&mut self, rkey: Rkey) -> Result<DomainId, Error> {
        self.rebind(rkey, None);
        self.windows
            .remove(&index(rkey))
            .map(|window| window.domain)
            .ok_or(Error::NoSuch("memory window"))
    }

    /// The window that has this very key, if `qpn` may use it.
    pub(super) fn window(
        &self,
        rkey: Rkey,
        domain: DomainId,
        qpn: Qpn,
    ) -> Result<&Window, DropReason> {
        let window = self.windows.get(&index(rkey)).filter(|window| window.rkey == rkey);
        let window = window.ok_or(DropReason::BadKey)?;
        let is_anothers =
            window.kind == WindowType::Two && window.bound.is_some_and(|(_, owner)| owner != qpn);
        require(window.domain == domain && !is_anothers, DropReason::WrongDomain).map(|()| window)
    }

    pub(crate) fn bind(
        &mut self,
        bind: Bind,
        domain: DomainId,
        qpn: Qpn,
    ) -> Result<(), DropReason> {
        let window = self.windows.get(&index(bind.rkey)).ok_or(DropReason::BadKey)?;
        require(window.domain == domain, DropReason::WrongDomain)?;
        let suits = match window.kind {
            WindowType::One => !bind.zero_based,
            WindowType::Two => window.bound.is_none() && bind.length > 0,
        };
        require(suits, DropReason::NotAllowed)?;
        if bind.length > 0 {
            self.check_region(&bind, domain)?;
        }
        self.rebind(bind.rkey, (bind.length > 0).then_some((bind, qpn)));
        Ok(())
    }

    fn check_region(&self, bind: &Bind, domain: DomainId) -> Result<(), DropReason> {
        let region = self.regions.get(&bind.region.0).ok_or(DropReason::BadKey)?;
        require(region.domain == domain, DropReason::WrongDomain)?;
        let mut needed = Access::MW_BIND;
        needed.set(Access::LOCAL_WRITE, bind.access.lets_peer_write());
        require(region.access.contains(needed), DropReason::NoRights)?;
        region.extent.offset_of(bind.address, bind.length).map(drop)
    }

    /// Only a window of type 2 can be invalidated.
    pub(crate) fn invalidate(
        &mut self,
        rkey: Rkey,
        domain: DomainId,
        qpn: Qpn,
    ) -> Result<(), DropReason> {
        let kind = self.window(rkey, domain, qpn)?.kind;
        require(kind == WindowType::Two, DropReason::NoRights).map(|()| self.rebind(rkey, None))
    }

    pub(crate) fn unbind_windows(&mut self, region: Lkey) {
        if self.regions.get(&region.0).is_some_and(|region| region.bound_windows > 0) {
            let binds = self.windows.values().filter_map(|window| window.binding().ok());
            let keys: Vec<_> =
                binds.filter(|bind| bind.region == region).map(|bind| bind.rkey).collect();
            for rkey in keys {
                self.rebind(rkey, None);
            }
        }
    }

    /// A type 2 window is for one connection, and must not open to the queue pair's next.
    pub(crate) fn unbind_windows_of(&mut self, qpn: Qpn) {
        let is_its = |window: &&Window| {
            window.kind == WindowType::Two && window.bound.is_some_and(|(_, owner)| owner == qpn)
        };
        let keys: Vec<_> = self.windows.values().filter(is_its).map(|window| window.rkey).collect();
        for rkey in keys {
            self.rebind(rkey, None);
        }
    }

    /// Every change of binding goes through here, so that each region's count follows it.
    fn rebind(&mut self, rkey: Rkey, bound: Option<(Bind, Qpn)>) {
        let Some(window) = self.windows.get_mut(&index(rkey)) else { return };
        window.rkey = rkey;
        if let Some((old, _)) = std::mem::replace(&mut window.bound, bound) {
            self.regions.entry(old.region.0).and_modify(|region| region.bound_windows -= 1);
        }
        if let Some((new, _)) = bound {
            self.regions.entry(new.region.0).and_modify(|region| region.bound_windows += 1);
        }
    }
}
