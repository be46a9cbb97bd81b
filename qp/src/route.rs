//! Where packets go.

use std::net::Ipv4Addr;

use softrnic_packet::{Gid, Grh, Qkey, Qpn};

use crate::Error;
use crate::error::{require, within};

const MAX_FLOW_LABEL: u32 = 0xf_ffff;

/// The way to a peer: `ibv_ah_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The peer's address.
    pub gid: Gid,
    /// DSCP over the two ECN bits.
    pub traffic_class: u8,
    /// The TTL, from 1.
    pub hop_limit: u8,
    /// 20 bits that decide the UDP source port. 0 asks for one that follows from the two QPNs.
    pub flow_label: u32,
    /// From 0 to 15. Its low three bits are the priority of the packets.
    pub service_level: u8,
}

impl Route {
    /// Best effort, over at most 64 hops.
    pub const fn to(gid: Gid) -> Self {
        Self { gid, traffic_class: 0, hop_limit: 64, flow_label: 0, service_level: 0 }
    }

    /// The way back to the sender of a datagram, from the 40 bytes that open its receive buffer.
    pub fn reply_to(grh: &[u8; Grh::LEN]) -> Self {
        let is_ipv6 = grh[0] >> 4 == 6;
        let (gid, traffic_class) = if is_ipv6 {
            (Gid(std::array::from_fn(|index| grh[8 + index])), grh[0] << 4 | grh[1] >> 4)
        } else {
            (Ipv4Addr::new(grh[32], grh[33], grh[34], grh[35]).into(), grh[21])
        };
        // The ECN bits tell of the way here, not the way back.
        Self { traffic_class: traffic_class & !3, ..Self::to(gid) }
    }

    /// The UDP source port, as Linux makes it, so that both directions take one path.
    #[doc(hidden)]
    pub const fn source_port(&self) -> u16 {
        0xc000 | (self.flow_label & 0x3fff ^ self.flow_label >> 14) as u16
    }

    /// This route as two queue pairs use it.
    pub(crate) fn between(self, one: Qpn, other: Qpn) -> Self {
        let product = u64::from(one.get()) * u64::from(other.get());
        let folded = product ^ product >> 20;
        let derived = (folded ^ folded >> 40) as u32 & MAX_FLOW_LABEL;
        Self { flow_label: if self.flow_label == 0 { derived } else { self.flow_label }, ..self }
    }

    /// The priority that its service level stands for.
    #[doc(hidden)]
    pub const fn priority(&self) -> u8 {
        self.service_level & 7
    }

    /// For a connection, which has one peer.
    pub(crate) fn check(&self, local: Gid) -> Result<(), Error> {
        require(!self.gid.is_multicast(), Error::Unreachable { local, remote: self.gid })?;
        self.check_for_datagrams(local)
    }

    pub(crate) fn check_for_datagrams(&self, local: Gid) -> Result<(), Error> {
        let suits = !self.gid.ip().is_unspecified() && self.gid.is_ipv4() == local.is_ipv4();
        require(suits, Error::Unreachable { local, remote: self.gid })?;
        within("service_level", self.service_level, 0..=15)?;
        within("flow_label", self.flow_label, 0..=MAX_FLOW_LABEL)?;
        within("hop_limit", self.hop_limit, 1..=u8::MAX)
    }
}

/// Names an address handle within its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AhId(pub u64);

/// Where one datagram goes. `AddressHandle::destination` makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The address handle that holds the route.
    #[doc(hidden)]
    pub ah: AhId,
    /// The receiving queue pair.
    pub qpn: Qpn,
    /// Its Q_Key. With the top bit set, the sending queue pair's own is used.
    pub qkey: Qkey,
}
