//! Holding an address, so that nothing else on this machine answers for it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use socket2::{Domain, Socket, Type};

use super::filter;
use crate::interface::Attachment;
use crate::udp::socket::socket_address;
use crate::{Error, Options};

/// It holds for as long as its socket is open.
pub(super) struct Claim(#[expect(dead_code, reason = "it only has to stay open")] Socket);

/// Claims the first of the attachment's addresses that is free.
pub(super) fn first_free(
    attachment: &Attachment,
    options: &Options,
) -> Result<(Claim, IpAddr), Error> {
    let name = &attachment.name;
    let port = options.udp_port;
    let vlan = options.vlan.unwrap_or(0);
    for &ip in &attachment.addresses {
        let claimed = match attachment.owned {
            Some(_) => lock(&format!("softrnic {name} {vlan} {ip}")),
            None => sink(socket_address(ip, port, attachment.index)),
        };
        match claimed {
            Ok(socket) => return Ok((Claim(socket), ip)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(Error::during(format!("claim {ip}"))(error)),
        }
    }
    let ip = attachment.addresses[0];
    Err(match attachment.owned {
        Some(_) => Error::Options(format!(
            "another softrnic owns {ip} on {name}: choose another address (--addr)"
        )),
        None => Error::PortTaken(SocketAddr::new(ip, port)),
    })
}

/// The kernel sees our packets too. With a socket on the port it sends no ICMP error for them, and
/// with a filter that takes nothing it does not queue them.
fn sink(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.attach_filter(&filter::any_of(&[]))?;
    socket.bind(&address.into()).map(|()| socket)
}

/// An abstract socket's name is unique in its network namespace, and goes with its process.
fn lock(name: &str) -> io::Result<Socket> {
    UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(name)?).map(Socket::from)
}
