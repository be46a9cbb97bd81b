//! How one user's processes find and call each other.
//!
//! A door is a Unix socket with an abstract name. Such a name is unique in its network namespace
//! and goes with its process, however that ends. It has no permissions, so each end checks who the
//! other is before it says or believes anything.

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

/// How the names of the doors for `softrnic stats` start. A process ID and a slash follow.
pub const STATS: &str = "softrnic/stats/";

const BACKLOG: i32 = 1024;
/// The most that Linux passes in one message.
const MOST_DESCRIPTORS: usize = 253;

/// A name that this process holds.
pub struct Door(Socket);

/// A connection through a door. It keeps the bounds of its messages, and starts out not blocking.
pub struct Call(pub(crate) Socket);

/// Whom a door is for, besides the user's own processes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guests {
    /// Nobody.
    None,
    /// Root, who may call anyone.
    Root,
}

impl Door {
    /// Takes a name, unless somebody has it.
    pub fn open(name: &str) -> io::Result<Option<Self>> {
        let socket = new_socket()?;
        match socket.bind(&address(name)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            bound => bound.and_then(|()| socket.listen(BACKLOG)).map(|()| Some(Self(socket))),
        }
    }

    /// The next caller that is welcome. It does not block.
    pub fn admit(&self, guests: Guests) -> io::Result<Option<Call>> {
        // All that can have been waiting, so that strangers hide nobody and cannot keep us here.
        for _ in 0..=BACKLOG {
            let caller = match self.0.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                accepted => accepted?.0,
            };
            if may_call(user_at(&caller)?, geteuid(), guests) {
                return caller.set_nonblocking(true).map(|()| Some(Call(caller)));
            }
        }
        Ok(None)
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Call {
    /// Sends one message, and waits up to `timeout` for room.
    pub fn say_within(&self, message: &[u8], timeout: Duration) -> io::Result<()> {
        self.0.set_nonblocking(false)?;
        self.0.set_write_timeout(Some(timeout))?;
        self.say(message)
    }

    pub(crate) fn say(&self, message: &[u8]) -> io::Result<()> {
        self.0.send_with_flags(message, libc::MSG_NOSIGNAL).map(drop)
    }

    /// Sends one message, with copies of these descriptors.
    pub(crate) fn hand_over(&self, message: &[u8], descriptors: &[RawFd]) -> io::Result<()> {
        let pieces = [IoSlice::new(message)];
        let rights = [ControlMessage::ScmRights(descriptors)];
        sendmsg::<()>(self.0.as_raw_fd(), &pieces, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    /// Takes such a message, and returns its descriptors.
    #[expect(unsafe_code, reason = "system calls")]
    pub(crate) fn take_over(&self, message: &mut [u8]) -> io::Result<Vec<OwnedFd>> {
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
    pub fn hear_within<'a>(&self, room: &'a mut [u8], timeout: Duration) -> io::Result<&'a [u8]> {
        self.wait_up_to(timeout).and_then(|()| self.hear(room))
    }

    pub(crate) fn wait_up_to(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_nonblocking(false)?;
        self.0.set_read_timeout(Some(timeout))
    }

    pub(crate) fn hear<'a>(&self, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
        match (&self.0).read(room)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            length => Ok(&room[..length]),
        }
    }
}

/// Calls a door without blocking. There is no call if nobody has the name, or a stranger does.
pub fn call(name: &str, guests: Guests) -> io::Result<Option<Call>> {
    let socket = new_socket()?;
    match socket.connect(&address(name)?) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        connected => connected?,
    }
    Ok(may_call(geteuid(), user_at(&socket)?, guests).then_some(Call(socket)))
}

/// The doors in this network namespace whose names start with `prefix`, in order.
pub fn list(prefix: &str) -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/thread-self/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let names: std::collections::BTreeSet<_> =
        names.filter(|name| name.starts_with(prefix)).collect();
    Ok(names.into_iter().map(String::from).collect())
}

fn may_call(caller: Uid, owner: Uid, guests: Guests) -> bool {
    caller == owner || guests == Guests::Root && caller.is_root()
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
