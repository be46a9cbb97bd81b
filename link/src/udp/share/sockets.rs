//! The group's sockets: making them, steering packets among them, and handing them over.

#![expect(unsafe_code, reason = "system calls")]

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{
    BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MOD, BPF_RET, BPF_SUB,
    sock_filter,
};
use socket2::Socket;

use super::MOST_MEMBERS;
use crate::recipient::{CM_ATTRIBUTE, CM_PREFIX, QP_PREFIX, REQUESTS, SIDR_REP};
use crate::udp::socket;
use crate::unix_socket::UnixConnection;

/// The socket after the members' gets the requests for connections, and every member reads it.
pub(super) const FOR_REQUESTS: usize = MOST_MEMBERS as usize;
const SOCKETS: usize = FOR_REQUESTS + 1;
const REQUEST_BUFFER: usize = 1 << 20;

/// The one message that is no packet. Its answer carries the sockets.
pub(super) const JOIN_REQUEST: &[u8] = b"join 1";

/// gVisor accepts any program and runs none, so the kernel also has to refuse an empty one.
pub(super) fn can_steer(address: SocketAddr) -> io::Result<bool> {
    let socket = socket::create(address)?;
    let accepts = socket.set_reuse_port(true).and_then(|()| steer(&socket)).is_ok();
    Ok(accepts && attach(&socket, &[]).is_err())
}

/// The rest of the group, for the socket that has been alone. The kernel numbers them in this
/// order, and lets only the same user's sockets in.
pub(super) fn multiply(first: &Socket, address: SocketAddr) -> io::Result<Vec<Socket>> {
    first.set_reuse_port(true)?;
    let make = |index| {
        let socket = socket::create(address)?;
        // Nobody reads a free index.
        socket.set_recv_buffer_size(if index == FOR_REQUESTS { REQUEST_BUFFER } else { 0 })?;
        socket.set_reuse_port(true).map(|()| socket)
    };
    let sockets = (1..SOCKETS).map(make).collect::<io::Result<Vec<_>>>()?;
    for (index, socket) in sockets.iter().enumerate() {
        socket.bind(&address.into())?;
        if index == 0 {
            steer(socket)?;
        }
    }
    Ok(sockets)
}

/// [`recipient::qpn_prefix`](crate::recipient::qpn_prefix) and
/// [`SocketIndex::of`](super::SocketIndex::of), in classic BPF.
fn steer(member: &Socket) -> io::Result<()> {
    let op = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |width, offset| op(BPF_LD | BPF_ABS | width, offset);
    let branch = |value: u16, jt, jf| sock_filter { jt, jf, ..op(BPF_JMP | BPF_JEQ, value.into()) };
    let program = [
        load(BPF_B, QP_PREFIX),
        branch(0, 0, 8),
        // For QP 1.
        load(BPF_H, CM_ATTRIBUTE),
        branch(REQUESTS[0], 9, 0),
        branch(REQUESTS[1], 8, 0),
        branch(SIDR_REP.0, 0, 2),
        load(BPF_B, SIDR_REP.1),
        op(BPF_JMP, 1),
        load(BPF_B, CM_PREFIX),
        branch(0, 3, 0),
        // For a QPN prefix.
        op(BPF_ALU | BPF_SUB, 1),
        op(BPF_ALU | BPF_MOD, MOST_MEMBERS.into()),
        op(BPF_RET | BPF_A, 0),
        // For nobody in particular.
        op(BPF_RET, FOR_REQUESTS as u32),
    ];
    attach(member, &program)
}

fn attach(member: &Socket, program: &[sock_filter]) -> io::Result<()> {
    let program = Program { len: program.len() as u16, padding: [0; _], filter: program.as_ptr() };
    // SAFETY: the kernel copies `len` instructions, which outlive the call.
    unsafe {
        crate::sys::set_any_option(
            member,
            libc::SOL_SOCKET,
            libc::SO_ATTACH_REUSEPORT_CBPF,
            &program,
        )
    }
}

/// `sock_fprog`, with its padding written, since valgrind would blame the user's program for it.
#[repr(C)]
struct Program {
    len: u16,
    padding: [u8; size_of::<usize>() - 2],
    filter: *const libc::sock_filter,
}

/// Answers a join request. A failure is told by its number, since the caller is the one that has a
/// user.
pub(super) fn send(caller: &UnixConnection, sockets: io::Result<&[Socket]>) -> io::Result<()> {
    let failure =
        sockets.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
    let descriptors: Vec<_> = sockets.unwrap_or_default().iter().map(AsRawFd::as_raw_fd).collect();
    caller.send_with_fds(&failure.to_ne_bytes(), &descriptors)
}

/// Asks a member for the sockets. It may have ended, or not answer within `timeout`.
pub(super) fn receive(
    connection: &UnixConnection,
    timeout: Duration,
) -> io::Result<Option<Vec<Socket>>> {
    let UnixConnection(member) = connection;
    connection.wait_up_to(timeout)?;
    // The kernel would install the descriptors that fit, and `nix` would not say which.
    drop((0..SOCKETS).map(|_| member.try_clone()).collect::<io::Result<Vec<_>>>()?);
    if connection.send(JOIN_REQUEST).is_err() {
        return Ok(None);
    }
    let mut failure = [0; 4];
    let sockets = match connection.recv_with_fds(&mut failure) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::ConnectionReset
            ) =>
        {
            return Ok(None);
        }
        sockets => Vec::from_iter(sockets?.into_iter().map(Socket::from)),
    };
    match i32::from_ne_bytes(failure) {
        0 => Ok([1, SOCKETS].contains(&sockets.len()).then_some(sockets)),
        code => Err(io::Error::other(format!(
            "the process that has it fails: {}",
            io::Error::from_raw_os_error(code)
        ))),
    }
}

/// What came for the last holder of an index.
pub(super) fn discard_waiting(socket: &Socket) {
    const MORE_THAN_A_BUFFER: usize = 1 << 16;
    for _ in 0..MORE_THAN_A_BUFFER {
        if socket.recv_with_flags(&mut [], libc::MSG_DONTWAIT).is_err() {
            break;
        }
    }
}
