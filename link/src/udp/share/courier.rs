//! Passing on the packets that the kernel could not steer: requests for connections, and packets
//! that a NIC's GRO has joined to another member's. They travel as whole frames.

use std::net::SocketAddr;

use softrnic_packet::{Ethernet, FrameView, IcrcVerdict, Network};

use super::{Place, service_door};
use crate::door::{self, Call, Guests};
use crate::recipient::{self, Concerned};
use crate::{Arrival, Outer};

/// It keeps its last call open for the next packet, so it is made for one batch.
pub(in crate::udp) struct Courier {
    address: SocketAddr,
    own: Place,
    call: Option<(String, Call)>,
    /// The packets that a member had no room for.
    pub(in crate::udp) lost: u64,
}

impl Courier {
    pub(super) fn new(address: SocketAddr, own: Place) -> Self {
        Self { address, own, call: None, lost: 0 }
    }

    /// Returns whether the packet is dealt with. What is nobody else's is ours to refuse.
    #[inline]
    pub(in crate::udp) fn passes_on(&mut self, arrival: &Arrival<'_>) -> bool {
        let place = Place::of(recipient::block(arrival.datagram));
        place != Some(self.own) && arrival.intact && self.carry(place, arrival)
    }

    fn carry(&mut self, place: Option<Place>, arrival: &Arrival<'_>) -> bool {
        match (place, recipient::concerned(arrival.datagram)) {
            (Some(place), _) => self.carry_to(place.door(self.address), arrival),
            (None, Some(Concerned::Listener(service))) => {
                self.carry_to(service_door(self.address, service), arrival)
            }
            (None, Some(Concerned::Everyone)) => {
                for place in Place::all_from(self.own.0).skip(1) {
                    self.carry_to(place.door(self.address), arrival);
                }
                false
            }
            (None, None) => false,
        }
    }

    fn carry_to(&mut self, name: String, arrival: &Arrival<'_>) -> bool {
        let call = match self.call.take().filter(|(last, _)| *last == name) {
            Some((_, call)) => Ok(call),
            None => match door::call(&name, Guests::None).transpose() {
                Some(call) => call,
                None => return false,
            },
        };
        let sent = call.and_then(|call| call.say(&pack(arrival)).map(|()| call));
        self.lost += u64::from(sent.is_err());
        self.call = sent.ok().map(|call| (name, call));
        true
    }
}

pub(super) fn pack(arrival: &Arrival<'_>) -> Vec<u8> {
    let mut frame = Vec::new();
    arrival.marked().frame(arrival.datagram, &mut frame);
    frame
}

pub(super) fn unpack(frame: &[u8], udp_port: u16, deliver: &mut dyn FnMut(Arrival<'_>)) {
    let Ok((ethernet, ether_type, _)) = Ethernet::parse(frame) else { return };
    let Ok(view) = FrameView::parse_at(frame, ethernet.wire_len(), ether_type, udp_port) else {
        return;
    };
    let Network::Udp(envelope) = view.network else { return };
    let intact = view.check_icrc() == IcrcVerdict::Ok;
    deliver(Arrival::new(&Outer::of_socket(envelope), view.datagram, intact));
}
