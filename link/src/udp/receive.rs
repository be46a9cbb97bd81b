//! Receiving: several trains in one call, each cut back into its packets.

use socket2::Socket;
use softrnic_packet::Envelope;

use super::identification::Identifications;
use super::sys::{self, RECEIVE_BATCH, RECEIVE_BUFFER};
use crate::{Arrival, Outer};

pub(super) struct Receiver {
    buffers: Box<[u8]>,
    identifications: Identifications,
}

impl Receiver {
    pub(super) fn new() -> Self {
        let buffers = vec![0; RECEIVE_BATCH * RECEIVE_BUFFER].into();
        Self { buffers, identifications: Identifications::new() }
    }

    pub(super) fn receive(
        &mut self,
        socket: &Socket,
        local: &Envelope,
        deliver: &mut dyn FnMut(Arrival<'_>),
    ) -> bool {
        let trains = sys::receive(socket, &mut self.buffers, |train, bytes| {
            let mut envelope = *local;
            envelope.source = train.peer.ip().into();
            envelope.source_port = train.peer.port();
            envelope.traffic_class = train.traffic_class;
            envelope.hop_limit = train.hop_limit;
            envelope.flow_label = train.flow_label;
            // An empty datagram has no chunks, and is still to be counted.
            let empty = bytes.is_empty().then_some(bytes);
            for (index, datagram) in bytes.chunks(train.segment.max(1)).chain(empty).enumerate() {
                let intact = self.identifications.check(&mut envelope, datagram, index == 0);
                deliver(Arrival { outer: &Outer::of_socket(envelope), datagram, intact });
            }
        });
        trains > 0
    }
}
