//! Many devices on one address and port, with no daemon and no privilege.
//!
//! The first device binds one socket, as if it were to stay alone. When a second connects to its
//! [Unix socket](crate::unix_socket), it binds a whole `SO_REUSEPORT` group, and has the kernel
//! steer each packet to the socket for its QPN prefix (`sockets.rs`). Every member keeps all the
//! sockets open, so the group lasts for as long as any of them does, and any of them can admit the
//! next (`member.rs`).
//!
//! A member holds its index, and each port that it listens on, by a Unix socket of that name.
//! What the kernel cannot steer is forwarded through those sockets (`forwarder.rs`).
//!
//! A kernel that cannot steer at all, such as gVisor's, leaves the group with its one socket. All
//! members send from that, and one of them reads it and passes everything on, which keeps the order.

mod forwarder;
mod member;
mod sockets;

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::Socket;
use softrnic_packet::cm::ServiceId;
use softrnic_qp::QpnPrefix;

pub(super) use self::forwarder::Forwarder;
pub(super) use self::member::Member;
use super::socket;
use crate::Error;
use crate::unix_socket::{self, AllowedUsers, UnixConnection, UnixListener};

/// With the one for requests, 128 sockets. Each index has two QPN prefixes, from 1 to 254.
const MOST_MEMBERS: u8 = 127;

/// For an address whose holder has no Unix socket, as for a moment while it starts or ends.
const GRACE: Duration = Duration::from_millis(300);
/// For members that do not answer, as when they are stopped in a debugger.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The index of a member's socket in the `SO_REUSEPORT` group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SocketIndex(u8);

impl SocketIndex {
    const FIRST: Self = Self(0);

    fn of(qpn_prefix: QpnPrefix) -> Option<Self> {
        Some(Self(qpn_prefix.0.checked_sub(1)? % MOST_MEMBERS))
    }

    fn pick_qpn_prefix(self) -> QpnPrefix {
        QpnPrefix(1 + self.0 + MOST_MEMBERS * u8::from(fastrand::bool()))
    }

    fn all_from(first: u8) -> impl Iterator<Item = Self> {
        (first..MOST_MEMBERS).chain(0..first).map(Self)
    }

    fn socket_name(self, address: SocketAddr) -> String {
        format!("softrnic/udp/{address}/place/{}", self.0)
    }
}

/// Whether the first device on an address could get this QPN prefix.
pub(crate) fn is_for_first_member(qpn_prefix: QpnPrefix) -> bool {
    SocketIndex::of(qpn_prefix) == Some(SocketIndex::FIRST)
}

/// Held by the member that reads a socket which all share.
fn reader_socket_name(address: SocketAddr) -> String {
    format!("softrnic/udp/{address}/reader")
}

fn service_socket_name(address: SocketAddr, service: ServiceId) -> String {
    format!("softrnic/udp/{address}/service/{:x}", service.0)
}

/// An index that has been claimed, with the group's sockets.
pub(super) struct Membership {
    pub(super) address: SocketAddr,
    socket_index: SocketIndex,
    listener: UnixListener,
    /// One, or the whole group's.
    sockets: Vec<Socket>,
    is_founder: bool,
}

/// Takes the first of `addresses` that is free. If there is only one, it may be shared.
pub(super) fn bind_or_join(addresses: &[SocketAddr]) -> Result<Membership, Error> {
    if let &[address] = addresses {
        return found_or_join(address);
    }
    let mut memberships = addresses.iter().filter_map(|&address| found(address).transpose());
    memberships.next().unwrap_or(Err(Error::PortTaken(addresses[0])))
}

fn found_or_join(address: SocketAddr) -> Result<Membership, Error> {
    let start = Instant::now();
    let mut has_members = false;
    while start.elapsed() < if has_members { JOIN_TIMEOUT } else { GRACE } {
        if let Some(membership) = found(address)? {
            return Ok(membership);
        }
        for member in members(address) {
            has_members = true;
            // Briefly at first, since another member may answer sooner.
            let wait = start.elapsed().clamp(GRACE / 3, JOIN_TIMEOUT / 10);
            let answer = sockets::receive(&member, wait);
            match answer.map_err(Error::during(format!("share UDP {address}")))? {
                Some(sockets) => return join(address, sockets),
                None if start.elapsed() > JOIN_TIMEOUT => break,
                None => {}
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(if has_members { Error::NotAdmitted { address } } else { Error::PortTaken(address) })
}

pub(super) fn found(address: SocketAddr) -> Result<Option<Membership>, Error> {
    let attempt = || {
        let socket = socket::create(address)?;
        let socket_index = SocketIndex::FIRST;
        match socket.bind(&address.into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound?,
        }
        let listener = UnixListener::open(&socket_index.socket_name(address))?;
        Ok::<_, io::Error>(listener.map(|listener| Membership {
            address,
            socket_index,
            listener,
            sockets: vec![socket],
            is_founder: true,
        }))
    };
    attempt().map_err(Error::during(format!("bind to UDP {address}")))
}

fn members(address: SocketAddr) -> impl Iterator<Item = UnixConnection> {
    let listeners = SocketIndex::all_from(fastrand::u8(..MOST_MEMBERS))
        .map(move |socket_index| socket_index.socket_name(address));
    listeners.filter_map(|name| unix_socket::connect(&name, AllowedUsers::SameUser).ok()?)
}

/// Any free index, so that a process seldom gets the numbers of one that has just ended.
fn join(address: SocketAddr, sockets: Vec<Socket>) -> Result<Membership, Error> {
    for socket_index in SocketIndex::all_from(fastrand::u8(..MOST_MEMBERS)) {
        let listener = UnixListener::open(&socket_index.socket_name(address))
            .map_err(Error::during(format!("share UDP {address}")))?;
        if let Some(listener) = listener {
            if sockets.len() > 1 {
                sockets::discard_waiting(&sockets[usize::from(socket_index.0)]);
            }
            return Ok(Membership { address, socket_index, listener, sockets, is_founder: false });
        }
    }
    Err(Error::Crowded { address, limit: MOST_MEMBERS.into() })
}
