//! ARP and NDP: asking who has an address, and hearing who does.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, Icmpv6Packet, Icmpv6Repr, IpProtocol, Ipv6Packet, Ipv6Repr, NdiscNeighborFlags,
    NdiscRepr,
};
use softrnic_packet::Mac;

use crate::frame::Identity;

/// NDP proves that it has crossed no router by still having this hop limit.
const UNROUTED: u8 = 255;

pub(super) fn question(us: &Identity, hop: IpAddr) -> Vec<u8> {
    match (us.gid.ip(), hop) {
        (IpAddr::V4(ours), IpAddr::V4(theirs)) => arp(us.mac, ours, theirs),
        (_, hop) => {
            let target_addr = Ipv6Addr::from(softrnic_packet::Gid::from(hop).0);
            let solicited = 0xff02 << 112 | 0x1_ff00_0000 | target_addr.to_bits() & 0xff_ffff;
            ndp(
                us,
                solicited.into(),
                NdiscRepr::NeighborSolicit {
                    target_addr,
                    lladdr: Some(EthernetAddress(us.mac.0).into()),
                },
            )
        }
    }
}

/// Tells hosts that remember the address from before where it is now.
pub(super) fn announcement(us: &Identity) -> Vec<u8> {
    match us.gid.ip() {
        IpAddr::V4(ours) => arp(us.mac, ours, ours),
        IpAddr::V6(target_addr) => {
            let (flags, lladdr) =
                (NdiscNeighborFlags::OVERRIDE, Some(EthernetAddress(us.mac.0).into()));
            ndp(
                us,
                Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1),
                NdiscRepr::NeighborAdvert { flags, target_addr, lladdr },
            )
        }
    }
}

fn frame(
    from: Mac,
    dst_addr: EthernetAddress,
    ethertype: EthernetProtocol,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Vec<u8> {
    let ethernet = EthernetRepr { src_addr: EthernetAddress(from.0), dst_addr, ethertype };
    let mut frame = EthernetFrame::new_unchecked(vec![0; ethernet.buffer_len() + length]);
    ethernet.emit(&mut frame);
    fill(frame.payload_mut());
    frame.into_inner()
}

fn arp(mac: Mac, ours: Ipv4Addr, theirs: Ipv4Addr) -> Vec<u8> {
    let request = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: EthernetAddress(mac.0),
        source_protocol_addr: ours,
        target_hardware_addr: EthernetAddress([0; 6]),
        target_protocol_addr: theirs,
    };
    frame(mac, EthernetAddress::BROADCAST, EthernetProtocol::Arp, request.buffer_len(), |bytes| {
        request.emit(&mut ArpPacket::new_unchecked(bytes))
    })
}

fn ndp(us: &Identity, group: Ipv6Addr, message: NdiscRepr<'_>) -> Vec<u8> {
    let (message, ours, [.., a, b, c, d]) =
        (Icmpv6Repr::Ndisc(message), us.gid.0.into(), group.octets());
    let ip = Ipv6Repr {
        src_addr: ours,
        dst_addr: group,
        next_header: IpProtocol::Icmpv6,
        payload_len: message.buffer_len(),
        hop_limit: UNROUTED,
    };
    frame(
        us.mac,
        EthernetAddress([0x33, 0x33, a, b, c, d]),
        EthernetProtocol::Ipv6,
        ip.buffer_len() + ip.payload_len,
        |bytes| {
            let mut packet = Ipv6Packet::new_unchecked(bytes);
            ip.emit(&mut packet);
            message.emit(
                &ours,
                &group,
                &mut Icmpv6Packet::new_unchecked(packet.payload_mut()),
                &ChecksumCapabilities::default(),
            );
        },
    )
}

/// The address that an untagged frame's sender says it has, and its MAC address.
pub(super) fn claim(frame: &[u8]) -> Option<(IpAddr, Mac)> {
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

fn ndp_claim(bytes: &[u8]) -> Option<(IpAddr, Mac)> {
    let packet = Ipv6Packet::new_checked(bytes)
        .ok()
        .filter(|ip| ip.next_header() == IpProtocol::Icmpv6 && ip.hop_limit() == UNROUTED)?;
    let message = Icmpv6Packet::new_checked(packet.payload()).ok()?;
    let (ip, mac) = match Icmpv6Repr::parse(
        &packet.src_addr(),
        &packet.dst_addr(),
        &message,
        &ChecksumCapabilities::default(),
    )
    .ok()?
    {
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
