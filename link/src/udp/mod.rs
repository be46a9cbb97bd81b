//! RoCEv2 from an ordinary UDP socket, with no privileges.
//!
//! The kernel writes the IP and UDP headers, and the ICRC covers them. `socket.rs` makes what the
//! kernel writes predictable, and `identification.rs` recovers what it hides on the way in.

mod groups;
mod identification;
mod receive;
mod share;
pub(crate) mod socket;
mod sys;
mod train;
mod transmit;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::Socket;
use softrnic_packet::cm::ServiceId;
use softrnic_packet::{Envelope, Gid};
use softrnic_qp::units::Rate;
use softrnic_qp::{Block, DropReason};

use self::groups::Groups;
use self::receive::Receiver;
use self::share::Member;
use self::socket::socket_address;
use self::transmit::Transmitter;
use crate::outer::Stamp;
use crate::{Arrival, Base, Batch, Error, Kind, Link, Options, Port, Report, interface};

pub(crate) struct Udp {
    socket: Socket,
    member: Member,
    groups: Groups,
    port: Port,
    /// Our own address and port, at both ends.
    local: Envelope,
    stamp: Stamp,
    transmitter: Transmitter,
    receiver: Receiver,
    /// The socket may have had other holders, and counts on from theirs.
    dropped_before: u32,
    not_passed_on: u64,
}

impl Udp {
    pub(crate) fn open(options: &Options) -> Result<Self, Error> {
        let attachment = interface::find(options)?;
        let at = |&ip| socket_address(ip, options.udp_port, attachment.index);
        let addresses: Vec<_> = attachment.addresses.iter().map(at).collect();
        let carried = crate::sys::mtu(&attachment.name)
            .map_err(Error::during(format!("read the MTU of {}", attachment.name)))?;
        let headers = socket::envelope(addresses[0]).wire_len();
        let mtu = interface::path_mtu(options.mtu, headers, &attachment.name, carried)?;

        let seat = share::take_seat(&addresses)?;
        let address = seat.address;
        let local = socket::envelope(seat.address);
        let (member, socket) = Member::start(seat)?;
        let buffer = socket::set_buffers(&socket, options.socket_buffer)
            .and_then(|()| socket::send_multicast_from(&socket, address, attachment.index))
            .and_then(|()| socket.recv_buffer_size())
            .map_err(Error::during("set up a UDP socket"))?;
        Ok(Self {
            port: Port {
                // The kernel charges a lone datagram up to twice its size. The peer's buffer is
                // not known, and is taken to be like ours.
                window_bytes: (buffer / 2) as u32,
                mode: "a UDP socket".into(),
                ..Port::new(Kind::Udp, local.source, attachment.name, mtu)
            },
            stamp: Stamp::of_socket(local, member.block, options),
            local,
            groups: Groups::new(attachment.index, options.socket_buffer)?,
            transmitter: Transmitter::new(socket::has_gso(&socket), attachment.index),
            receiver: Receiver::new(),
            dropped_before: sys::dropped(&socket).unwrap_or(0),
            not_passed_on: 0,
            member,
            socket,
        })
    }

    fn at_our_port(&self, gid: Gid) -> SocketAddr {
        SocketAddr::new(gid.ip(), self.local.destination_port)
    }

    fn receive_unicast(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let Some(mut courier) = self.member.courier() else {
            return self.receiver.receive(&self.socket, &self.local, deliver);
        };
        let any = self.receiver.receive(&self.socket, &self.local, &mut |arrival| {
            if !courier.passes_on(&arrival) {
                deliver(arrival);
            }
        });
        self.not_passed_on += courier.lost;
        any
    }
}

impl Link for Udp {
    fn port(&self) -> &Port {
        &self.port
    }

    fn new_batch(&self) -> Batch {
        Batch::of_trains(self.stamp)
    }

    fn transmit(&mut self, batch: &mut Batch) {
        self.transmitter.transmit(&self.socket, batch);
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        self.receive_unicast(deliver)
            | self.member.receive(deliver)
            | self.groups.receive(&mut self.receiver, deliver)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd(), self.member.as_fd(), self.groups.as_fd()]
    }

    fn base(&mut self) -> &mut dyn Base {
        self
    }

    fn report(&self, report: &mut Report) {
        let own = sys::dropped(&self.socket).map(|count| count.wrapping_sub(self.dropped_before));
        let counts = self.groups.sockets().map(sys::dropped).chain([own]).flatten();
        let overflow = counts.map(u64::from).sum::<u64>() + self.member.lost() + self.not_passed_on;
        report.drops.add(DropReason::SocketOverflow, overflow);
        self.transmitter.report(report);
    }
}

impl Base for Udp {
    fn block(&self) -> Block {
        self.member.block
    }

    fn line_rate(&self) -> Option<Rate> {
        crate::sys::line_rate(&self.port.interface)
    }

    fn join(&mut self, group: Gid) -> Result<(), Error> {
        self.groups.join(self.at_our_port(group)).map_err(Error::during(format!("join {group}")))
    }

    fn leave(&mut self, group: Gid) {
        self.groups.leave(self.at_our_port(group));
    }

    fn claim(&mut self, service: ServiceId) -> Result<bool, Error> {
        self.member.claim(service).map_err(Error::during("hold a port of the connection manager"))
    }

    fn release(&mut self, service: ServiceId) {
        self.member.release(service);
    }
}

#[cfg(test)]
mod tests {
    use softrnic_qp::{Outbox, Route};

    use super::*;

    /// With UDP checksums off, the kernel refuses every train, as it does on some interfaces.
    #[test]
    fn a_train_that_the_kernel_refuses_is_sent_singly_with_new_icrcs() {
        let [mut near, mut far] = [(); 2].map(|()| Udp::open(&Options::default()).unwrap());
        crate::sys::set_option(&near.socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, &1_i32).unwrap();
        let mut batch = near.new_batch();
        (0..5).for_each(|_| batch.commit(&Route::to(far.port.gid), 64));
        near.transmit(&mut batch);

        let mut arrived = Vec::new();
        let waker = crate::Waker::new().unwrap();
        for _ in 0..5 {
            waker.sleep(&far.descriptors(), Some(std::time::Duration::from_millis(100)));
            far.receive(&mut |packet| {
                arrived.push((packet.intact, packet.outer.envelope.identification))
            });
        }
        assert_eq!(arrived, [(true, 0); 5]);
        let mut report = Report::default();
        near.report(&mut report);
        assert!(report.warnings[0].contains("GSO"), "{report:?}");
    }

    /// A NIC's GRO can make such a train. Here the sender is told that all are for one device.
    #[test]
    fn a_train_for_two_members_reaches_both() {
        let [mut near, first] = [(); 2].map(|()| Udp::open(&Options::default()).unwrap());
        let second =
            Udp::open(&Options { addr: Some(first.port.gid.ip()), ..Options::default() }).unwrap();
        let (mut members, mut batch) = ([first, second], near.new_batch());
        for index in 0..6 {
            let room = batch.room().unwrap();
            (room[0], room[5]) = (index, members[usize::from(index % 2)].block().0);
            batch.commit(&Route::to(members[0].port.gid), 64);
        }
        batch.slots.iter_mut().for_each(|slot| slot.recipient = Block(1));
        near.transmit(&mut batch);

        let (mut arrived, waker) = ([Vec::new(), Vec::new()], crate::Waker::new().unwrap());
        for (member, arrived) in members.iter_mut().zip(&mut arrived) {
            waker.sleep(&member.descriptors(), Some(std::time::Duration::from_secs(20)));
            for _ in 0..100 {
                member.receive(&mut |packet| arrived.push((packet.datagram[0], packet.intact)));
                if arrived.len() < 3 {
                    std::thread::sleep(std::time::Duration::from_millis(50));
                }
            }
        }
        assert_eq!(
            arrived,
            [[0, 2, 4], [1, 3, 5]].map(|indexes| indexes.map(|index| (index, true)))
        );
    }
}
