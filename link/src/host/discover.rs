//! ARP and NDP: asking who has an address, and hearing who does.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, Icmpv6Packet, Icmpv6Repr, IpProtocol, Ipv4Packet, Ipv6Packet, Ipv6Repr,
    NdiscNeighborFlags, NdiscRepr,
};
use softrnic_packet::{Gid, Mac};

/// NDP proves that it has crossed no router by still having this hop limit.
const UNROUTED: u8 = 255;

/// An address and its MAC address.
pub(super) type Station = (IpAddr, Mac);

const EVERYONE: Mac = Mac([0xff; 6]);

pub(super) fn question(us: Station, hop: IpAddr) -> Vec<u8> {
    let IpAddr::V6(target_addr) = hop else {
        return arp(ArpOperation::Request, us, (hop, EVERYONE));
    };
    ndp(
        us,
        group(solicited(target_addr)),
        NdiscRepr::NeighborSolicit { target_addr, lladdr: Some(EthernetAddress(us.1.0).into()) },
    )
}

/// The group that the questions about `address` go to.
pub(super) fn solicited(address: Ipv6Addr) -> Ipv6Addr {
    (0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff).into()
}

/// Tells hosts that remember the address from before where it is now.
pub(super) fn announcement(us: Station) -> Vec<u8> {
    match us.0 {
        IpAddr::V4(_) => arp(ArpOperation::Request, us, (us.0, EVERYONE)),
        IpAddr::V6(_) => answer(us, group(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1))),
    }
}

pub(super) fn answer(from: Station, to: Station) -> Vec<u8> {
    let IpAddr::V6(target_addr) = from.0 else { return arp(ArpOperation::Reply, from, to) };
    let flags = NdiscNeighborFlags::OVERRIDE;
    let lladdr = Some(EthernetAddress(from.1.0).into());
    ndp(from, to, NdiscRepr::NeighborAdvert { flags, target_addr, lladdr })
}

fn group(address: Ipv6Addr) -> Station {
    (address.into(), Mac::of_group(Gid(address.octets())))
}

fn frame(
    from: Mac,
    to: Mac,
    ethertype: EthernetProtocol,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Vec<u8> {
    let ethernet = EthernetRepr {
        src_addr: EthernetAddress(from.0),
        dst_addr: EthernetAddress(to.0),
        ethertype,
    };
    let mut frame = EthernetFrame::new_unchecked(vec![0; ethernet.buffer_len() + length]);
    ethernet.emit(&mut frame);
    fill(frame.payload_mut());
    frame.into_inner()
}

fn arp(operation: ArpOperation, from: Station, to: Station) -> Vec<u8> {
    let ipv4 = |ip| Ipv4Addr::from_bits(Ipv6Addr::from(Gid::from(ip).0).to_bits() as u32);
    let message = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(from.1.0),
        source_protocol_addr: ipv4(from.0),
        target_hardware_addr: EthernetAddress(if to.1 == EVERYONE { [0; 6] } else { to.1.0 }),
        target_protocol_addr: ipv4(to.0),
    };
    frame(from.1, to.1, EthernetProtocol::Arp, message.buffer_len(), |bytes| {
        message.emit(&mut ArpPacket::new_unchecked(bytes))
    })
}

fn ndp(from: Station, to: Station, message: NdiscRepr<'_>) -> Vec<u8> {
    let message = Icmpv6Repr::Ndisc(message);
    let [src_addr, dst_addr] = [from.0, to.0].map(|ip| Gid::from(ip).0.into());
    let ip = Ipv6Repr {
        src_addr,
        dst_addr,
        next_header: IpProtocol::Icmpv6,
        payload_len: message.buffer_len(),
        hop_limit: UNROUTED,
    };
    frame(from.1, to.1, EthernetProtocol::Ipv6, ip.buffer_len() + ip.payload_len, |bytes| {
        let mut packet = Ipv6Packet::new_unchecked(bytes);
        ip.emit(&mut packet);
        message.emit(
            &src_addr,
            &dst_addr,
            &mut Icmpv6Packet::new_unchecked(packet.payload_mut()),
            &ChecksumCapabilities::default(),
        );
    })
}

/// The source of an untagged IP packet to `us`, and the last hop's MAC address.
pub(super) fn caller(frame: &[u8], us: Station) -> Option<Station> {
    let frame =
        EthernetFrame::new_checked(frame).ok().filter(|frame| frame.dst_addr().0 == us.1.0)?;
    let (source, destination): (IpAddr, IpAddr) = match frame.ethertype() {
        EthernetProtocol::Ipv4 => Ipv4Packet::new_checked(frame.payload())
            .ok()
            .map(|ip| (ip.src_addr().into(), ip.dst_addr().into()))?,
        EthernetProtocol::Ipv6 => Ipv6Packet::new_checked(frame.payload())
            .ok()
            .map(|ip| (ip.src_addr().into(), ip.dst_addr().into()))?,
        _ => return None,
    };
    (destination == us.0).then_some((source, Mac(frame.src_addr().0)))
}

/// The address that an untagged frame's sender says it has, and its MAC address.
pub(super) fn claim(frame: &[u8]) -> Option<Station> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let (ip, mac) = match frame.ethertype() {
        EthernetProtocol::Arp => {
            match ArpRepr::parse(&ArpPacket::new_checked(frame.payload()).ok()?).ok()? {
                ArpRepr::EthernetIpv4 {
                    source_protocol_addr: ip,
                    source_hardware_addr: mac,
                    ..
                } => (ip.into(), Mac(mac.0)),
                _ => return None,
            }
        }
        EthernetProtocol::Ipv6 => ndp_claim(frame.payload())?,
        _ => return None,
    };
    EthernetAddress(mac.0).is_unicast().then_some((ip, mac))
}

fn ndp_claim(bytes: &[u8]) -> Option<Station> {
    let packet = Ipv6Packet::new_checked(bytes)
        .ok()
        .filter(|ip| ip.next_header() == IpProtocol::Icmpv6 && ip.hop_limit() == UNROUTED)?;
    let message = Icmpv6Packet::new_checked(packet.payload()).ok()?;
    let checksums = ChecksumCapabilities::default();
    let parsed = Icmpv6Repr::parse(&packet.src_addr(), &packet.dst_addr(), &message, &checksums);
    let (ip, mac) = match parsed.ok()? {
        Icmpv6Repr::Ndisc(NdiscRepr::NeighborAdvert { target_addr, lladdr, .. }) => {
            (target_addr, lladdr?)
        }
        Icmpv6Repr::Ndisc(NdiscRepr::NeighborSolicit { lladdr, .. }) => {
            (packet.src_addr(), lladdr?)
        }
        _ => return None,
    };
    Some((ip.into(), Mac(mac.as_bytes().try_into().ok()?)))
}
