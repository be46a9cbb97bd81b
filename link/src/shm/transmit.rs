//! Sending: a ring for each addressee, made when there is first a packet for it.
//!
//! The rings share one budget of memory, so that all-to-all traffic does not take memory in
//! proportion to the square of the processes.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::epoll::Epoll;
use rustc_hash::FxHashMap;
use softrnic_packet::Gid;
use softrnic_qp::{DropReason, Drops, Peer, Room, Time};

use super::Conduct;
use super::names::{Addressee, Names};
use super::ring::CAPACITIES;
use super::tx_ring::{TxRing, timestamp};
use crate::batch::{Fate, Slot};
use crate::recipient::{self, Concerned, NOBODY};
use crate::unix_socket::{self, AllowedUsers};
use crate::{Batch, Report, wake};

/// A device that was not there is looked for again after this, or twice this.
const ABSENCE: Duration = Duration::from_millis(100);
/// One that has refused a ring is left to UDP for this long, since each try loses packets.
const REFUSAL: Duration = Duration::from_secs(10);

pub(super) struct TxRings {
    names: Names,
    local: Gid,
    conduct: Conduct,
    budget: usize,
    open: FxHashMap<Addressee, TxRing>,
    /// Those that have been found full, and have not had room since.
    full: Vec<Addressee>,
    /// With the time at which to look for each again.
    absent: FxHashMap<Addressee, Time>,
    next_absent_sweep: Time,
    /// The shares have changed, or some ring still holds more memory than its own.
    needs_trim: bool,
    rings_at_trim: usize,
    drops: Drops,
    has_reached_anyone: bool,
    /// Where there was nobody, or why they could not be called.
    last_failure: Option<(Gid, Option<io::Error>)>,
}

/// Packets of a batch for the same addressees.
struct Run<'a> {
    now: Time,
    batch: &'a mut Batch,
    slots: Range<usize>,
    control: &'a Epoll,
}

impl TxRings {
    pub(super) fn new(names: Names, local: Gid, conduct: Conduct, budget: usize) -> Self {
        Self {
            names,
            local,
            conduct,
            budget,
            open: FxHashMap::default(),
            full: Vec::new(),
            absent: FxHashMap::default(),
            next_absent_sweep: Time::ZERO,
            needs_trim: false,
            rings_at_trim: 0,
            drops: Drops::default(),
            has_reached_anyone: false,
            last_failure: None,
        }
    }

    /// The bytes that each of so many rings may use.
    pub(super) fn share(&self, rings: usize) -> usize {
        (self.budget / rings.max(1)).clamp(*CAPACITIES.start(), *CAPACITIES.end())
    }

    /// Nothing, if no ring leads there.
    #[inline]
    pub(super) fn room_for(
        &mut self,
        now: Time,
        peer: Peer,
        is_datagram: bool,
        control: &Epoll,
    ) -> Option<Room> {
        if !peer.gid.is_multicast() {
            return self.room_at(
                now,
                Addressee::Device(peer.gid, peer.qpn_prefix),
                is_datagram,
                control,
            );
        }
        let members = self.members_of(peer.gid).into_iter();
        let rooms = members.filter_map(|member| self.room_at(now, member, is_datagram, control));
        rooms.min_by_key(|room| room.bytes)
    }

    #[inline]
    fn room_at(
        &mut self,
        now: Time,
        to: Addressee,
        is_datagram: bool,
        control: &Epoll,
    ) -> Option<Room> {
        let (room, has_filled) = self.with_ring(now, to, control, |ring| {
            let was_full = ring.is_full();
            (ring.room(now, is_datagram), !was_full && ring.is_full())
        })?;
        if has_filled && !self.full.contains(&to) {
            self.full.push(to);
        }
        Some(room)
    }

    /// Beside UDP, multicast goes by that, since the kernel knows the members.
    fn members_of(&self, group: Gid) -> Vec<Addressee> {
        if self.conduct.has_udp { Vec::new() } else { self.names.members_of(group) }
    }

    pub(super) fn has_unanswered(&self, peer: Peer, sent: Time) -> bool {
        let ring = self.open.get(&Addressee::Device(peer.gid, peer.qpn_prefix));
        ring.is_some_and(|ring| {
            !ring.writer.is_closed() && ring.writer.has_unanswered(timestamp(sent))
        })
    }

    /// Returns whether any packets are left for UDP.
    pub(super) fn transmit(&mut self, now: Time, batch: &mut Batch, control: &Epoll) -> bool {
        let (mut start, mut any_left) = (batch.sent, false);
        while start < batch.slots.len() {
            let slots = start..start + run_length(&batch.slots[start..]);
            start = slots.end;
            let is_sent = self.route(&mut Run { now, batch, slots: slots.clone(), control });
            let due = batch.slots[slots].iter_mut().filter(|slot| slot.is_due());
            match (is_sent, self.conduct.has_udp) {
                (true, _) => due.for_each(|slot| slot.fate = Fate::Sent),
                (false, true) => any_left = true,
                (false, false) => due.for_each(|slot| self.drop_for_nobody(slot)),
            }
        }
        if std::mem::replace(&mut self.rings_at_trim, self.open.len()) != self.open.len() {
            self.trim();
        }
        any_left
    }

    fn drop_for_nobody(&mut self, slot: &mut Slot) {
        let peer = slot.outer.envelope.destination;
        tracing::debug!(%peer, reason = %DropReason::NoNeighbour, "packet dropped");
        self.last_failure.get_or_insert((peer, None));
        self.drops.add(DropReason::NoNeighbour, slot.withhold().into());
    }

    /// Returns whether the packets need go nowhere else.
    fn route(&mut self, run: &mut Run<'_>) -> bool {
        let first = &run.batch.slots[run.slots.start];
        let (gid, is_alone) = (first.outer.envelope.destination, !self.conduct.has_udp);
        if gid.is_multicast() {
            self.send_to_all(run, self.members_of(gid));
            return is_alone;
        } else if first.recipient != NOBODY {
            return self.send(run, Addressee::Device(gid, first.recipient));
        }
        match recipient::concerned(&run.batch.bytes[first.range.clone()]) {
            Some(Concerned::Listener(service)) => {
                self.send(run, Addressee::Listener(gid, service))
                    || is_alone && self.send_to_any(run, gid)
            }
            // Beside UDP, the one that it is meant for may be on either link.
            Some(Concerned::Everyone) => {
                self.send_to_all(run, self.names.devices_at(gid)) && is_alone
            }
            None => is_alone && self.send_to_any(run, gid),
        }
    }

    /// Returns whether any of them is there.
    fn send_to_all(&mut self, run: &mut Run<'_>, all: Vec<Addressee>) -> bool {
        all.into_iter().filter(|&to| self.send(run, to)).count() > 0
    }

    /// For what concerns no device at the address, which any of them can refuse.
    fn send_to_any(&mut self, run: &mut Run<'_>, gid: Gid) -> bool {
        self.names.devices_at(gid).into_iter().any(|device| self.send(run, device))
    }

    /// Returns whether the addressee is there.
    #[inline]
    fn send(&mut self, run: &mut Run<'_>, to: Addressee) -> bool {
        let (now, icrc) = (run.now, self.conduct.needs_icrc);
        let send = |ring: &mut TxRing| ring.send(now, run.batch, run.slots.clone(), icrc);
        let Some(lost) = self.with_ring(now, to, run.control, send) else { return false };
        if lost > 0 {
            let reason = DropReason::SocketOverflow;
            tracing::debug!(peer = %to.gid(), packets = lost, %reason, "packets dropped");
            self.drops.add(reason, lost);
        }
        true
    }

    #[inline]
    fn with_ring<T>(
        &mut self,
        now: Time,
        to: Addressee,
        control: &Epoll,
        act: impl FnOnce(&mut TxRing) -> T,
    ) -> Option<T> {
        match self.open.get_mut(&to).filter(|ring| !ring.writer.is_closed()) {
            Some(ring) => Some(act(ring)),
            None => self.connect(now, to, control).map(act),
        }
    }

    fn connect(&mut self, now: Time, to: Addressee, control: &Epoll) -> Option<&mut TxRing> {
        self.close(now, to, control);
        if now >= self.next_absent_sweep {
            self.absent.retain(|_, until| now < *until);
            self.next_absent_sweep = now + ABSENCE;
        }
        if self.absent.contains_key(&to) {
            return None;
        }
        match self.dial(to, control) {
            Ok(Some(mut ring)) => {
                ring.writer.set_limit(self.share(self.open.len() + 1));
                tracing::info!(peer = %to.gid(), "connected through shared memory");
                self.open.insert(to, ring);
                self.has_reached_anyone = true;
                self.needs_trim = true;
                return self.open.get_mut(&to);
            }
            Ok(None) => {}
            Err(error) => self.last_failure = Some((to.gid(), Some(error))),
        }
        // A listener may come at any moment, and is asked for seldom.
        if let Addressee::Device(..) = to {
            self.absent.insert(to, now + ABSENCE);
        }
        None
    }

    fn dial(&self, to: Addressee, control: &Epoll) -> io::Result<Option<TxRing>> {
        let Some(connection) = unix_socket::connect(&self.names.of(to), AllowedUsers::SameUser)?
        else {
            return Ok(None);
        };
        let ring = TxRing::create(connection, self.local, self.share(1).next_power_of_two())?;
        control.add(&ring.connection.0, wake::readable(&ring.connection.0))?;
        Ok(Some(ring))
    }

    fn close(&mut self, now: Time, to: Addressee, control: &Epoll) {
        if let Some(mut ring) = self.open.remove(&to) {
            if self.conduct.has_udp
                && matches!(to, Addressee::Device(..))
                && ring.writer.was_never_read()
            {
                self.absent.insert(to, now + REFUSAL);
            }
            tracing::info!(peer = %to.gid(), "a peer has left shared memory");
            ring.connection.unwatch(control);
            self.needs_trim = true;
        }
    }

    /// Only between batches, since it takes away room that the engine may have been promised.
    pub(super) fn trim(&mut self) {
        if std::mem::take(&mut self.needs_trim) {
            let share = self.share(self.open.len());
            for ring in self.open.values_mut() {
                ring.writer.set_limit(share);
                self.needs_trim |= !ring.writer.trim();
            }
        }
    }

    /// A reader speaks only to say that it has made room.
    pub(super) fn on_readable(&mut self, now: Time, descriptor: RawFd, control: &Epoll) {
        let is_it = |(_, ring): &(_, &TxRing)| ring.connection.0.as_raw_fd() == descriptor;
        if let Some((&to, ring)) = self.open.iter().find(is_it)
            && let Err(error) = ring.connection.recv(&mut [0])
            && error.kind() != io::ErrorKind::WouldBlock
        {
            self.close(now, to, control);
        }
    }

    /// Follows the rings that are full, whether or not a queue pair still waits for them.
    #[inline]
    pub(super) fn check_full(&mut self, now: Time) {
        self.full.retain(|to| {
            self.open.get_mut(to).is_some_and(|ring| {
                ring.room(now, false);
                ring.is_full()
            })
        });
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.full.iter().filter_map(|to| self.open.get(to)?.deadline()).min()
    }

    /// Returns false if a ring that was full has room.
    pub(super) fn arm(&mut self) -> bool {
        self.trim();
        self.full.iter().all(|to| self.open.get_mut(to).is_some_and(TxRing::arm))
    }

    pub(super) fn report(&self, report: &mut Report) {
        report.drops += &self.drops;
        report.warnings.extend(match &self.last_failure {
            Some((peer, Some(error))) => Some(format!("cannot share memory with {peer}: {error}")),
            Some((peer, None)) if !self.has_reached_anyone => Some(format!(
                "there is no device at {peer}: it has to have --link shm or auto, with the same \
                 user and network namespace"
            )),
            _ => None,
        });
    }
}

/// A packet with no QPN prefix goes by what it says, and so alone.
fn run_length(slots: &[Slot]) -> usize {
    let way = |slot: &Slot| (slot.outer.envelope.destination, slot.recipient);
    1 + slots[1..]
        .iter()
        .take_while(|slot| slot.recipient != NOBODY && way(slot) == way(&slots[0]))
        .count()
}
