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
        let (open, drops, has_reached_anyone, last_failure) = Default::default();
        Self { names, local, capacity, open, drops, has_reached_anyone, last_failure }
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
        let (gid, block) = (first.outer.envelope.destination, first.recipient);
        let send = |outlets: &mut Self, run: &mut Run<'_>, to| outlets.send(run, gid, to, epoll);
        let is_sent = if gid.is_multicast() {
            self.names.members_of(gid).into_iter().for_each(|member| _ = send(self, run, member));
            true
        } else if block != NOBODY {
            send(self, run, Addressee::Device(gid, block))
        } else {
            match recipient::concerned(&run.batch.bytes[first.range.clone()]) {
                Some(Concerned::Listener(service))
                    if send(self, run, Addressee::Listener(gid, service)) =>
                {
                    true
                }
                Some(Concerned::Everyone) => {
                    self.names
                        .devices_at(gid)
                        .into_iter()
                        .filter(|&device| send(self, run, device))
                        .count()
                        > 0
                }
                // Any device can refuse it.
                _ => self.names.devices_at(gid).into_iter().any(|device| send(self, run, device)),
            }
        };
        if !is_sent {
            self.last_failure.get_or_insert((gid, None));
            for slot in &mut run.batch.slots[run.slots.clone()] {
                let was_due = std::mem::replace(&mut slot.fate, Fate::Withhold) != Fate::Withhold;
                self.drops.add(DropReason::NoNeighbour, was_due.into());
            }
        }
    }

    /// Returns whether the addressee is there.
    fn send(&mut self, run: &mut Run<'_>, gid: Gid, to: Addressee, epoll: &Epoll) -> bool {
        if let Some(outlet) = self.open.get_mut(&to).filter(|outlet| !outlet.ring.is_closed()) {
            self.drops.add(DropReason::SocketOverflow, outlet.send(run));
            return true;
        }
        self.open.remove(&to).inspect(|closed| closed.call.unwatch(epoll));
        let dialled =
            self.dial(to, epoll).map_err(|error| self.last_failure = Some((gid, Some(error))));
        let Ok(Some(mut outlet)) = dialled else { return false };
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
        let gone = self.open.extract_if(|_, outlet| outlet.call.0.as_raw_fd() == ready);
        gone.for_each(|(_, outlet)| outlet.call.unwatch(epoll));
    }

    pub(super) fn report(&self, report: &mut Report) {
        report.drops += &self.drops;
        report.warnings.extend(match &self.last_failure {
            Some((peer, Some(error))) => Some(format!("cannot share memory with {peer}: {error}")),
            Some((peer, None)) if !self.has_reached_anyone => Some(format!(
                "there is no device at {peer}: it has to have --link shm too, with the same user and network namespace"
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
