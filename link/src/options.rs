//! How to open a link.

use std::net::IpAddr;
use std::path::PathBuf;

use softrnic_packet::{Mtu, ROCE_V2_PORT};

use crate::Faults;

/// How to open a link. The default takes a free address on loopback.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The local address.
    pub addr: Option<IpAddr>,
    /// The network interface. Without an address, its first one is taken, IPv4 before IPv6.
    pub iface: Option<String>,
    /// The largest path MTU. The default is the largest that the interface carries.
    pub mtu: Option<Mtu>,
    /// The UDP port, here and at every peer. Only softrnic talks on another than 4791.
    pub udp_port: u16,
    /// The socket buffer to ask the kernel for, in bytes. The send window follows what it grants.
    pub socket_buffer: u32,
    /// Where to write a capture of every packet.
    pub pcap: Option<PathBuf>,
    /// What to do to packets, in both directions.
    pub faults: Faults,
    /// Decides which packets the faults hit.
    pub seed: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            addr: None,
            iface: None,
            mtu: None,
            udp_port: ROCE_V2_PORT,
            socket_buffer: 4 << 20,
            pcap: None,
            faults: Faults::default(),
            seed: 1,
        }
    }
}
