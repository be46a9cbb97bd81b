//! RoCEv2 from an ordinary UDP socket, with no privileges.
//!
//! The kernel writes the IP and UDP headers, and the ICRC covers them. `socket.rs` makes what the
//! kernel writes predictable, and `identification.rs` recovers what it hides on the way in.

mod identification;
mod receive;
mod socket;
mod sys;
mod train;
mod transmit;

use std::os::fd::{AsFd, BorrowedFd};

use socket2::Socket;
use softrnic_packet::Envelope;
use softrnic_qp::DropReason;

use self::receive::Receiver;
pub(crate) use self::socket::socket_address;
use self::transmit::Transmitter;
use crate::outer::Stamp;
use crate::{Arrival, Batch, Error, Kind, Link, Options, Port, Report, interface};

pub(crate) struct Udp {
    socket: Socket,
    port: Port,
    /// Our own address and port, at both ends.
    local: Envelope,
    stamp: Stamp,
    transmitter: Transmitter,
    receiver: Receiver,
}

impl Udp {
    pub(crate) fn open(options: &Options) -> Result<Self, Error> {
        let attachment = interface::find(options)?;
        let (socket, address) = socket::bind_first_free(&attachment, options)?;
        let gid = address.ip().into();
        let mut local = Envelope::new(gid, gid);
        (local.source_port, local.destination_port) = (address.port(), address.port());

        let carried = crate::sys::mtu(&attachment.name)
            .map_err(Error::during(format!("read the MTU of {}", attachment.name)))?;
        let mtu = interface::path_mtu(options.mtu, local.wire_len(), &attachment.name, carried)?;
        let buffer =
            socket.recv_buffer_size().map_err(Error::during("read the socket's buffer"))?;
        // The kernel charges a lone datagram up to twice its size. The peer's buffer is not known,
        // and is taken to be like ours.
        let window_bytes = (buffer / 2) as u32;
        Ok(Self {
            port: Port {
                gid,
                interface: attachment.name,
                mtu,
                window_bytes,
                kind: Kind::Udp,
                mac: None,
                owns_address: false,
                roce_v1: false,
                mode: "a UDP socket".into(),
            },
            stamp: Stamp::of_socket(local, options),
            local,
            transmitter: Transmitter::new(socket::has_gso(&socket), attachment.index),
            receiver: Receiver::new(),
            socket,
        })
    }
}

impl Link for Udp {
    fn port(&self) -> &Port {
        &self.port
    }

    fn new_batch(&self) -> Batch {
        Batch::new(self.stamp)
    }

    fn transmit(&mut self, batch: &mut Batch) {
        self.transmitter.transmit(&self.socket, batch);
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        self.receiver.receive(&self.socket, &self.local, deliver)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn report(&self, report: &mut Report) {
        report
            .drops
            .add(DropReason::SocketOverflow, sys::dropped(&self.socket).unwrap_or(0).into());
        self.transmitter.report(report);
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
            waker.sleep(Some(far.descriptor()), Some(std::time::Duration::from_millis(100)));
            far.receive(&mut |packet| {
                arrived.push((packet.intact, packet.outer.envelope.identification))
            });
        }
        assert_eq!(arrived, [(true, 0); 5]);
        let mut report = Report::default();
        near.report(&mut report);
        assert!(report.warnings[0].contains("GSO"), "{report:?}");
    }
}
