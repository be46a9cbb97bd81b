//! A member of a group, and the thread that serves its Unix sockets whatever its program is doing.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout};
use parking_lot::Mutex;
use socket2::Socket;
use softrnic_packet::cm::ServiceId;
use softrnic_qp::QpnPrefix;

use super::sockets::{self, FOR_REQUESTS, JOIN_REQUEST};
use super::{
    Forwarder, Membership, SocketIndex, forwarder, reader_socket_name, service_socket_name,
};
use crate::udp::receive::Receiver;
use crate::udp::socket::envelope;
use crate::unix_socket::{AllowedUsers, UnixConnection, UnixListener};
use crate::{Arrival, Error, EventQueue, LONGEST_FRAME, Waker, wake};

const INBOX: usize = 1024;
const MOST_CONNECTIONS: usize = 256;
/// With no descriptor to spare, a listening socket stays readable.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(10);

pub(in crate::udp) struct Member {
    pub(in crate::udp) qpn_prefix: QpnPrefix,
    /// If not, its packets all come through [`Member::receive`].
    pub(in crate::udp) reads_socket: bool,
    shared: Arc<Shared>,
    services: HashMap<ServiceId, RawFd>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    address: SocketAddr,
    socket_index: SocketIndex,
    listeners: Mutex<HashMap<RawFd, UnixListener>>,
    epoll: Epoll,
    closing: Waker,
    has_other_members: AtomicBool,
    /// The kernel cannot steer, and all members have the one socket.
    shares_socket: AtomicBool,
    /// The frames that have been passed to us.
    inbox: EventQueue<Vec<u8>>,
    lost: AtomicU64,
}

impl Member {
    /// Also returns the socket at its index.
    pub(in crate::udp) fn start(membership: Membership) -> Result<(Self, Socket), Error> {
        let Membership { address, socket_index, listener, sockets, is_founder } = membership;
        let reads_socket = is_founder || sockets.len() > 1;
        let closing = Waker::new()?;
        let inbox = EventQueue::new().map_err(Error::during("create an event queue"))?;
        let epoll = wake::watch([closing.as_fd(), listener.as_fd()])?;
        let listeners = Mutex::new([(listener.as_fd().as_raw_fd(), listener)].into());

        let shared = Arc::new(Shared {
            address,
            socket_index,
            listeners,
            epoll,
            closing,
            has_other_members: AtomicBool::new(false),
            shares_socket: AtomicBool::new(!reads_socket),
            inbox,
            lost: AtomicU64::new(0),
        });
        let start = || {
            let own =
                sockets.get(usize::from(socket_index.0)).unwrap_or(&sockets[0]).try_clone()?;
            let control = ControlThread {
                shared: Arc::clone(&shared),
                sockets,
                connections: HashMap::new(),
                receiver: Receiver::new(),
                reader: if reads_socket { Reader::NotNeeded } else { Reader::Unknown },
            };
            control.watch_for_requests()?;
            let thread =
                thread::Builder::new().name("softrnic-ctl".into()).spawn(|| control.run())?;
            Ok::<_, io::Error>((thread, own))
        };
        let (thread, own) = start().map_err(Error::during("start a thread"))?;
        let qpn_prefix = socket_index.pick_qpn_prefix();
        Ok((
            Self {
                qpn_prefix,
                reads_socket,
                shared,
                services: HashMap::new(),
                thread: Some(thread),
            },
            own,
        ))
    }

    pub(in crate::udp) fn shares_socket(&self) -> bool {
        self.shared.shares_socket.load(Relaxed)
    }

    /// Nothing, while every packet is ours.
    pub(in crate::udp) fn forwarder(&self) -> Option<Forwarder> {
        self.shared.has_other_members.load(Relaxed).then(|| self.shared.forwarder())
    }

    /// Delivers what has been passed to us, and returns whether there was anything.
    pub(in crate::udp) fn receive(&self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let mut any = false;
        for frame in std::iter::from_fn(|| self.shared.inbox.try_take(|_| ())).take(INBOX) {
            forwarder::unpack(&frame, self.shared.address.port(), deliver);
            any = true;
        }
        any
    }

    pub(in crate::udp) fn lost(&self) -> u64 {
        self.shared.lost.load(Relaxed)
    }

    /// Returns whether the service was free.
    pub(in crate::udp) fn claim(&mut self, service: ServiceId) -> io::Result<bool> {
        let Some(listener) =
            UnixListener::open(&service_socket_name(self.shared.address, service))?
        else {
            return Ok(false);
        };
        self.services.insert(service, self.shared.add_listener(listener)?);
        Ok(true)
    }

    pub(in crate::udp) fn release(&mut self, service: ServiceId) {
        if let Some(listener) =
            self.services.remove(&service).and_then(|key| self.shared.listeners.lock().remove(&key))
        {
            wake::unwatch(&self.shared.epoll, listener);
        }
    }
}

impl AsFd for Member {
    /// It is readable while [`Member::receive`] has something.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.inbox.as_fd()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.closing.wake();
        // A panic there has been printed, and there is nothing more to do about it.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn add_listener(&self, listener: UnixListener) -> io::Result<RawFd> {
        let (mut listeners, key) = (self.listeners.lock(), listener.as_fd().as_raw_fd());
        self.epoll.add(&listener, wake::readable(&listener))?;
        listeners.insert(key, listener);
        Ok(key)
    }

    fn forwarder(&self) -> Forwarder {
        Forwarder::new(self.address, self.socket_index)
    }

    fn keep(&self, frame: Vec<u8>) {
        let is_kept = self.inbox.put_if(frame, |waiting| waiting.len() < INBOX);
        self.lost.fetch_add((!is_kept).into(), Relaxed);
    }
}

struct ControlThread {
    shared: Arc<Shared>,
    sockets: Vec<Socket>,
    connections: HashMap<RawFd, UnixConnection>,
    receiver: Receiver,
    reader: Reader,
}

/// Who reads a socket that all members share.
enum Reader {
    /// Our device reads a socket itself, or this thread does.
    NotNeeded,
    Unknown,
    /// Another member, for as long as this connection to it lasts.
    Other(UnixConnection),
}

impl ControlThread {
    fn run(mut self) {
        let mut events = [EpollEvent::empty(); 16];
        let mut message = vec![0; LONGEST_FRAME];
        loop {
            let is_unsettled =
                matches!(self.reader, Reader::Unknown) && !self.find_reader().unwrap_or(false);
            let timeout = if is_unsettled { EpollTimeout::from(1_u8) } else { EpollTimeout::NONE };
            let count = self.shared.epoll.wait(&mut events, timeout).unwrap_or(0);
            for key in events[..count].iter().map(|event| event.data() as RawFd) {
                if key == self.shared.closing.as_fd().as_raw_fd() {
                    return;
                } else if self.sockets.get(FOR_REQUESTS).map(Socket::as_raw_fd) == Some(key) {
                    self.distribute(FOR_REQUESTS);
                } else if self.sockets[0].as_raw_fd() == key {
                    self.distribute(0);
                } else if let Reader::Other(connection) = &self.reader
                    && connection.0.as_raw_fd() == key
                {
                    connection.unwatch(&self.shared.epoll);
                    self.reader = Reader::Unknown;
                } else if self.connections.contains_key(&key) {
                    self.listen_to(key, &mut message);
                } else if self.accept(key).is_err() {
                    thread::sleep(ACCEPT_BACKOFF);
                }
            }
        }
    }

    /// Becomes the reader, or watches the one that there is. Returns whether it did either.
    fn find_reader(&mut self) -> io::Result<bool> {
        let name = reader_socket_name(self.shared.address);
        if let Some(listener) = UnixListener::open(&name)? {
            self.shared.epoll.add(&self.sockets[0], wake::readable(&self.sockets[0]))?;
            self.reader = Reader::NotNeeded;
            self.shared.add_listener(listener)?;
        } else if let Some(connection) = crate::unix_socket::connect(&name, AllowedUsers::SameUser)?
        {
            self.shared.epoll.add(&connection.0, wake::readable(&connection.0))?;
            self.reader = Reader::Other(connection);
        }
        Ok(!matches!(self.reader, Reader::Unknown))
    }

    /// Only one member is woken for each.
    fn watch_for_requests(&self) -> io::Result<()> {
        let Some(socket) = self.sockets.get(FOR_REQUESTS) else { return Ok(()) };
        self.shared.has_other_members.store(true, Relaxed);
        let event = EpollEvent::new(
            EpollFlags::EPOLLIN | EpollFlags::EPOLLEXCLUSIVE,
            socket.as_raw_fd() as u64,
        );
        Ok(self.shared.epoll.add(socket, event)?)
    }

    /// Reads a socket that is no member's own.
    fn distribute(&mut self, index: usize) {
        let shared = &self.shared;
        let mut forwarder = self.shared.forwarder();
        self.receiver.receive(&self.sockets[index], &envelope(shared.address), &mut |arrival| {
            if !forwarder.forwards(&arrival) {
                shared.keep(forwarder::pack(&arrival));
            }
        });
        shared.lost.fetch_add(forwarder.lost, Relaxed);
    }

    fn accept(&mut self, key: RawFd) -> io::Result<()> {
        let caller = self
            .shared
            .listeners
            .lock()
            .get(&key)
            .map_or(Ok(None), |listener| listener.accept(AllowedUsers::SameUser))?;
        if let Some(caller) = caller
            && self.connections.len() < MOST_CONNECTIONS
        {
            self.shared.epoll.add(&caller.0, wake::readable(&caller.0))?;
            self.connections.insert(caller.0.as_raw_fd(), caller);
        }
        Ok(())
    }

    fn listen_to(&mut self, key: RawFd, room: &mut [u8]) {
        let Some(caller) = self.connections.remove(&key) else { return };
        loop {
            match caller.recv(room) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.connections.insert(key, caller);
                    return;
                }
                // If the answer is lost, the caller asks again.
                Ok(JOIN_REQUEST) => _ = sockets::send(&caller, self.whole_group()),
                Err(_) => break,
                Ok(frame) => self.shared.keep(frame.into()),
            }
        }
        caller.unwatch(&self.shared.epoll);
    }

    fn whole_group(&mut self) -> io::Result<&[Socket]> {
        if self.sockets.len() > 1 || self.shared.shares_socket.load(Relaxed) {
            return Ok(&self.sockets);
        }
        if !sockets::can_steer(self.shared.address)? {
            let listener = UnixListener::open(&reader_socket_name(self.shared.address))?;
            self.shared.add_listener(listener.ok_or(io::ErrorKind::AddrInUse)?)?;
            self.shared.shares_socket.store(true, Relaxed);
            self.shared.has_other_members.store(true, Relaxed);
        } else {
            let rest = sockets::multiply(&self.sockets[0], self.shared.address)?;
            self.sockets.extend(rest);
            self.watch_for_requests()?;
            // Until all were bound and steered, the kernel chose among them by hash.
            for index in 1..self.sockets.len() {
                self.distribute(index);
            }
        }
        Ok(&self.sockets)
    }
}
