//! Sending: a ring for each addressee, made at the first packet for it.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::epoll::Epoll;
use rustc_hash::FxHashMap;
use softrnic_packet::Gid;
use softrnic_qp::{DropReason, Drops};

use super::names::{Addressee, Names};
use super::record;
use super::ring::Writer;
use crate::batch::{Fate, Slot};
use crate::door::{self, Call, Guests};
use crate::recipient::{self, Concerned, NOBODY};
use crate::{Batch, Report, wake};

/// The reader may start after this many bytes of a long batch.
const STRIDE: usize = 8 << 10;

pub(super) struct Outlets {
    names: Names,
    local: Gid,
    capacity: usize,
    open: FxHashMap<Addressee, Outlet>,
    drops: Drops,
    has_reached_anyone: bool,
    /// Where there was nobody, or why they could not be called.
    last_failure: Option<(Gid, Option<io::Error>)>,
}

struct Outlet {
    ring: Writer,
    /// It carries the bell, and ends when the reader's process does.
    call: Call,
}

/// Packets of a batch for the same addressees, with their ICRCs still to be written.
struct Run<'a> {
    batch: &'a mut Batch,
    lent: &'a [u8],
    slots: Range<usize>,
}

impl Outlets {
    pub(super) fn new(names: Names, local: Gid, capacity: usize) -> Self {
        Self {
            names,
            local,
            capacity,
            open: FxHashMap::default(),
            drops: Drops::default(),
            has_reached_anyone: false,
            last_failure: None,
        }
    }

    pub(super) fn transmit(&mut self, batch: &mut Batch, lent: &[u8], epoll: &Epoll) {
        let mut start = 0;
        while start < batch.slots.len() {
            let slots = start..start + run_length(&batch.slots[start..]);
            start = slots.end;
            self.route(&mut Run { batch, lent, slots }, epoll);
        }
    }

    fn route(&mut self, run: &mut Run<'_>, epoll: &Epoll) {
        let first = &run.batch.slots[run.slots.start];
        let gid = first.outer.envelope.destination;
        let block = first.recipient;
        let is_sent = if gid.is_multicast() {
            self.send_to_all(run, gid, self.names.members_of(gid), epoll);
            true
        } else if block != NOBODY {
            self.send(run, gid, Addressee::Device(gid, block), epoll)
        } else {
            match recipient::concerned(&run.batch.bytes[first.range.clone()]) {
                Some(Concerned::Listener(service)) => {
                    self.send(run, gid, Addressee::Listener(gid, service), epoll)
                        || self.send_to_any(run, gid, epoll)
                }
                Some(Concerned::Everyone) => {
                    self.send_to_all(run, gid, self.names.devices_at(gid), epoll)
                }
                None => self.send_to_any(run, gid, epoll),
            }
        };
        if !is_sent {
            self.last_failure.get_or_insert((gid, None));
            for slot in &mut run.batch.slots[run.slots.clone()] {
                self.drops.add(DropReason::NoNeighbour, slot.withhold().into());
            }
        }
    }

    /// Returns whether any of them is there.
    fn send_to_all(
        &mut self,
        run: &mut Run<'_>,
        gid: Gid,
        all: Vec<Addressee>,
        epoll: &Epoll,
    ) -> bool {
        let mut any = false;
        for to in all {
            any |= self.send(run, gid, to, epoll);
        }
        any
    }

    /// For what concerns no device at the address, which any of them can refuse.
    fn send_to_any(&mut self, run: &mut Run<'_>, gid: Gid, epoll: &Epoll) -> bool {
        self.names.devices_at(gid).into_iter().any(|device| self.send(run, gid, device, epoll))
    }

    /// Returns whether the addressee is there.
    fn send(&mut self, run: &mut Run<'_>, gid: Gid, to: Addressee, epoll: &Epoll) -> bool {
        if let Some(outlet) = self.open.get_mut(&to).filter(|outlet| !outlet.ring.is_closed()) {
            self.drops.add(DropReason::SocketOverflow, outlet.send(run));
            return true;
        }
        if let Some(closed) = self.open.remove(&to) {
            closed.call.unwatch(epoll);
        }
        let mut outlet = match self.dial(to, epoll) {
            Ok(Some(outlet)) => outlet,
            Ok(None) => return false,
            Err(error) => {
                self.last_failure = Some((gid, Some(error)));
                return false;
            }
        };
        self.drops.add(DropReason::SocketOverflow, outlet.send(run));
        self.open.insert(to, outlet);
        self.has_reached_anyone = true;
        true
    }

    fn dial(&self, to: Addressee, epoll: &Epoll) -> io::Result<Option<Outlet>> {
        let Some(call) = door::call(&self.names.of(to), Guests::None)? else { return Ok(None) };
        let (ring, file) = Writer::create(self.capacity)?;
        call.hand_over(&self.local.0, &[file.as_raw_fd()])?;
        epoll.add(&call.0, wake::readable(&call.0))?;
        Ok(Some(Outlet { ring, call }))
    }

    /// A reader never says anything, so its call is readable only when it has gone.
    pub(super) fn attend(&mut self, ready: RawFd, epoll: &Epoll) {
        for (_, gone) in self.open.extract_if(|_, outlet| outlet.call.0.as_raw_fd() == ready) {
            gone.call.unwatch(epoll);
        }
    }

    pub(super) fn report(&self, report: &mut Report) {
        report.drops += &self.drops;
        report.warnings.extend(match &self.last_failure {
            Some((peer, Some(error))) => Some(format!("cannot share memory with {peer}: {error}")),
            Some((peer, None)) if !self.has_reached_anyone => Some(format!(
                "there is no device at {peer}: it has to have --link shm too, with the same \
                 user and network namespace"
            )),
            _ => None,
        });
    }
}

impl Outlet {
    /// Returns how many packets there was no room for.
    fn send(&mut self, Run { batch, lent, slots }: &mut Run<'_>) -> u64 {
        let (mut lost, mut unpublished) = (0, 0);
        for index in slots.clone() {
            if batch.slots[index].fate == Fate::Withhold {
                continue;
            }
            // One packet at a time, so that the copy finds what the ICRC has brought into cache.
            batch.seal(index, lent);
            let length = record::length(&batch.slots[index]);
            match self.ring.append(length) {
                Some(room) => record::write(batch, index, lent, room),
                None => lost += 1,
            }
            unpublished += length;
            if unpublished >= STRIDE {
                self.ring.publish();
                unpublished = 0;
            }
        }
        if self.ring.finish() {
            // It fails only if the reader has bells enough, or has gone.
            let _ = self.call.say(&[0]);
        }
        lost
    }
}

/// A packet of no block goes by what it says, and so alone.
fn run_length(slots: &[Slot]) -> usize {
    let way = |slot: &Slot| (slot.outer.envelope.destination, slot.recipient);
    1 + slots[1..]
        .iter()
        .take_while(|slot| slot.recipient != NOBODY && way(slot) == way(&slots[0]))
        .count()
}
