//! The links that write whole frames. They differ only in their [`Medium`].
//!
//! ```text
//!  engine <-> FrameLink <-> raw, xdp or tap <-> wire
//!                 │                              │
//!             Neighbours <── a thread ── the kernel's tables, or ARP, NDP and TCP of its own
//! ```

mod claim;
mod filter;
mod groups;
mod identity;
mod open;
mod packet_socket;
mod raw;
mod tap;
mod unframe;
pub(crate) mod xdp;

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use softrnic_packet::{Gid, Mac, Pause, Vlan};
use softrnic_qp::units::Rate;
use softrnic_qp::{Block, DropReason, Drops, Priorities};

use self::groups::Groups;
pub(crate) use self::identity::Identity;
pub(crate) use self::packet_socket::PacketSocket;
pub(crate) use self::tap::open_tun;
use self::unframe::{Refusal, unframe};
use crate::batch::{Fate, Slot};
use crate::host::Forwarder;
use crate::neighbour::Keeper;
use crate::outer::Stamp;
use crate::pauses::Pauses;
use crate::{Arrival, Base, Batch, Error, Link, Neighbours, PauseFrame, Port, Report, Tcp, sys};

/// Ethernet with a tag, IPv6 and UDP.
const LONGEST_HEADERS: usize = 18 + 48;
/// How many frames go to a medium at once.
const BURST: usize = 64;
const MOST_LOOPED: usize = 4096;

/// A frame in pieces: outer headers, transport headers, a lent payload, and the ICRC.
type Pieces<'a> = [&'a [u8]; 4];

/// Takes a frame, and the VLAN tag that the kernel has taken off it.
type Deliver<'a> = dyn FnMut(&[u8], Option<Vlan>) + 'a;

/// Something that carries Ethernet frames.
trait Medium: Send {
    /// Sends up to [`BURST`] frames. Returns how many went, or why the first did not.
    fn send(&mut self, frames: &[Pieces<'_>]) -> io::Result<usize>;
    /// Hands over a bounded batch without blocking, and returns whether there was anything.
    fn receive(&mut self, deliver: &mut Deliver<'_>) -> bool;
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
    /// Has it bring the RoCE frames of multicast groups too, if it does not already.
    fn hear_groups(&mut self, _: &Identity) -> io::Result<()> {
        Ok(())
    }

    /// How many frames it has had no room for.
    fn overflow(&self) -> u64;
}

pub(crate) struct FrameLink {
    medium: Box<dyn Medium>,
    port: Port,
    identity: Identity,
    stamp: Stamp,
    keeper: Keeper,
    groups: Groups,
    tcp: Option<Tcp>,
    /// On tap, frames of other protocols come this way too.
    forwarder: Option<Forwarder>,
    /// A wire does not return what is sent to its own end.
    looped: VecDeque<Vec<u8>>,
    pauses: Pauses,
    drops: Drops,
    last_failure: Option<io::Error>,
    _claim: claim::Claim,
}

impl FrameLink {
    /// Gives each packet its next hop. Withheld ones get it too, for the capture.
    fn address(&mut self, slots: &mut [Slot]) {
        let mut latest: Option<(Gid, Option<Mac>)> = None;
        for slot in slots {
            let peer = slot.outer.envelope.destination;
            let mac = match latest {
                Some((gid, mac)) if gid == peer => mac,
                _ => self.next_hop(peer),
            };
            latest = Some((peer, mac));
            let mut ethernet = self.identity.ethernet(mac.unwrap_or_default());
            if let Some(tag) = &mut ethernet.vlans[0] {
                tag.priority = slot.outer.priority;
            }
            slot.outer.ethernet = Some(ethernet);
            if mac.is_none() && slot.withhold() {
                self.drops.add(DropReason::NoNeighbour, 1);
            }
        }
    }

    fn next_hop(&self, peer: Gid) -> Option<Mac> {
        if peer == self.identity.gid {
            Some(self.identity.mac)
        } else if peer.is_multicast() {
            Some(Mac::of_group(peer))
        } else {
            self.keeper.neighbours.look_up(peer)
        }
    }

    /// An interface's MAC address can change, as when a bond fails over. Frames then look bad.
    fn follow_the_interface(&mut self) {
        if let Ok(Some(mac)) = sys::mac(&self.port.interface) {
            self.identity.mac = mac;
            self.port.mac = Some(mac);
        }
    }

    fn send_burst(&mut self, batch: &Batch, slots: &[Slot], lent: &[u8]) {
        let mut rooms = [[0; LONGEST_HEADERS]; BURST];
        let mut frames = [Pieces::default(); BURST];
        let mut count = 0;
        for (slot, room) in slots.iter().filter(|slot| slot.fate != Fate::Withhold).zip(&mut rooms)
        {
            let ethernet = slot.outer.ethernet.unwrap_or_default();
            let hole = slot.hole();
            let length = slot
                .outer
                .network()
                .emit(&ethernet, slot.range.len(), room)
                .expect("the room holds any headers");
            let frame = [
                &room[..length],
                &batch.bytes[slot.range.start..hole.start],
                &lent[slot.lent.clone()],
                &batch.bytes[hole.end..slot.range.end],
            ];
            let to = slot.outer.envelope.destination;
            let is_to_us = to == self.identity.gid;
            if !self.identity.is_on_loopback && (is_to_us || self.groups.has(to)) {
                self.loop_back(&frame);
            }
            if self.identity.is_on_loopback || !is_to_us {
                frames[count] = frame;
                count += 1;
            }
        }
        self.send_frames(&frames[..count]);
    }

    fn loop_back(&mut self, frame: &Pieces<'_>) {
        if self.looped.len() < MOST_LOOPED {
            self.looped.push_back(frame.concat());
        } else {
            self.drops.add(DropReason::SocketOverflow, 1);
        }
    }

    fn send_frames(&mut self, mut frames: &[Pieces<'_>]) {
        while !frames.is_empty() {
            let done = self.medium.send(frames).unwrap_or_else(|error| {
                // After a wait that was in vain, waiting again for each frame would hang us.
                let lost = if error.kind() == io::ErrorKind::WouldBlock { frames.len() } else { 1 };
                self.drops.add(DropReason::SendFailed, lost as u64);
                self.last_failure = Some(error);
                lost
            });
            frames = &frames[done..];
        }
    }
}

impl Link for FrameLink {
    fn port(&self) -> &Port {
        &self.port
    }

    fn new_batch(&self) -> Batch {
        Batch::new(self.stamp)
    }

    fn transmit(&mut self, batch: &mut Batch) {
        self.address(&mut batch.slots);
        batch.with_lent(|batch, lent| {
            // A burst at a time, so that the medium copies what the ICRC has brought into cache.
            for start in (0..batch.slots.len()).step_by(BURST) {
                let burst = start..batch.slots.len().min(start + BURST);
                for index in burst.clone() {
                    if batch.slots[index].fate != Fate::Withhold {
                        batch.seal(index, lent);
                    }
                }
                self.send_burst(batch, &batch.slots[burst], lent);
            }
        });
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let refused = self.drops.get(DropReason::BadFrame);
        let mut take = |frame: &[u8], stripped| {
            let unframed = unframe(&self.identity, &self.groups, frame, stripped, deliver);
            match unframed {
                Ok(()) => {}
                Err(Refusal::Bad) => self.drops.add(DropReason::BadFrame, 1),
                Err(Refusal::Foreign) => {
                    let is_pause = self.pauses.hear(frame);
                    if !is_pause && let Some(forwarder) = &self.forwarder {
                        forwarder.forward(frame);
                    }
                }
            }
        };
        let any_looped = !self.looped.is_empty();
        for frame in self.looped.drain(..) {
            take(&frame, None);
        }
        let any = self.medium.receive(&mut take) || any_looped;
        if self.drops.get(DropReason::BadFrame) > refused && !self.identity.owns_mac {
            self.follow_the_interface();
        }
        any
    }

    fn take_pause(&mut self) -> Option<PauseFrame> {
        self.pauses.take()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.medium.descriptors()
    }

    fn deadline(&self) -> Option<Instant> {
        (!self.looped.is_empty()).then(Instant::now)
    }

    fn base(&mut self) -> &mut dyn Base {
        self
    }

    fn report(&self, report: &mut Report) {
        report.drops += &self.drops;
        report.drops.add(DropReason::SocketOverflow, self.medium.overflow());
        report.warnings.extend(self.keeper.neighbours.warning());
        if let Some(error) = &self.last_failure {
            let name = &self.port.interface;
            report.warnings.push(format!(
                "cannot send on {name}: {error}; check that it is up, and has the same MTU as its \
                 peer"
            ));
        }
    }
}

impl Base for FrameLink {
    fn block(&self) -> Block {
        self.stamp.block
    }

    fn line_rate(&self) -> Option<Rate> {
        sys::line_rate(&self.port.interface)
    }

    fn priorities(&self) -> Priorities {
        self.stamp.priorities()
    }

    fn send_pause(&mut self, pause: Pause) -> Option<PauseFrame> {
        let frame = pause.to_frame(self.identity.mac);
        self.send_frames(&[[&frame, &[], &[], &[]]]);
        Some(frame)
    }

    fn join(&mut self, group: Gid) -> Result<(), Error> {
        if self.identity.roce_v1 {
            return Err(Error::Options("multicast needs RoCEv2 (--roce)".into()));
        }
        let joined = self.medium.hear_groups(&self.identity).and_then(|()| self.groups.join(group));
        joined.map_err(Error::during(format!("join {group}")))
    }

    fn leave(&mut self, group: Gid) {
        self.groups.leave(group);
    }

    fn neighbours(&self) -> Option<Neighbours> {
        Some(self.keeper.neighbours.clone())
    }

    fn tcp(&self) -> Option<Tcp> {
        self.tcp.clone()
    }
}

impl Drop for FrameLink {
    /// TCP may have last words to deliver, and on tap their ACKs come through here.
    fn drop(&mut self) {
        self.keeper.neighbours.close();
        while self.forwarder.is_some() && !self.keeper.has_ended() {
            self.receive(&mut |_| ());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
