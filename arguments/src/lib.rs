//! The options that every command with a device takes.

#![allow(missing_docs, reason = "the command's own, which only its help describes")]

pub mod logging;
pub mod values;

use std::net::IpAddr;
use std::path::PathBuf;

use clap::builder::{FalseyValueParser, PathBufValueParser, TypedValueParser};
use clap::value_parser;
use softrnic_verbs::{BackendKind, Congestion, DeviceOptions, Faults, LinkKind, Mac, Mtu, XdpMode};

use softrnic_link::survey;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArguments {
    /// The local IPv4 or IPv6 address. With --iface, a frame link can own one that the kernel lacks [default: on loopback]
    #[arg(long, env = "SOFTRNIC_ADDR", value_name = "IP[/PREFIX]", value_parser = values::address)]
    addr: Option<(IpAddr, Option<u8>)>,

    /// How packets reach the wire
    #[arg(long, env = "SOFTRNIC_LINK", default_value = "auto", ignore_case = true)]
    link: Link,

    /// The network interface; without --addr, its first address is taken
    #[arg(long, env = "SOFTRNIC_IFACE", value_name = "NAME")]
    iface: Option<String>,

    /// The path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(long, short, env = "SOFTRNIC_MTU", value_name = "BYTES", value_parser = values::mtu)]
    pub mtu: Option<Mtu>,

    /// Write every packet to a capture file
    #[arg(long, env = "SOFTRNIC_PCAP", value_name = "FILE", value_parser = PathBufValueParser::new().try_map(values::real_file))]
    pcap: Option<PathBuf>,

    /// Faults for both directions, as in loss=1%,dup=0.1%,reorder=1%,corrupt=0.1%,ce=1%,delay=50us
    #[arg(long, env = "SOFTRNIC_FAULT", value_name = "LIST")]
    fault: Option<Faults>,

    /// Decides which packets the faults hit
    #[arg(long, env = "SOFTRNIC_SEED", value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Congestion control: dcqcn, timely or none, and any parameters, as in dcqcn,g=1/16,limit=1Gbps [default: dcqcn]
    #[arg(long, env = "SOFTRNIC_CONGESTION", value_name = "LIST")]
    congestion: Option<Congestion>,

    /// How RC recovers on a lossy path
    #[arg(long, env = "SOFTRNIC_RECOVERY", default_value = "quick", ignore_case = true)]
    recovery: Recovery,

    /// Another UDP port than RoCEv2's 4791, the same at both ends
    #[arg(long, env = "SOFTRNIC_UDP_PORT", value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub udp_port: Option<u16>,

    /// The socket buffer to ask for, and the shared memory for sending to all local peers; the window follows it
    #[arg(long, env = "SOFTRNIC_SOCKET_BUFFER", value_name = "SIZE", default_value = "4M", value_parser = values::size)]
    socket_buffer: u32,

    /// The DSCP of every packet but CNPs, from 0 to 63
    #[arg(long, env = "SOFTRNIC_DSCP", value_name = "N")]
    dscp: Option<u8>,

    /// The ECN bits of every packet: 0 for not capable, 1 or 2 for capable, 3 for congested [default: 2 with DCQCN]
    #[arg(long, env = "SOFTRNIC_ECN", value_name = "N")]
    ecn: Option<u8>,

    /// The TTL or hop limit of every packet [default: 64]
    #[arg(long, alias = "ttl", env = "SOFTRNIC_HOP_LIMIT", value_name = "N")]
    hop_limit: Option<u8>,

    /// Show state changes, NAKs, timeouts and drops as they happen; under `run`, also why a call fails
    #[arg(long, short, env = "SOFTRNIC_VERBOSE", value_parser = FalseyValueParser::new())]
    verbose: bool,

    /// Whose device it is
    #[arg(long, env = "SOFTRNIC_BACKEND", default_value = "soft", ignore_case = true)]
    backend: Backend,
    /// For the system backend, the device, as in mlx5_0 [default: the first that is active]
    #[arg(long, env = "SOFTRNIC_DEVICE", value_name = "NAME")]
    device: Option<String>,
    #[command(flatten)]
    frames: FrameArguments,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Frame links (raw, xdp and tap)")]
struct FrameArguments {
    /// For an owned address, the router to other networks
    #[arg(long, env = "SOFTRNIC_GATEWAY", value_name = "IP")]
    gateway: Option<IpAddr>,

    /// For an owned address, the MAC address [default: 02:00 and the IP address's last four bytes]
    #[arg(long, env = "SOFTRNIC_MAC", value_parser = values::mac)]
    mac: Option<Mac>,

    /// For an owned address, the VLAN
    #[arg(long, env = "SOFTRNIC_VLAN", value_name = "ID")]
    vlan: Option<u16>,

    /// The priority in a VLAN tag, from 0 to 7
    #[arg(long, env = "SOFTRNIC_PRIORITY", value_name = "N")]
    priority: Option<u8>,

    /// The version of RoCE
    #[arg(long, env = "SOFTRNIC_ROCE", value_name = "1|2", default_value_t = 2, value_parser = value_parser!(u8).range(1..=2))]
    roce: u8,

    /// Where the XDP program runs [default: native if the driver can]
    #[arg(long, env = "SOFTRNIC_XDP_MODE", value_name = "MODE", ignore_case = true)]
    xdp_mode: Option<Mode>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Link {
    /// Shared memory to your own devices on this host, and UDP to all others
    Auto,
    /// A UDP socket; needs no privilege
    Udp,
    /// Whole frames, through a packet socket
    Raw,
    /// Whole frames, through AF_XDP
    Xdp,
    /// Whole frames, from the far side of a tap interface
    Tap,
    /// Shared memory, between one user's processes on this host
    Shm,
}

impl From<Link> for LinkKind {
    fn from(link: Link) -> Self {
        match link {
            Link::Auto => Self::Auto,
            Link::Udp => Self::Udp,
            Link::Raw => Self::Raw,
            Link::Xdp => Self::Xdp,
            Link::Tap => Self::Tap,
            Link::Shm => Self::Shm,
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Native,
    Generic,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Recovery {
    /// With a smaller window, and before the ACK timeout
    Quick,
    /// Only by NAK and the whole timeout, as the specification has it
    Standard,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Backend {
    /// softrnic's own transport
    Soft,
    /// The machine's RDMA device, through libibverbs
    System,
}

#[derive(clap::Parser)]
struct Program {
    #[command(flatten)]
    device: DeviceArguments,
}

/// For a library: what the `SOFTRNIC_*` variables say.
pub fn from_environment() -> Result<DeviceArguments, String> {
    let program = <Program as clap::Parser>::try_parse_from(["softrnic"]);
    program
        .map(|program| program.device)
        .map_err(|error| error.to_string().lines().take(1).collect())
}

/// For a small program with no options of its own: the device that its command line and the
/// `SOFTRNIC_*` variables describe, as for the `softrnic` command. Bad usage ends the process.
///
/// Under `--verbose` or `RUST_LOG` it also installs a `tracing` subscriber, unless there is one.
pub fn device_options_from_args() -> DeviceOptions {
    let Program { device } = clap::Parser::parse();
    logging::start(device.verbose);
    device.options(None)
}

impl DeviceArguments {
    pub fn is_system(&self) -> bool {
        self.backend == Backend::System
    }

    /// Whether the user has said where the device is.
    pub fn is_placed(&self) -> bool {
        self.addr.is_some() || self.iface.is_some() || self.device.is_some()
    }

    pub fn addr(&self) -> Option<IpAddr> {
        self.addr.map(|(address, _)| address)
    }

    /// The address on the interface that the user has named, if one suits `peer`.
    pub fn addr_towards(&self, peer: IpAddr) -> Option<IpAddr> {
        survey::address_towards(self.iface.as_ref()?, peer).filter(|own| !own.is_loopback())
    }

    /// Programs find each other at one address, so they share it unless they are told otherwise.
    pub fn options_for_programs(&self) -> DeviceOptions {
        self.options(Some(std::net::Ipv4Addr::LOCALHOST.into()))
    }

    /// `fallback` is the address to take if the user has named neither one nor an interface.
    pub fn options(&self, fallback: Option<IpAddr>) -> DeviceOptions {
        let mut options =
            DeviceOptions::default().faults(self.fault.unwrap_or_default(), self.seed);
        options.backend = if self.is_system() { BackendKind::System } else { BackendKind::Soft };
        options.device.clone_from(&self.device);
        options.congestion = self.congestion.unwrap_or_default();
        options.recovery = match self.recovery {
            Recovery::Quick => softrnic_verbs::Recovery::Quick,
            Recovery::Standard => softrnic_verbs::Recovery::Standard,
        };
        let fallback = fallback.filter(|address| !(self.is_system() && address.is_loopback()));
        let link = &mut options.link;
        (link.kind, link.prefix) = (self.link.into(), self.addr.and_then(|(_, prefix)| prefix));
        link.addr = self.addr().or(fallback.filter(|_| !self.is_placed()));
        link.iface.clone_from(&self.iface);
        link.pcap.clone_from(&self.pcap);
        link.mtu = self.mtu;
        link.udp_port = self.udp_port.unwrap_or(link.udp_port);
        link.socket_buffer = self.socket_buffer;
        (link.dscp, link.ecn, link.hop_limit) = (self.dscp, self.ecn, self.hop_limit);
        let FrameArguments { gateway, mac, vlan, priority, roce, xdp_mode } = self.frames;
        (link.gateway, link.mac, link.vlan, link.priority) = (gateway, mac, vlan, priority);
        link.roce_v1 = roce == 1;
        link.xdp_mode = xdp_mode.map(|mode| match mode {
            Mode::Native => XdpMode::Native,
            Mode::Generic => XdpMode::Generic,
        });
        options
    }
}
