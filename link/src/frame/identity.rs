//! Who a frame link is on the wire, and so which frames are its own.

use softrnic_packet::{EtherType, Ethernet, Gid, Mac, Vlan};

/// Where a frame's network header starts, once any tag is set aside.
const NETWORK: u16 = 14;
const HOP_BY_HOP: u8 = 0;
const ICMP: u8 = 1;
const IGMP: u8 = 2;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP_V6: u8 = 58;

#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    pub(crate) gid: Gid,
    pub(crate) mac: Mac,
    pub(crate) tag: Option<Vlan>,
    pub(crate) udp_port: u16,
    pub(crate) roce_v1: bool,
    pub(crate) is_on_loopback: bool,
    /// Otherwise the MAC address is the interface's, and may change.
    pub(crate) owns_mac: bool,
    /// A NIC may take the tag off before XDP sees the frame.
    pub(crate) may_lose_tag: bool,
}

/// Some bits of an untagged frame, and what they have to be. Both kinds of BPF are made from these.
#[derive(Clone, Copy)]
pub(super) struct Test {
    pub(super) offset: u16,
    /// 1, 2 or 4 bytes, read as a big-endian number.
    pub(super) width: usize,
    pub(super) mask: u32,
    pub(super) value: u32,
}

impl Test {
    /// What PAUSE and PFC frames pass.
    pub(super) const PAUSE: Self = Self {
        offset: NETWORK - 2,
        width: 2,
        mask: 0xffff,
        value: EtherType::MAC_CONTROL.0 as u32,
    };

    fn new(offset: u16, bytes: &[u8]) -> Self {
        let value = bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte));
        Self { offset, width: bytes.len(), mask: u32::MAX >> (32 - 8 * bytes.len()), value }
    }

    pub(super) fn ether_type(ether_type: EtherType) -> Self {
        Self::new(NETWORK - 2, &ether_type.0.to_be_bytes())
    }
}

impl Identity {
    pub(crate) fn ethernet(&self, destination: Mac) -> Ethernet {
        Ethernet { destination, source: self.mac, vlans: [self.tag, None] }
    }

    pub(super) fn vlan(&self) -> u16 {
        self.tag.map_or(0, |tag| tag.id)
    }

    /// VLAN 0 is no VLAN: its tag only carries a priority.
    pub(crate) fn takes_tags(&self, tags: [Option<Vlan>; 2]) -> bool {
        match tags {
            [None, _] => self.vlan() == 0 || self.may_lose_tag,
            [Some(tag), inner] => tag.id == self.vlan() && inner.is_none(),
        }
    }

    /// The frame is of our IP version, and carries `protocol`.
    fn carrying(&self, protocol: u8) -> Vec<Test> {
        let (ether_type, offset) =
            if self.gid.is_ipv4() { (EtherType::IPV4, 9) } else { (EtherType::IPV6, 6) };
        vec![Test::ether_type(ether_type), Test::new(NETWORK + offset, &[protocol])]
    }

    fn addressed_to_us(&self) -> Vec<Test> {
        let (offset, address) =
            if self.gid.is_ipv4() { (16, &self.gid.0[12..]) } else { (24, &self.gid.0[..]) };
        words(offset, address).collect()
    }

    fn for_us(&self, protocol: u8) -> Vec<Test> {
        [self.carrying(protocol), self.addressed_to_us()].concat()
    }

    fn roce_v2(&self) -> Vec<Test> {
        let port = |offset| Test::new(NETWORK + offset, &self.udp_port.to_be_bytes());
        let has_no_options = Test::new(NETWORK, &[0x45]);
        let is_first_fragment = Test { mask: 0x1fff, ..Test::new(NETWORK + 6, &[0, 0]) };
        let udp = if self.gid.is_ipv4() {
            vec![has_no_options, is_first_fragment, port(22)]
        } else {
            vec![port(42)]
        };
        [self.carrying(UDP), udp].concat()
    }

    /// What a frame's first bytes pass, whether or not a tag follows.
    pub(super) fn destination(&self) -> Vec<Test> {
        if !self.owns_mac {
            return Vec::new();
        }
        vec![Test::new(0, &self.mac.0[..4]), Test::new(4, &self.mac.0[4..])]
    }

    /// What a RoCE frame for our address passes.
    pub(super) fn roce(&self) -> Vec<Test> {
        match self.roce_v1 {
            true => [Test::ether_type(EtherType::ROCE_V1)]
                .into_iter()
                .chain(words(24, &self.gid.0))
                .collect(),
            false => [self.roce_v2(), self.addressed_to_us()].concat(),
        }
    }

    /// What a RoCE frame for any group passes.
    pub(super) fn multicast(&self) -> Vec<Test> {
        let to_a_group = match self.gid.is_ipv4() {
            true => Test { mask: 0xf0, ..Test::new(NETWORK + 16, &[0xe0]) },
            false => Test::new(NETWORK + 24, &[0xff]),
        };
        [self.roce_v2(), vec![to_a_group]].concat()
    }

    /// What else the owner of an address has to hear: a frame passes all of one list.
    pub(super) fn control(&self) -> Vec<Vec<Test>> {
        const ARP: EtherType = EtherType(0x0806);
        match self.gid.is_ipv4() {
            true => vec![
                vec![Test::ether_type(ARP)],
                self.for_us(ICMP),
                self.for_us(TCP),
                self.carrying(IGMP),
            ],
            // NDP goes to groups, and so does MLD, behind a hop-by-hop option.
            false => vec![self.carrying(ICMP_V6), self.carrying(HOP_BY_HOP), self.for_us(TCP)],
        }
    }
}

fn words(offset: u16, address: &[u8]) -> impl Iterator<Item = Test> {
    (NETWORK + offset..)
        .step_by(4)
        .zip(address.chunks(4))
        .map(|(offset, word)| Test::new(offset, word))
}
