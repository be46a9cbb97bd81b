//! Sending: a batch is cut into GSO trains, and the trains go in one call.
//!
//! A train is a run of packets to one device, all of one length but for a shorter last. The kernel
//! gives them the IPv4 IDs 0, 1, 2, ..., so a packet's ICRC depends on its place in its train.

use std::io::{self, IoSlice};
use std::ops::Range;

use socket2::Socket;
use softrnic_packet::Gid;
use softrnic_qp::DropReason;

use super::socket::socket_address;
use super::sys::{self, SEND_BATCH};
use super::train::Train;
use crate::batch::{MAX_HOLES, Slot};
use crate::sys::set_option;
use crate::{Batch, Outer, Report, Transmitted};

pub(super) const MAX_TRAIN_PACKETS: usize = 64;
/// A train has to fit one IPv4 datagram.
const MAX_TRAIN_BYTES: usize = 65_507;

/// A traffic class and a priority.
type Class = (u8, u8);

fn class(outer: &Outer) -> Class {
    (outer.envelope.traffic_class, outer.priority)
}

pub(super) struct Transmitter {
    gso: bool,
    interface: u32,
    /// The socket's, once it has been set.
    class: Option<Class>,
    /// The trains of the current call, as ranges of slots.
    trains: Vec<Range<usize>>,
    gso_failure: Option<io::Error>,
    last_failure: Option<(Gid, io::Error)>,
    lost: u64,
}

impl Transmitter {
    pub(super) fn new(gso: bool, interface: u32) -> Self {
        let trains = Vec::with_capacity(SEND_BATCH);
        Self { gso, interface, class: None, trains, gso_failure: None, last_failure: None, lost: 0 }
    }

    pub(super) fn transmit(&mut self, socket: &Socket, batch: &mut Batch) -> Transmitted {
        let longest = if self.gso { MAX_TRAIN_PACKETS } else { 1 };
        batch.fill_short_holes();
        batch.with_lent(|batch, lent| {
            batch.sent =
                self.send_slots(socket, batch, lent, batch.sent..batch.slots.len(), longest)
        });
        batch.outcome()
    }

    /// For a socket on which other processes set their own.
    pub(super) fn forget_class(&mut self) {
        self.class = None;
    }

    /// Returns the first slot that the kernel had no room for, or else the end of `slots`.
    fn send_slots(
        &mut self,
        socket: &Socket,
        batch: &mut Batch,
        lent: &[u8],
        mut slots: Range<usize>,
        longest: usize,
    ) -> usize {
        while self.form_trains(batch, lent, slots.clone(), longest) {
            let first = self.trains[0].clone();
            self.set_class(socket, &batch.slots[first.start].outer);
            slots.start = match self.send_trains(socket, batch, lent) {
                Ok(sent) => self.trains[sent - 1].end,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => slots.start,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return first.start,
                Err(error) => match self.recover(socket, batch, lent, first.clone(), error) {
                    blocked if blocked < first.end => return blocked,
                    end => end,
                },
            };
        }
        slots.end
    }

    /// Linux takes a priority from any IPv4 TOS, so that is set first, and not with each train. The
    /// priority chooses the queue, and the tag of a VLAN interface. Above 6 takes CAP_NET_ADMIN.
    fn set_class(&mut self, socket: &Socket, outer: &Outer) {
        let wanted @ (traffic_class, priority) = class(outer);
        if self.class.replace(wanted) != Some(wanted) {
            let (level, name) = match outer.envelope.is_ipv4() {
                true => (libc::IPPROTO_IP, libc::IP_TOS),
                false => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
            };
            let _ = set_option(socket, level, name, &i32::from(traffic_class));
            let _ = socket.set_priority(priority.into()).or_else(|_| socket.set_priority(6));
        }
    }

    /// Finds and seals the next trains of one class, and returns whether there are any.
    fn form_trains(
        &mut self,
        batch: &mut Batch,
        lent: &[u8],
        mut slots: Range<usize>,
        longest: usize,
    ) -> bool {
        self.trains.clear();
        while self.trains.len() < SEND_BATCH
            && let Some(start) = slots.find(|&index| batch.slots[index].is_due())
            && self.trains.first().is_none_or(|first| {
                class(&batch.slots[first.start].outer) == class(&batch.slots[start].outer)
            })
        {
            slots.start = start + train_length(&batch.slots[start..slots.end.min(start + longest)]);
            for (index, place) in (start..slots.start).zip(0..) {
                batch.slots[index].outer.identify(place);
                batch.seal(index, lent);
            }
            self.trains.push(start..slots.start);
        }
        !self.trains.is_empty()
    }

    fn send_trains(&self, socket: &Socket, batch: &Batch, lent: &[u8]) -> io::Result<usize> {
        // Clearing the room for a full batch would show in a lone packet's latency.
        match (self.trains.len(), lent) {
            (1, []) => self.send_within::<1, 1>(socket, batch, lent),
            _ => {
                self.send_within::<SEND_BATCH, { 2 * MAX_HOLES + SEND_BATCH }>(socket, batch, lent)
            }
        }
    }

    fn send_within<const TRAINS: usize, const PIECES: usize>(
        &self,
        socket: &Socket,
        batch: &Batch,
        lent: &[u8],
    ) -> io::Result<usize> {
        let mut pieces = [IoSlice::new(&[]); PIECES];
        let mut unused = &mut pieces[..];
        let trains = self.trains.iter().map(|train| {
            let mut count = 0;
            batch.pieces(train.clone(), lent, |piece| {
                unused[count] = IoSlice::new(piece);
                count += 1;
            });
            (self.describe(batch, train), &*unused.split_off_mut(..count).unwrap_or_default())
        });
        sys::send::<TRAINS>(socket, trains)
    }

    fn describe(&self, batch: &Batch, train: &Range<usize>) -> Train {
        let (first, last) = (&batch.slots[train.start], &batch.slots[train.end - 1]);
        let envelope = &first.outer.envelope;
        Train {
            peer: socket_address(
                envelope.destination.ip(),
                envelope.destination_port,
                self.interface,
            ),
            length: last.range.end - first.range.start,
            segment: first.range.len(),
            traffic_class: 0,
            hop_limit: envelope.hop_limit,
            flow_label: 0,
        }
    }

    /// Tries a refused train again packet by packet. If that works, GSO was at fault.
    /// Returns the slot to go on from.
    fn recover(
        &mut self,
        socket: &Socket,
        batch: &mut Batch,
        lent: &[u8],
        train: Range<usize>,
        error: io::Error,
    ) -> usize {
        let may_be_gso = matches!(
            error.raw_os_error(),
            Some(libc::EIO | libc::EINVAL | libc::EOPNOTSUPP | libc::EMSGSIZE)
        );
        if train.len() == 1 || !may_be_gso {
            return self.lose(batch, train, error);
        }
        let lost_before = self.lost;
        let end = self.send_slots(socket, batch, lent, train.clone(), 1);
        if self.lost == lost_before && end > train.start {
            self.gso = false;
            self.gso_failure = Some(error);
        }
        end
    }

    /// Returns the slot to go on from.
    fn lose(&mut self, batch: &mut Batch, slots: Range<usize>, error: io::Error) -> usize {
        let (peer, reason) =
            (batch.slots[slots.start].outer.envelope.destination, DropReason::SendFailed);
        tracing::debug!(%peer, packets = slots.len(), %reason, %error, "packets dropped");
        self.last_failure = Some((peer, error));
        for slot in &mut batch.slots[slots.clone()] {
            self.lost += u64::from(slot.withhold());
        }
        slots.end
    }

    pub(super) fn report(&self, report: &mut Report) {
        report.drops.add(DropReason::SendFailed, self.lost);
        if let Some(error) = &self.gso_failure {
            report.warnings.push(format!(
                "UDP GSO failed ({error}), so packets are sent singly, which is slower"
            ));
        }
        if let Some((peer, error)) = &self.last_failure {
            let remedy = match error.raw_os_error() {
                Some(libc::EMSGSIZE) => {
                    "; the route's MTU is smaller than the interface's: lower --mtu"
                }
                Some(libc::EINVAL | libc::ENETUNREACH) => {
                    "; choose an --addr that has a route there"
                }
                _ => "",
            };
            report.warnings.push(format!("cannot send to {peer}: {error}{remedy}"));
        }
    }
}

/// How many of `slots`, from the first, can travel as one train.
fn train_length(slots: &[Slot]) -> usize {
    let way = |Slot { outer, recipient, .. }: &Slot| {
        (outer.envelope.destination, *recipient, outer.envelope.hop_limit, class(outer))
    };
    let first = &slots[0];
    let segment = slots[0].range.len();
    let follows = |pair: &&[Slot]| {
        let (previous, slot) = (&pair[0], &pair[1]);
        previous.range.len() == segment
            && slot.range.len() <= segment
            && slot.range.end - first.range.start <= MAX_TRAIN_BYTES
            && slot.is_due()
            && way(slot) == way(first)
    };
    1 + slots.windows(2).take_while(follows).count()
}
