//! How to open a link.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use softrnic_packet::{Mac, Mtu, ROCE_V2_PORT};

use crate::{Error, Faults, interface};

/// How packets reach the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Shared memory to the same user's devices on this host, and UDP to all others.
    #[default]
    Auto,
    /// A UDP socket. The kernel writes the outer headers, and no privilege is needed.
    Udp,
    /// Whole frames, through a packet socket.
    Raw,
    /// Whole frames, through AF_XDP.
    Xdp,
    /// Whole frames, as a host on the far side of a tap interface.
    Tap,
    /// Rings in shared memory, between one user's processes on one host.
    Shm,
    /// None of ours: the machine's own device sends the packets. A port may say so, but it cannot
    /// be asked for.
    System,
}

impl Kind {
    /// Whether it writes whole Ethernet frames.
    #[doc(hidden)]
    pub const fn has_frames(self) -> bool {
        matches!(self, Self::Raw | Self::Xdp | Self::Tap)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Where the `xdp` link's program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// In the driver.
    Native,
    /// In the kernel's common code, with any driver.
    Generic,
}

/// How to open a link. The default takes a free address on loopback.
///
/// Start from the default, and set fields. Their values are checked when the device is opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Which link.
    pub kind: Kind,
    /// The local address. On `auto`, `udp` and `shm`, one user's devices may share it. A frame link with an
    /// `iface` may own one that the kernel lacks.
    pub addr: Option<IpAddr>,
    /// The network interface. Without an address, its first one is taken, IPv4 before IPv6.
    pub iface: Option<String>,
    /// The largest path MTU. The default is the largest that the interface carries.
    pub mtu: Option<Mtu>,
    /// The UDP port, here and at every peer. Only softrnic talks on another than 4791.
    pub udp_port: u16,
    /// The socket buffer to ask the kernel for, and the shared memory that the rings to all
    /// peers take together, in bytes. The largest window follows it. The default is 4 MiB.
    pub socket_buffer: u32,
    /// Where to write a capture of every packet.
    pub pcap: Option<PathBuf>,
    /// What to do to packets, in both directions.
    pub faults: Faults,
    /// Decides which packets the faults hit. The default is 1.
    pub seed: u64,
    /// The DSCP of every packet but CNPs, up to 63, in place of its route's.
    pub dscp: Option<u8>,
    /// The two ECN bits of every packet, in place of its route's.
    pub ecn: Option<u8>,
    /// The hop limit of every packet, in place of its route's.
    pub hop_limit: Option<u8>,
    /// For an owned address: its prefix length. The default is the interface's, or 24 or 64.
    pub prefix: Option<u8>,
    /// For an owned address: the router to other networks. Without one, every peer is a neighbour.
    pub gateway: Option<IpAddr>,
    /// For an owned address: its MAC address. The default is made from the IP address.
    pub mac: Option<Mac>,
    /// For an owned address: the VLAN, up to 4094.
    pub vlan: Option<u16>,
    /// On a frame link: the priority in a VLAN tag, up to 7, in place of the service level's.
    pub priority: Option<u8>,
    /// On a frame link: RoCEv1 in place of RoCEv2.
    pub roce_v1: bool,
    /// On `xdp`: the mode. The default is native if the driver can.
    pub xdp_mode: Option<XdpMode>,
}

impl Options {
    /// Refuses values out of range, and options that this link would have to ignore.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let address = self.addr.map(|address| address.to_canonical());
        let is_of_frames =
            self.for_owned_address().is_some() || self.priority.is_some() || self.roce_v1;
        let bits = if address.is_some_and(|address| address.is_ipv6()) { 128 } else { 32 };
        let is_bad_gateway = |gateway: IpAddr| {
            !interface::is_unicast(gateway)
                || address.is_some_and(|own| own.is_ipv4() != gateway.is_ipv4() || own == gateway)
        };
        let mistakes = [
            (self.dscp > Some(63), "a DSCP is from 0 to 63 (--dscp)"),
            (self.ecn > Some(3), "the ECN bits are from 0 to 3 (--ecn)"),
            (self.hop_limit == Some(0), "a hop limit is from 1 to 255 (--hop-limit)"),
            (self.vlan > Some(4094), "a VLAN is from 0 to 4094 (--vlan)"),
            (self.priority > Some(7), "a priority is from 0 to 7 (--priority)"),
            (self.prefix > Some(bits), "the prefix is longer than the address (--addr)"),
            (self.udp_port == 0, "port 0 cannot be agreed on with a peer (--udp-port)"),
            (
                self.mac.is_some_and(|mac| mac.0[0] & 1 == 1 || mac == Mac::default()),
                "a MAC address that is zero or a group's cannot be a host's (--mac)",
            ),
            (
                self.gateway.is_some_and(is_bad_gateway),
                "the gateway must be another host, of the address's IP version (--gateway)",
            ),
            (
                !self.kind.has_frames() && is_of_frames,
                "--gateway, --mac, --vlan, --priority and --roce 1 need --link raw, xdp or tap",
            ),
            (self.kind != Kind::Xdp && self.xdp_mode.is_some(), "--xdp-mode needs --link xdp"),
            (
                self.roce_v1 && self.gateway.is_some(),
                "RoCEv1 has no IP header, and cannot cross a router (--gateway)",
            ),
        ];
        match mistakes.into_iter().find(|(is_made, _)| *is_made) {
            Some((_, message)) => Err(Error::Options(message.into())),
            None => Ok(()),
        }
    }

    /// The first option that is set and makes sense only for an address that the link owns.
    pub(crate) fn for_owned_address(&self) -> Option<&'static str> {
        let given = [
            ("--gateway", self.gateway.is_some()),
            ("--mac", self.mac.is_some()),
            ("--vlan", self.vlan > Some(0)),
        ];
        given.into_iter().find(|(_, is_given)| *is_given).map(|(name, _)| name)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            kind: Kind::default(),
            addr: None,
            iface: None,
            mtu: None,
            udp_port: ROCE_V2_PORT,
            socket_buffer: 4 << 20,
            pcap: None,
            faults: Faults::default(),
            seed: 1,
            dscp: None,
            ecn: None,
            hop_limit: None,
            prefix: None,
            gateway: None,
            mac: None,
            vlan: None,
            priority: None,
            roce_v1: false,
            xdp_mode: None,
        }
    }
}
