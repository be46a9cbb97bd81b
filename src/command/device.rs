//! The options that every command with a device takes.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::value_parser;
use softrnic::{DeviceOptions, Faults, Mtu};

use crate::values;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArguments {
    /// The local IPv4 or IPv6 address [default: on loopback]
    #[arg(long, env = "SOFTRNIC_ADDR", value_name = "IP")]
    pub addr: Option<IpAddr>,

    /// How packets reach the wire
    #[arg(long, env = "SOFTRNIC_LINK", default_value = "udp", ignore_case = true)]
    link: Link,

    /// The network interface; without --addr, its first address is taken
    #[arg(long, env = "SOFTRNIC_IFACE", value_name = "NAME")]
    iface: Option<String>,

    /// The path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(long, short, env = "SOFTRNIC_MTU", value_name = "BYTES", value_parser = values::mtu)]
    pub mtu: Option<Mtu>,

    /// Write every packet to a capture file
    #[arg(long, env = "SOFTRNIC_PCAP", value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Faults for both directions, as in loss=1%,dup=0.1%,reorder=1%,corrupt=0.1%,delay=50us
    #[arg(long, env = "SOFTRNIC_FAULT", value_name = "LIST")]
    fault: Option<Faults>,

    /// Decides which packets the faults hit
    #[arg(long, env = "SOFTRNIC_SEED", value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Another UDP port than RoCEv2's 4791, the same at both ends
    #[arg(long, env = "SOFTRNIC_UDP_PORT", value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub udp_port: Option<u16>,

    /// The socket buffer to ask for; the send window follows what is granted
    #[arg(long, env = "SOFTRNIC_SOCKET_BUFFER", value_name = "SIZE", default_value = "4M", value_parser = values::size)]
    socket_buffer: u32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Link {
    Udp,
}

impl DeviceArguments {
    /// `fallback` is the address to take if the user has named neither one nor an interface.
    pub fn options(&self, fallback: Option<IpAddr>) -> DeviceOptions {
        let Link::Udp = self.link;
        let mut options =
            DeviceOptions::default().faults(self.fault.unwrap_or_default(), self.seed);
        let link = &mut options.link;
        link.addr = self.addr.or(fallback.filter(|_| self.iface.is_none()));
        link.iface.clone_from(&self.iface);
        link.pcap.clone_from(&self.pcap);
        link.mtu = self.mtu;
        link.udp_port = self.udp_port.unwrap_or(link.udp_port);
        link.socket_buffer = self.socket_buffer;
        options
    }
}
