//! Many devices on one address and port, with no daemon and no privilege.
//!
//! The first device binds one socket, as if it were to stay alone. When a second calls at its
//! [door](crate::door), it binds a socket for every place, and has the kernel steer each packet to
//! the place of its block (`sockets.rs`). Every member keeps all the sockets open, so the group
//! lasts for as long as any of them does, and any of them can admit the next (`doorman.rs`).
//!
//! A member holds its place, and each port that it listens on, by holding a door of that name.
//! What the kernel cannot steer is passed through those doors (`courier.rs`).
//!
//! A kernel that cannot steer at all, such as gVisor's, leaves the group with its one socket. All
//! members send from that, and one of them reads it and passes everything on, which keeps the order.

mod courier;
mod doorman;
mod sockets;

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::Socket;
use softrnic_packet::cm::ServiceId;
use softrnic_qp::Block;

pub(super) use self::courier::Courier;
pub(super) use self::doorman::Member;
use super::socket;
use crate::Error;
use crate::door::{self, Call, Door, Guests};

/// With the one for requests, 128 sockets. Each place has two blocks, from 1 to 254.
const PLACES: u8 = 127;

/// For an address whose holder shows no door, as for a moment while it starts or ends.
const GRACE: Duration = Duration::from_millis(300);
/// For members that do not answer, as when they are stopped in a debugger.
const PATIENCE: Duration = Duration::from_secs(5);

/// A member's share of the group: the index of its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place(u8);

impl Place {
    const FIRST: Self = Self(0);

    fn of(block: Block) -> Option<Self> {
        Some(Self(block.0.checked_sub(1)? % PLACES))
    }

    fn pick_block(self) -> Block {
        Block(1 + self.0 + PLACES * u8::from(fastrand::bool()))
    }

    fn all_from(first: u8) -> impl Iterator<Item = Self> {
        (first..PLACES).chain(0..first).map(Self)
    }

    fn door(self, address: SocketAddr) -> String {
        format!("softrnic/udp/{address}/place/{}", self.0)
    }
}

/// Whether the first device on an address could get this block.
pub(crate) fn is_for_first_member(block: Block) -> bool {
    Place::of(block) == Some(Place::FIRST)
}

/// Held by the member that reads a socket which all share.
fn reader_door(address: SocketAddr) -> String {
    format!("softrnic/udp/{address}/reader")
}

fn service_door(address: SocketAddr, service: ServiceId) -> String {
    format!("softrnic/udp/{address}/service/{:x}", service.0)
}

/// A place that has been taken.
pub(super) struct Seat {
    pub(super) address: SocketAddr,
    place: Place,
    door: Door,
    /// One, or the whole group's.
    sockets: Vec<Socket>,
    is_founder: bool,
}

/// Takes the first of `addresses` that is free. If there is only one, it may be shared.
pub(super) fn take_seat(addresses: &[SocketAddr]) -> Result<Seat, Error> {
    if let &[address] = addresses {
        return found_or_join(address);
    }
    let mut seats = addresses.iter().filter_map(|&address| found(address).transpose());
    seats.next().unwrap_or(Err(Error::PortTaken(addresses[0])))
}

fn found_or_join(address: SocketAddr) -> Result<Seat, Error> {
    let start = Instant::now();
    let mut has_members = false;
    while start.elapsed() < if has_members { PATIENCE } else { GRACE } {
        if let Some(seat) = found(address)? {
            return Ok(seat);
        }
        for member in members(address) {
            has_members = true;
            // Briefly at first, since another member may answer sooner.
            let wait = start.elapsed().clamp(GRACE / 3, PATIENCE / 10);
            let answer = sockets::receive(&member, wait);
            match answer.map_err(Error::during(format!("share UDP {address}")))? {
                Some(sockets) => return join(address, sockets),
                None if start.elapsed() > PATIENCE => break,
                None => {}
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(if has_members { Error::NotAdmitted { address } } else { Error::PortTaken(address) })
}

pub(super) fn found(address: SocketAddr) -> Result<Option<Seat>, Error> {
    let attempt = || {
        let socket = socket::create(address)?;
        let place = Place::FIRST;
        match socket.bind(&address.into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound?,
        }
        let door = Door::open(&place.door(address))?;
        Ok::<_, io::Error>(door.map(|door| Seat {
            address,
            place,
            door,
            sockets: vec![socket],
            is_founder: true,
        }))
    };
    attempt().map_err(Error::during(format!("bind to UDP {address}")))
}

fn members(address: SocketAddr) -> impl Iterator<Item = Call> {
    let doors = Place::all_from(fastrand::u8(..PLACES)).map(move |place| place.door(address));
    doors.filter_map(|name| door::call(&name, Guests::None).ok()?)
}

/// Any free place, so that a process seldom gets the numbers of one that has just ended.
fn join(address: SocketAddr, sockets: Vec<Socket>) -> Result<Seat, Error> {
    for place in Place::all_from(fastrand::u8(..PLACES)) {
        let door = Door::open(&place.door(address))
            .map_err(Error::during(format!("share UDP {address}")))?;
        if let Some(door) = door {
            if sockets.len() > 1 {
                sockets::discard_waiting(&sockets[usize::from(place.0)]);
            }
            return Ok(Seat { address, place, door, sockets, is_founder: false });
        }
    }
    Err(Error::Crowded { address, limit: PLACES.into() })
}
