//! TCP on an owned address. The program gets one end of a socket pair, and the host's thread
//! carries bytes between the other end and smoltcp.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use nix::poll::{PollFd, PollFlags};
use smoltcp::iface::{Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::{Duration, Instant};

use crate::Neighbours;

const BUFFER: usize = 1 << 18;
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(50);

type Reply = Sender<io::Result<UnixStream>>;

enum Request {
    Listen(u16),
    Connect(SocketAddr),
}

/// TCP from and to an address that a link owns, for swapping endpoints with a peer.
///
/// A connection is a local stream that stands for it. It lasts as long as the device.
#[derive(Clone)]
pub struct Tcp {
    requests: Sender<(Request, Reply)>,
    neighbours: Neighbours,
}

/// A port that waits for one connection, from [`Tcp::listen`].
///
/// Dropping it does not free the port: the next peer to connect is accepted, and then closed.
#[derive(Debug)]
pub struct TcpListener {
    port: u16,
    accepted: Receiver<io::Result<UnixStream>>,
}

impl fmt::Debug for Tcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tcp").finish_non_exhaustive()
    }
}

impl Tcp {
    /// Starts to wait for one connection. Port 0 picks any.
    pub fn listen(&self, port: u16) -> TcpListener {
        let port = if port == 0 { any_port() } else { port };
        TcpListener { port, accepted: self.ask(Request::Listen(port)) }
    }

    /// Connects, or fails within 13 seconds.
    pub fn connect(&self, peer: SocketAddr) -> io::Result<UnixStream> {
        self.neighbours
            .wait_for(peer.ip().into())
            .map_err(|error| io::Error::new(ErrorKind::HostUnreachable, error))?;
        outcome(&self.ask(Request::Connect(peer)))
    }

    fn ask(&self, request: Request) -> Receiver<io::Result<UnixStream>> {
        let (reply, outcome) = bounded(1);
        // If the device is closed, the reply is dropped, and that is the answer.
        let _ = self.requests.send((request, reply));
        self.neighbours.wake();
        outcome
    }
}

impl TcpListener {
    /// The port that it waits on, which was picked if 0 was asked for.
    pub const fn port(&self) -> u16 {
        self.port
    }

    /// Blocks until a peer has connected. It fails if the device is closed first.
    pub fn accept(self) -> io::Result<UnixStream> {
        outcome(&self.accepted)
    }
}

fn outcome(reply: &Receiver<io::Result<UnixStream>>) -> io::Result<UnixStream> {
    reply.recv().map_err(|_| io::Error::other("the device is closed"))?
}

fn any_port() -> u16 {
    fastrand::u16(49_152..)
}

pub(super) struct Connections {
    pub(super) sockets: SocketSet<'static>,
    requests: Receiver<(Request, Reply)>,
    opening: Vec<(SocketHandle, Reply, Instant)>,
    open: Vec<(SocketHandle, UnixStream)>,
}

impl Connections {
    pub(super) fn new(neighbours: Neighbours) -> (Self, Tcp) {
        let (sender, requests) = unbounded();
        let sockets = SocketSet::new(Vec::new());
        let connections = Self { sockets, requests, opening: Vec::new(), open: Vec::new() };
        (connections, Tcp { requests: sender, neighbours })
    }

    pub(super) fn open(&mut self, interface: &mut Interface) {
        for (request, reply) in self.requests.try_iter() {
            let mut socket =
                Socket::new(SocketBuffer::new(vec![0; BUFFER]), SocketBuffer::new(vec![0; BUFFER]));
            socket.set_nagle_enabled(false);
            socket.set_ack_delay(None);
            socket.set_timeout(Some(CONNECT_TIMEOUT));
            let started = match request {
                Request::Listen(port) => socket.listen(port).map_err(io::Error::other),
                Request::Connect(peer) if interface.ipv4_addr().is_some() != peer.is_ipv4() => {
                    Err(io::Error::other("it is of the other IP version"))
                }
                Request::Connect(peer) => {
                    socket.connect(interface.context(), peer, any_port()).map_err(io::Error::other)
                }
            };
            match started {
                Ok(()) => self.opening.push((self.sockets.add(socket), reply, Instant::now())),
                Err(error) => _ = reply.send(Err(error)),
            }
        }
    }

    /// When closing, what the program has written so far is all that there will be.
    pub(super) fn pump(&mut self, is_closing: bool) {
        let is_settled =
            |state| !matches!(state, State::Listen | State::SynSent | State::SynReceived);
        let settled: Vec<_> = self
            .opening
            .extract_if(.., |(handle, ..)| {
                is_settled(self.sockets.get::<Socket<'_>>(*handle).state())
            })
            .collect();
        for (handle, reply, since) in settled {
            let stream =
                self.establish(handle, since).inspect_err(|_| _ = self.sockets.remove(handle));
            // If nobody waits, the stream is dropped, which closes the connection.
            let _ = reply.send(stream);
        }
        self.open.retain_mut(|(handle, stream)| {
            let socket = self.sockets.get_mut::<Socket<'_>>(*handle);
            let is_over = !socket.is_open() && !socket.can_recv();
            if is_over {
                self.sockets.remove(*handle);
            } else {
                deliver(socket, stream);
                collect(socket, stream, is_closing);
            }
            !is_over
        });
    }

    fn establish(&mut self, handle: SocketHandle, since: Instant) -> io::Result<UnixStream> {
        let socket = self.sockets.get_mut::<Socket<'_>>(handle);
        if !socket.is_open() {
            let is_late = Instant::now() - since >= CONNECT_TIMEOUT;
            let kind = if is_late { ErrorKind::TimedOut } else { ErrorKind::ConnectionRefused };
            return Err(kind.into());
        }
        socket.set_keep_alive(Some(KEEP_ALIVE));
        socket.set_timeout(Some(TIMEOUT));
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.open.push((handle, ours));
        Ok(theirs)
    }

    pub(super) fn watch(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.open.iter().filter_map(|(handle, stream)| {
            let socket = self.sockets.get::<Socket<'_>>(*handle);
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::POLLIN, socket.can_send());
            wanted.set(PollFlags::POLLOUT, socket.can_recv());
            (!wanted.is_empty()).then(|| PollFd::new(stream.as_fd(), wanted))
        })
    }

    pub(super) fn are_flushed(&self) -> bool {
        let mut sockets =
            self.open.iter().map(|(handle, _)| self.sockets.get::<Socket<'_>>(*handle));
        sockets.all(|socket| !socket.may_send() && socket.send_queue() == 0)
    }
}

/// From the peer to the program. What a program that has gone would have read is thrown away.
fn deliver(socket: &mut Socket<'_>, stream: &mut UnixStream) {
    let mut write = |bytes: &mut [u8]| match stream.write(bytes) {
        Ok(count) => (count, count > 0),
        Err(error) if error.kind() == ErrorKind::WouldBlock => (0, false),
        Err(_) => (bytes.len(), true),
    };
    while socket.can_recv() && socket.recv(&mut write) == Ok(true) {}
    if !socket.may_recv() {
        let _ = stream.shutdown(Shutdown::Write);
    }
}

/// From the program to the peer.
fn collect(socket: &mut Socket<'_>, stream: &mut UnixStream, is_closing: bool) {
    while socket.can_send() {
        let read = socket.send(|room| {
            let read = stream.read(room).map_err(|error| error.kind());
            (read.unwrap_or(0), read)
        });
        match read {
            Ok(Ok(1..)) => {}
            Ok(Err(ErrorKind::WouldBlock)) if !is_closing => return,
            _ => socket.close(),
        }
    }
}
