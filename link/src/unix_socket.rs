//! How one user's processes find each other and connect.
//!
//! Each listens on Unix sockets with abstract names. Such a name is unique in its network namespace
//! and goes with its process, however that ends. It has no permissions, so each end checks who the
//! other is before it sends or trusts anything.

use std::ffi::OsStr;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::sys::epoll::Epoll;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg,
};
use nix::unistd::{Uid, geteuid};
use socket2::{Domain, SockAddr, Socket, Type};

/// How the names of the sockets for `softrnic stats` start. A process ID and a slash follow.
pub const STATS: &str = "softrnic/stats/";

const BACKLOG: i32 = 1024;
/// The most that Linux passes in one message.
const MOST_DESCRIPTORS: usize = 253;

/// A listening socket, and with it a name that this process holds.
pub struct UnixListener(Socket);

/// A `SOCK_SEQPACKET` connection. It starts out non-blocking.
pub struct UnixConnection(pub(crate) Socket);

/// Who may connect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AllowedUsers {
    /// The processes of the listener's user.
    SameUser,
    /// Those, and root's.
    SameUserOrRoot,
}

impl UnixListener {
    /// Takes a name, unless somebody has it.
    pub fn open(name: &str) -> io::Result<Option<Self>> {
        let socket = new_socket()?;
        match socket.bind(&address(name)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            bound => bound.and_then(|()| socket.listen(BACKLOG)).map(|()| Some(Self(socket))),
        }
    }

    /// The next connection from a user who is allowed. It does not block.
    pub fn accept(&self, allowed: AllowedUsers) -> io::Result<Option<UnixConnection>> {
        // One whole backlog, so that other users can neither hide a client nor keep this looping.
        for _ in 0..=BACKLOG {
            let caller = match self.0.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                accepted => accepted?.0,
            };
            if may_connect(user_at(&caller)?, geteuid(), allowed) {
                return caller.set_nonblocking(true).map(|()| Some(UnixConnection(caller)));
            }
        }
        Ok(None)
    }
}

impl AsFd for UnixListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl UnixConnection {
    /// Sends one message, and waits up to `timeout` for room.
    pub fn send_within(&self, message: &[u8], timeout: Duration) -> io::Result<()> {
        self.0.set_nonblocking(false)?;
        self.0.set_write_timeout(Some(timeout))?;
        self.send(message)
    }

    pub(crate) fn send(&self, message: &[u8]) -> io::Result<()> {
        self.0.send_with_flags(message, libc::MSG_NOSIGNAL).map(drop)
    }

    /// Sends one message, with copies of these descriptors.
    pub(crate) fn send_with_fds(&self, message: &[u8], descriptors: &[RawFd]) -> io::Result<()> {
        let pieces = [IoSlice::new(message)];
        let rights = [ControlMessage::ScmRights(descriptors)];
        sendmsg::<()>(self.0.as_raw_fd(), &pieces, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    /// Takes such a message, and returns its descriptors.
    #[expect(unsafe_code, reason = "system calls")]
    pub(crate) fn recv_with_fds(&self, message: &mut [u8]) -> io::Result<Vec<OwnedFd>> {
        let mut pieces = [IoSliceMut::new(message)];
        let mut room = nix::cmsg_space!([RawFd; MOST_DESCRIPTORS]);
        let heard = recvmsg::<()>(
            self.0.as_raw_fd(),
            &mut pieces,
            Some(&mut room),
            MsgFlags::MSG_CMSG_CLOEXEC,
        )?;
        let rights = heard.cmsgs()?.flat_map(|message| match message {
            ControlMessageOwned::ScmRights(descriptors) => descriptors,
            _ => Vec::new(),
        });
        // SAFETY: the kernel has just made these descriptors, for us alone.
        Ok(rights.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
    }

    pub(crate) fn unwatch(&self, epoll: &Epoll) {
        crate::wake::unwatch(epoll, &self.0);
    }

    /// Waits up to `timeout` for one message.
    pub fn recv_within<'a>(&self, room: &'a mut [u8], timeout: Duration) -> io::Result<&'a [u8]> {
        self.wait_up_to(timeout).and_then(|()| self.recv(room))
    }

    pub(crate) fn wait_up_to(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_nonblocking(false)?;
        self.0.set_read_timeout(Some(timeout))
    }

    pub(crate) fn recv<'a>(&self, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
        match (&self.0).read(room)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            length => Ok(&room[..length]),
        }
    }
}

/// Connects without blocking. There is no connection if nobody has the name, or another user does.
pub fn connect(name: &str, allowed: AllowedUsers) -> io::Result<Option<UnixConnection>> {
    let socket = new_socket()?;
    match socket.connect(&address(name)?) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        connected => connected?,
    }
    Ok(may_connect(geteuid(), user_at(&socket)?, allowed).then_some(UnixConnection(socket)))
}

/// The sockets in this network namespace whose names start with `prefix`, in order.
pub fn list(prefix: &str) -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/thread-self/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let names: std::collections::BTreeSet<_> =
        names.filter(|name| name.starts_with(prefix)).collect();
    Ok(names.into_iter().map(String::from).collect())
}

fn may_connect(caller: Uid, owner: Uid, allowed: AllowedUsers) -> bool {
    caller == owner || allowed == AllowedUsers::SameUserOrRoot && caller.is_root()
}

fn user_at(socket: &Socket) -> io::Result<Uid> {
    Ok(getsockopt(socket, PeerCredentials)?.uid().into())
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(OsStr::new(&format!("\0{name}")))
}
