//! RoCEv2 packets through shared memory, between one user's processes on one host.
//!
//! A device holds a [door](crate::door) that is named after its address and block. Whoever has a
//! packet for it calls there and hands over a ring, which carries all that follows with no system
//! call. The call stays open: it wakes a reader that sleeps, and ends when either process does.

mod inlets;
mod names;
mod outlets;
mod record;
mod ring;

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};
use softrnic_packet::cm::ServiceId;
use softrnic_packet::{Gid, Mtu};
use softrnic_qp::units::Rate;
use softrnic_qp::{Block, DropReason};

use self::inlets::Inlets;
use self::names::{Addressee, Names};
use self::outlets::Outlets;
use self::ring::CAPACITIES;
use crate::door::Door;
use crate::outer::Stamp;
use crate::{Arrival, Base, Batch, Error, Kind, Link, Options, Port, Report, interface, udp, wake};

const BLOCKS: u8 = 254;
/// How often a link that is polled without a pause looks at its doors and calls.
const ROUNDS: Duration = Duration::from_micros(200);
const BUSY_CALLS: u8 = 16;
/// With no descriptor to spare, a door stays readable.
const BREATHER: Duration = Duration::from_millis(1);

pub(crate) struct Shm {
    port: Port,
    stamp: Stamp,
    names: Names,
    inlets: Inlets,
    outlets: Outlets,
    /// Of all doors and calls.
    epoll: Epoll,
    next_round: Instant,
    busy_calls: u8,
    /// Whether the driver may have slept since the last round, and so been woken by a call.
    has_slept: Cell<bool>,
    groups: Vec<(Gid, Door)>,
    _address: Option<Door>,
}

impl Shm {
    pub(crate) fn open(options: &Options) -> Result<Self, Error> {
        let attachment = interface::find(options)?;
        let names = Names::new(options.udp_port);
        let (ip, address) = take_address(&attachment.addresses, &names)
            .map_err(Error::during("open a Unix socket"))?;
        let local = udp::socket::envelope(SocketAddr::new(ip, options.udp_port));
        let epoll = wake::watch([])?;
        let mut inlets = Inlets::new(local);
        let crowded = Error::Options(format!(
            "{BLOCKS} devices have {ip} already: choose another address (--addr)"
        ));
        let block = take_block(&mut inlets, local.source, &names, &epoll)
            .map_err(Error::during("open a Unix socket"))?
            .ok_or(crowded)?;
        let capacity = (options.socket_buffer as usize)
            .clamp(*CAPACITIES.start(), *CAPACITIES.end())
            .next_power_of_two();
        let mtu = options.mtu.unwrap_or(Mtu::B4096);
        Ok(Self {
            port: Port {
                // A ring also carries the answers to its reader's own READs.
                window_bytes: (capacity / 2) as u32,
                mode: "shared memory".into(),
                ..Port::new(Kind::Shm, local.source, attachment.name, mtu)
            },
            stamp: Stamp::of_socket(local, block, options),
            outlets: Outlets::new(names.clone(), local.source, capacity),
            next_round: Instant::now(),
            busy_calls: 0,
            has_slept: Cell::new(false),
            groups: Vec::new(),
            _address: address,
            names,
            inlets,
            epoll,
        })
    }

    fn read_rings(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        self.inlets.receive(&self.epoll, |arrival| {
            let to = arrival.outer.envelope.destination;
            if to == self.port.gid || self.groups.iter().any(|(group, _)| *group == to) {
                deliver(arrival);
            }
        })
    }

    /// Lets callers in, takes their bells, and forgets those that have gone.
    fn make_round(&mut self) {
        self.has_slept.set(false);
        self.next_round = Instant::now() + ROUNDS;
        let mut events = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for ready in events[..count].iter().map(|event| event.data() as RawFd) {
            self.outlets.attend(ready, &self.epoll);
            if self.inlets.attend(ready, &self.epoll).is_err() {
                std::thread::sleep(BREATHER);
            }
        }
    }
}

pub(crate) fn probe() -> Result<(), Error> {
    ring::Writer::create(*CAPACITIES.start()).map(drop).map_err(Error::during("make shared memory"))
}

/// The first that has no device, or else the first of all.
fn take_address(choices: &[IpAddr], names: &Names) -> io::Result<(IpAddr, Option<Door>)> {
    for &ip in choices {
        if let Some(door) = Door::open(&names.of_address(ip.into()))? {
            return Ok((ip, Some(door)));
        }
    }
    Ok((choices[0], None))
}

/// Any that is free, so that a process seldom gets the numbers of one that has just ended.
fn take_block(
    inlets: &mut Inlets,
    gid: Gid,
    names: &Names,
    epoll: &Epoll,
) -> io::Result<Option<Block>> {
    let first = fastrand::u8(1..=BLOCKS);
    for block in (first..=BLOCKS).chain(1..first).map(Block) {
        let device = Addressee::Device(gid, block);
        if inlets.open_door(device, &names.of(device), epoll)? {
            return Ok(Some(block));
        }
    }
    Ok(None)
}

impl Link for Shm {
    fn port(&self) -> &Port {
        &self.port
    }

    fn new_batch(&self) -> Batch {
        Batch::new(self.stamp)
    }

    fn transmit(&mut self, batch: &mut Batch) {
        batch.with_lent(|batch, lent| self.outlets.transmit(batch, lent, &self.epoll));
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let any = self.read_rings(deliver);
        // Packets do not wait for the clock to be read, unless they never stop coming.
        self.busy_calls = if any { (self.busy_calls + 1) % BUSY_CALLS } else { 0 };
        if self.busy_calls == 0 && (self.has_slept.get() || Instant::now() >= self.next_round) {
            self.make_round();
            return any || self.read_rings(deliver);
        }
        any
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.epoll.0.as_fd()]
    }

    fn deadline(&self) -> Option<Instant> {
        self.has_slept.set(true);
        (!self.inlets.ask_for_bells()).then(Instant::now)
    }

    fn base(&mut self) -> &mut dyn Base {
        self
    }

    fn report(&self, report: &mut Report) {
        report.drops.add(DropReason::BadFrame, self.inlets.garbled);
        self.outlets.report(report);
    }
}

impl Base for Shm {
    fn block(&self) -> Block {
        self.stamp.block
    }

    fn line_rate(&self) -> Option<Rate> {
        None
    }

    fn join(&mut self, group: Gid) -> Result<(), Error> {
        let door = Door::open(&self.names.of_member(group, self.port.gid, self.stamp.block));
        let door = door.and_then(|door| door.ok_or(io::ErrorKind::AddrInUse.into()));
        self.groups.push((group, door.map_err(Error::during(format!("join {group}")))?));
        Ok(())
    }

    fn leave(&mut self, group: Gid) {
        self.groups.retain(|(joined, _)| *joined != group);
    }

    fn claim(&mut self, service: ServiceId) -> Result<bool, Error> {
        let listener = Addressee::Listener(self.port.gid, service);
        let opened = self.inlets.open_door(listener, &self.names.of(listener), &self.epoll);
        opened.map_err(Error::during("hold a port of the connection manager"))
    }

    fn release(&mut self, service: ServiceId) {
        self.inlets.close_door(Addressee::Listener(self.port.gid, service), &self.epoll);
    }
}
