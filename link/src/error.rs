//! Why a link could not be opened.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use softrnic_packet::Mtu;

/// Why a link could not be opened. Each message says what to change.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant and fields are")]
#[non_exhaustive]
pub enum Error {
    #[error(
        "UDP {0} is taken, by rxe (which takes the port on every address), a frame link or another \
         user: choose another address (--addr), or another port at both ends (--udp-port)"
    )]
    PortTaken(SocketAddr),
    #[error(
        "the processes that use UDP {0} do not answer, and may be stopped: let one of them run, or \
         choose another address (--addr)"
    )]
    NotAdmitted(SocketAddr),
    #[error(
        "all {limit} places on UDP {address} are held (`ss -xlp` says by whom): choose another address (--addr)"
    )]
    Crowded { address: SocketAddr, limit: usize },

    #[error(
        "{address} is not an address of {place}: choose one of {choices} (--addr). \
         The raw, xdp and tap links can own an address that the machine lacks, given an --iface"
    )]
    NotLocal { address: IpAddr, place: String, choices: String },

    #[error("there is no interface {name:?}: choose one of {choices} (--iface)")]
    NoSuchInterface { name: String, choices: String },

    #[error("{0} has no IP address: give it one with `ip addr add`, or choose another (--iface)")]
    NoAddress(String),

    #[error(
        "path MTU {asked} needs an interface MTU of {needed}, but {interface} has {actual}: \
         run `ip link set {interface} mtu {needed}`{}",
        .fits.map(|mtu| format!(", or choose a path MTU of {mtu} or less (--mtu)")).unwrap_or_default()
    )]
    MtuTooLarge { asked: Mtu, needed: u32, interface: String, actual: u32, fits: Option<Mtu> },

    #[error("{0}")]
    Options(String),

    #[error("the {link} link may not {action}: {remedy}")]
    Forbidden { link: crate::Kind, action: String, remedy: String },

    #[error("{0} is down: run `ip link set {0} up`")]
    Down(String),

    #[error(
        "{0} already has an XDP program: use --link raw, or stop the process that holds it \
         (`ip -d link show {0}` has its name). If none does, run `ip link set {0} xdp off`, or `xdpgeneric off`"
    )]
    XdpTaken(String),

    #[error("cannot reach {peer}: {reason}")]
    Unreachable { peer: IpAddr, reason: String },

    #[error("cannot write the capture {}: {cause}; choose another file (--pcap)", .path.display())]
    Capture { path: PathBuf, cause: io::Error },

    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
}

impl Error {
    /// For `map_err`: says what was being done when a system call failed.
    pub fn during<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into() }
    }

    /// As [`Self::during`], but a refusal says which `capabilities` are needed.
    pub(crate) fn needing(
        link: crate::Kind,
        capabilities: &str,
        action: impl Into<String>,
    ) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => {
                let remedy = format!(
                    "it needs {}. Run as root, or `sudo setcap {capabilities}+ep $(command -v softrnic)`; \
                     a container needs --cap-add. The udp link needs nothing",
                    capabilities.to_uppercase().replace(',', ", ")
                );
                Self::Forbidden { link, action: action.into(), remedy }
            }
            _ => Self::during(action)(cause),
        }
    }
}
