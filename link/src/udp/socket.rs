//! Opening the socket, with the options that make it speak RoCEv2.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP, c_int};
use socket2::{Domain, Socket, Type};

use super::train::DEFAULT_HOP_LIMIT;
use crate::interface::Attachment;
use crate::{Error, Options, sys};

/// A full transmit queue holds the sender back for this long. After that, packets are lost.
const SEND_PATIENCE: Duration = Duration::from_millis(100);

const IPV4_OPTIONS: &[(c_int, c_int, c_int)] = &[
    // On a socket that is never connected, this gives DF and ID 0, and 0, 1, 2, ... in a train.
    (IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
    (IPPROTO_IP, libc::IP_TTL, DEFAULT_HOP_LIMIT as c_int),
    (IPPROTO_IP, libc::IP_RECVTOS, 1),
    (IPPROTO_IP, libc::IP_RECVTTL, 1),
];

const IPV6_OPTIONS: &[(c_int, c_int, c_int)] = &[
    (IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
    (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, DEFAULT_HOP_LIMIT as c_int),
    (IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1),
    (IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, 1),
];

/// Emulated kernels lack some of these, and two softrnics can talk without them.
const OPTIONAL: &[(c_int, c_int, c_int)] = &[
    (SOL_UDP, libc::UDP_GRO, 1),
    // rxe and NICs send no UDP checksum, even on IPv6.
    (SOL_UDP, libc::UDP_NO_CHECK6_RX, 1),
    (IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL, 0),
    (IPPROTO_IPV6, libc::IPV6_FLOWINFO, 1),
];

pub(super) fn bind_first_free(
    attachment: &Attachment,
    options: &Options,
) -> Result<(Socket, SocketAddr), Error> {
    let at = |ip| socket_address(ip, options.udp_port, attachment.index);
    let first = at(attachment.addresses[0]);
    let socket = create(first, options).map_err(Error::during("set up a UDP socket"))?;
    for address in attachment.addresses.iter().copied().map(at) {
        match socket.bind(&address.into()) {
            Ok(()) => return Ok((socket, address)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(Error::during(format!("bind to UDP {address}"))(error)),
        }
    }
    Err(Error::PortTaken(first))
}

fn create(address: SocketAddr, options: &Options) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    for &(level, name, value) in if address.is_ipv4() { IPV4_OPTIONS } else { IPV6_OPTIONS } {
        sys::set_option(&socket, level, name, &value)?;
    }
    for &(level, name, value) in OPTIONAL {
        let _ = sys::set_option(&socket, level, name, &value);
    }
    let buffer = options.socket_buffer.min(1 << 30) as usize;
    socket.set_recv_buffer_size(buffer)?;
    socket.set_send_buffer_size(buffer)?;
    socket.set_write_timeout(Some(SEND_PATIENCE))?;
    Ok(socket)
}

/// A kernel without GSO would ignore the request and send a train as one datagram, so ask first.
pub(super) fn has_gso(socket: &Socket) -> bool {
    sys::set_option(socket, SOL_UDP, libc::UDP_SEGMENT, &0_i32).is_ok()
}

/// A link-local IPv6 address means nothing without its interface.
pub(crate) fn socket_address(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, interface).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}
