//! From a frame off the wire to its packets, if it is ours.

use etherparse::checksum::Sum16BitWords;
use softrnic_packet::{Ethernet, FrameView, IcrcVerdict, Mac, Network, ParseError, Vlan};

use super::{Groups, Identity};
use crate::{Arrival, Outer};

pub(super) fn unframe(
    identity: &Identity,
    groups: &Groups,
    frame: &[u8],
    stripped: Option<Vlan>,
    deliver: &mut dyn FnMut(Arrival<'_>),
) -> Result<(), Refusal> {
    let (mut ethernet, ether_type, rest) = Ethernet::parse(frame).map_err(|_| Refusal::Bad)?;
    let view =
        match FrameView::parse_at(frame, frame.len() - rest.len(), ether_type, identity.udp_port) {
            Err(ParseError::OtherProtocol { .. }) => return Err(Refusal::Foreign),
            view => view.map_err(|_| Refusal::Bad)?,
        };
    let mac = match view.network.destination() {
        own if own == identity.gid => identity.mac,
        group if groups.has(group) => Mac::of_group(group),
        _ => return Err(Refusal::Foreign),
    };
    ethernet.vlans = stripped.map_or(ethernet.vlans, |tag| [Some(tag), ethernet.vlans[0]]);
    let is_ipv4 = matches!(view.network, Network::Udp(envelope) if envelope.is_ipv4());
    let is_summed = !is_ipv4 || Sum16BitWords::new().add_slice(&rest[..20]).ones_complement() == 0;
    let is_our_version = matches!(view.network, Network::Grh(_)) == identity.roce_v1;
    let is_for_us = ethernet.destination == mac && identity.takes_tags(ethernet.vlans);
    if !(is_for_us && is_summed && is_our_version) {
        return Err(Refusal::Bad);
    }
    let mut deliver = |packet: FrameView<'_>, intact| {
        deliver(Arrival {
            is_congested: false,
            outer: &Outer::of_frame(ethernet, packet.network),
            datagram: packet.datagram,
            intact,
        })
    };
    let is_intact = |packet: &FrameView<'_>| packet.check_icrc() == IcrcVerdict::Ok;
    if is_intact(&view) {
        deliver(view, true);
    } else if let Some(packets) = view.train() {
        packets.for_each(|packet| deliver(packet, is_intact(&packet)));
    } else {
        deliver(view, false);
    }
    Ok(())
}

pub(super) enum Refusal {
    /// It is not RoCE for our address, or for a group that we are in.
    Foreign,
    Bad,
}
