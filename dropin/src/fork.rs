//! After `fork`: the child has none of the device's threads, so it starts afresh.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use socket2::{SockAddr, SockRef, Type};

use crate::host::Host;

pub(crate) extern "C" fn start_child() {
    if let Some(parents) = Host::forget() {
        let_go_of_sockets(parents);
    }
}

/// The child's copies would keep the parent's place on the address, and its ports, after the parent
/// has given them up. Their numbers stay taken, since inherited objects still have them.
fn let_go_of_sockets(parents: &Host) {
    let Ok(names) = std::fs::read_dir("/proc/self/fd") else { return };
    let open: Vec<RawFd> =
        names.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let Ok(nothing) = std::fs::File::open("/dev/null") else { return };
    for fd in open.into_iter().filter(|&fd| is_of_the_device(fd, parents)) {
        // SAFETY: nothing in the child uses the parent's device.
        unsafe { libc::dup3(nothing.as_raw_fd(), fd, libc::O_CLOEXEC) };
    }
}

fn is_of_the_device(fd: RawFd, host: &Host) -> bool {
    // SAFETY: the child has one thread, and a number that has been closed only gives an error.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let socket = SockRef::from(&fd);
    let is_ours = |address: SockAddr| {
        address.as_abstract_namespace().is_some_and(|name| name.starts_with(b"softrnic/"))
    };
    let is_at_the_port =
        socket.local_addr().ok().and_then(|own| own.as_socket()).is_some_and(|own| {
            own.port() == host.udp_port && (own.ip() == host.gid().ip() || own.ip().is_multicast())
        });
    [socket.local_addr(), socket.peer_addr()].into_iter().flatten().any(is_ours)
        || is_at_the_port && socket.r#type().is_ok_and(|kind| kind == Type::DGRAM)
}
