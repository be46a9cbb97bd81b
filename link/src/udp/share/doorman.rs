//! A member of a group, and the thread that answers its doors whatever its program is doing.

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
use softrnic_qp::Block;

use super::sockets::{self, FOR_REQUESTS, PLEA};
use super::{Courier, Place, Seat, courier, reader_door, service_door};
use crate::door::{Call, Door, Guests};
use crate::udp::receive::Receiver;
use crate::udp::socket::envelope;
use crate::{Arrival, Error, EventQueue, LONGEST_FRAME, Waker, wake};

const INBOX: usize = 1024;
const MOST_CALLS: usize = 256;
/// With no descriptor to spare, a door stays readable.
const BREATHER: Duration = Duration::from_millis(10);

pub(in crate::udp) struct Member {
    pub(in crate::udp) block: Block,
    /// If not, its packets all come through [`Member::receive`].
    pub(in crate::udp) reads_socket: bool,
    shared: Arc<Shared>,
    services: HashMap<ServiceId, RawFd>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    address: SocketAddr,
    place: Place,
    doors: Mutex<HashMap<RawFd, Door>>,
    epoll: Epoll,
    closing: Waker,
    has_company: AtomicBool,
    /// The kernel cannot steer, and all members have the one socket.
    shares_socket: AtomicBool,
    /// The frames that have been passed to us.
    inbox: EventQueue<Vec<u8>>,
    lost: AtomicU64,
}

impl Member {
    /// Also returns the socket of its place.
    pub(in crate::udp) fn start(seat: Seat) -> Result<(Self, Socket), Error> {
        let Seat { address, place, door, sockets, is_founder } = seat;
        let reads_socket = is_founder || sockets.len() > 1;
        let closing = Waker::new()?;
        let inbox = EventQueue::new().map_err(Error::during("create an event queue"))?;
        let epoll = wake::watch([closing.as_fd(), door.as_fd()])?;
        let doors = Mutex::new([(door.as_fd().as_raw_fd(), door)].into());

        let shared = Arc::new(Shared {
            address,
            place,
            doors,
            epoll,
            closing,
            has_company: AtomicBool::new(false),
            shares_socket: AtomicBool::new(!reads_socket),
            inbox,
            lost: AtomicU64::new(0),
        });
        let start = || {
            let own = sockets.get(usize::from(place.0)).unwrap_or(&sockets[0]).try_clone()?;
            let doorman = Doorman {
                shared: Arc::clone(&shared),
                sockets,
                calls: HashMap::new(),
                receiver: Receiver::new(),
                reader: if reads_socket { Reader::NotNeeded } else { Reader::Unknown },
            };
            doorman.watch_for_requests()?;
            let thread =
                thread::Builder::new().name("softrnic-door".into()).spawn(|| doorman.run())?;
            Ok::<_, io::Error>((thread, own))
        };
        let (thread, own) = start().map_err(Error::during("start a thread"))?;
        let block = place.pick_block();
        Ok((
            Self { block, reads_socket, shared, services: HashMap::new(), thread: Some(thread) },
            own,
        ))
    }

    pub(in crate::udp) fn shares_socket(&self) -> bool {
        self.shared.shares_socket.load(Relaxed)
    }

    /// Nothing, while every packet is ours.
    pub(in crate::udp) fn courier(&self) -> Option<Courier> {
        self.shared.has_company.load(Relaxed).then(|| self.shared.courier())
    }

    /// Delivers what has been passed to us, and returns whether there was anything.
    pub(in crate::udp) fn receive(&self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let mut any = false;
        for frame in std::iter::from_fn(|| self.shared.inbox.try_take(|_| ())).take(INBOX) {
            courier::unpack(&frame, self.shared.address.port(), deliver);
            any = true;
        }
        any
    }

    pub(in crate::udp) fn lost(&self) -> u64 {
        self.shared.lost.load(Relaxed)
    }

    /// Returns whether the service was free.
    pub(in crate::udp) fn claim(&mut self, service: ServiceId) -> io::Result<bool> {
        let Some(door) = Door::open(&service_door(self.shared.address, service))? else {
            return Ok(false);
        };
        self.services.insert(service, self.shared.add_door(door)?);
        Ok(true)
    }

    pub(in crate::udp) fn release(&mut self, service: ServiceId) {
        if let Some(door) =
            self.services.remove(&service).and_then(|key| self.shared.doors.lock().remove(&key))
        {
            wake::unwatch(&self.shared.epoll, door);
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
    fn add_door(&self, door: Door) -> io::Result<RawFd> {
        let (mut doors, key) = (self.doors.lock(), door.as_fd().as_raw_fd());
        self.epoll.add(&door, wake::readable(&door))?;
        doors.insert(key, door);
        Ok(key)
    }

    fn courier(&self) -> Courier {
        Courier::new(self.address, self.place)
    }

    fn keep(&self, frame: Vec<u8>) {
        let is_kept = self.inbox.put_if(frame, |waiting| waiting.len() < INBOX);
        self.lost.fetch_add((!is_kept).into(), Relaxed);
    }
}

struct Doorman {
    shared: Arc<Shared>,
    sockets: Vec<Socket>,
    calls: HashMap<RawFd, Call>,
    receiver: Receiver,
    reader: Reader,
}

/// Who reads a socket that all members share.
enum Reader {
    /// Our device reads a socket itself, or this thread does.
    NotNeeded,
    Unknown,
    /// Another member, for as long as this connection to it lasts.
    Other(Call),
}

impl Doorman {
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
                } else if let Reader::Other(call) = &self.reader
                    && call.0.as_raw_fd() == key
                {
                    call.unwatch(&self.shared.epoll);
                    self.reader = Reader::Unknown;
                } else if self.calls.contains_key(&key) {
                    self.listen_to(key, &mut message);
                } else if self.answer_door(key).is_err() {
                    thread::sleep(BREATHER);
                }
            }
        }
    }

    /// Becomes the reader, or watches the one that there is. Returns whether it did either.
    fn find_reader(&mut self) -> io::Result<bool> {
        let name = reader_door(self.shared.address);
        if let Some(door) = Door::open(&name)? {
            self.shared.epoll.add(&self.sockets[0], wake::readable(&self.sockets[0]))?;
            self.reader = Reader::NotNeeded;
            self.shared.add_door(door)?;
        } else if let Some(call) = crate::door::call(&name, Guests::None)? {
            self.shared.epoll.add(&call.0, wake::readable(&call.0))?;
            self.reader = Reader::Other(call);
        }
        Ok(!matches!(self.reader, Reader::Unknown))
    }

    /// Only one member is woken for each.
    fn watch_for_requests(&self) -> io::Result<()> {
        let Some(socket) = self.sockets.get(FOR_REQUESTS) else { return Ok(()) };
        self.shared.has_company.store(true, Relaxed);
        let event = EpollEvent::new(
            EpollFlags::EPOLLIN | EpollFlags::EPOLLEXCLUSIVE,
            socket.as_raw_fd() as u64,
        );
        Ok(self.shared.epoll.add(socket, event)?)
    }

    /// Reads a socket that is no member's own.
    fn distribute(&mut self, index: usize) {
        let shared = &self.shared;
        let mut courier = self.shared.courier();
        self.receiver.receive(&self.sockets[index], &envelope(shared.address), &mut |arrival| {
            if !courier.passes_on(&arrival) {
                shared.keep(courier::pack(&arrival));
            }
        });
        shared.lost.fetch_add(courier.lost, Relaxed);
    }

    fn answer_door(&mut self, key: RawFd) -> io::Result<()> {
        let caller =
            self.shared.doors.lock().get(&key).map_or(Ok(None), |door| door.admit(Guests::None))?;
        if let Some(caller) = caller
            && self.calls.len() < MOST_CALLS
        {
            self.shared.epoll.add(&caller.0, wake::readable(&caller.0))?;
            self.calls.insert(caller.0.as_raw_fd(), caller);
        }
        Ok(())
    }

    fn listen_to(&mut self, key: RawFd, room: &mut [u8]) {
        let Some(caller) = self.calls.remove(&key) else { return };
        loop {
            match caller.hear(room) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.calls.insert(key, caller);
                    return;
                }
                // If the answer is lost, the caller asks again.
                Ok(PLEA) => _ = sockets::send(&caller, self.whole_group()),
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
            let door = Door::open(&reader_door(self.shared.address))?;
            self.shared.add_door(door.ok_or(io::ErrorKind::AddrInUse)?)?;
            self.shared.shares_socket.store(true, Relaxed);
            self.shared.has_company.store(true, Relaxed);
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
