//! The top byte of queue pair numbers, by which the devices on one address are told apart.

use softrnic_packet::Qpn;
use softrnic_packet::cm::CommId;

/// The top byte of every queue pair number and connection name that one device gives out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpnPrefix(pub u8);

impl QpnPrefix {
    /// Any but 0 and 255, which hold the reserved numbers 0, 1 and 0xffffff.
    pub fn pick(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed).u8(1..u8::MAX))
    }

    /// That of a queue pair number.
    pub const fn of(qpn: Qpn) -> Self {
        Self((qpn.get() >> 16) as u8)
    }

    pub(crate) const fn qpn(self, index: u16) -> Qpn {
        Qpn::new((self.0 as u32) << 16 | index as u32)
    }

    pub(crate) const fn comm_id(self, random: u32) -> CommId {
        CommId((self.0 as u32) << 24 | random >> 8)
    }
}
