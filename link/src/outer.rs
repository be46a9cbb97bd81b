//! The headers before the BTH, and making them for outgoing packets.

use softrnic_packet::{Envelope, Ethernet, Grh, Network};
use softrnic_pcap::made_up_mac;
use softrnic_qp::{Priorities, QpnPrefix, Route};

use crate::Options;

/// The bits of a traffic class that are not ECN's.
const DSCP: u8 = 0xfc;

/// The headers before the BTH.
#[derive(Clone, Copy, Debug)]
pub struct Outer {
    /// A socket shows none.
    pub ethernet: Option<Ethernet>,
    /// For RoCEv1, only the fields that a GRH has count.
    pub envelope: Envelope,
    roce_v1: bool,
    /// Only of a packet that is sent.
    pub(crate) priority: u8,
}

impl Outer {
    pub(crate) const fn of_socket(envelope: Envelope) -> Self {
        Self { ethernet: None, envelope, roce_v1: false, priority: 0 }
    }

    pub(crate) fn of_frame(ethernet: Ethernet, network: Network) -> Self {
        let envelope = match network {
            Network::Udp(envelope) => envelope,
            Network::Grh(grh) => {
                let mut envelope = Envelope::new(grh.source, grh.destination);
                envelope.traffic_class = grh.traffic_class;
                envelope.flow_label = grh.flow_label;
                envelope.hop_limit = grh.hop_limit;
                envelope
            }
        };
        Self {
            ethernet: Some(ethernet),
            envelope,
            roce_v1: matches!(network, Network::Grh(_)),
            priority: 0,
        }
    }

    /// IP and UDP, or the GRH.
    #[inline]
    pub fn network(&self) -> Network {
        let Envelope { source, destination, traffic_class, flow_label, hop_limit, .. } =
            self.envelope;
        match self.roce_v1 {
            true => Network::Grh(Grh { source, destination, traffic_class, flow_label, hop_limit }),
            false => Network::Udp(self.envelope),
        }
    }

    /// Writes the whole frame of a packet that has been on a wire. A socket shows no Ethernet
    /// header or UDP checksum, so those are made up and computed.
    pub fn frame(mut self, datagram: &[u8], into: &mut Vec<u8>) {
        let ethernet = self.ethernet.unwrap_or_else(|| {
            self.envelope.udp_checksum = self.envelope.checksum(datagram);
            let [source, destination] =
                [self.envelope.source, self.envelope.destination].map(made_up_mac);
            Ethernet { source, destination, ..Ethernet::default() }
        });
        into.resize(ethernet.wire_len() + self.network().wire_len(), 0);
        self.network().emit(&ethernet, datagram.len(), into).expect("it has fitted one datagram");
        into.extend(datagram);
    }

    /// Does what a congested switch does, which is nothing unless the packet is ECN-capable.
    pub(crate) fn mark(&mut self) {
        if self.envelope.traffic_class & !DSCP != 0 {
            self.envelope.traffic_class |= !DSCP;
        }
    }

    /// Sets the ID, if there is an IPv4 header.
    pub(crate) fn identify(&mut self, identification: u16) {
        self.envelope.identification = if self.envelope.is_ipv4() { identification } else { 0 };
    }
}

/// What a link puts on every packet.
#[derive(Clone, Copy)]
pub(crate) struct HeaderTemplate {
    template: Outer,
    /// The bits of a route's traffic class that stay. The template has the others.
    kept: u8,
    hop_limit: Option<u8>,
    priority: Option<u8>,
    pub(crate) qpn_prefix: QpnPrefix,
    next_identification: u16,
}

impl HeaderTemplate {
    pub(crate) fn of_socket(local: Envelope, qpn_prefix: QpnPrefix, options: &Options) -> Self {
        Self::new(Outer::of_socket(local), qpn_prefix, options)
    }

    pub(crate) fn of_frames(ethernet: Ethernet, local: Envelope, options: &Options) -> Self {
        let template = Outer {
            ethernet: Some(ethernet),
            envelope: local,
            roce_v1: options.roce_v1,
            priority: 0,
        };
        Self::new(template, QpnPrefix::pick(fastrand::u64(..)), options)
    }

    fn new(mut template: Outer, qpn_prefix: QpnPrefix, options: &Options) -> Self {
        template.envelope.traffic_class = options.dscp.unwrap_or(0) << 2 | options.ecn.unwrap_or(0);
        let kept = options.dscp.map_or(DSCP, |_| 0) | options.ecn.map_or(!DSCP, |_| 0);
        let &Options { hop_limit, priority, .. } = options;
        Self { template, kept, hop_limit, priority, qpn_prefix, next_identification: 0 }
    }

    pub(crate) fn network_len(&self) -> usize {
        self.template.network().wire_len()
    }

    pub(crate) fn priorities(&self) -> Priorities {
        let is_tagged = self.template.ethernet.is_some_and(|ethernet| ethernet.vlans[0].is_some());
        let by_dscp = (self.kept & DSCP == 0).then_some(self.template.envelope.traffic_class >> 5);
        Priorities { is_tagged, fixed: if is_tagged { self.priority } else { by_dscp } }
    }

    /// A CNP keeps its own class, whatever the link gives to the rest.
    pub(crate) fn outer_of_cnp(&mut self, route: &Route) -> Outer {
        let mut outer = self.outer(route);
        outer.envelope.traffic_class =
            route.traffic_class & DSCP | outer.envelope.traffic_class & !DSCP;
        outer.priority = route.priority();
        outer
    }

    /// IDs are given before any fault, so that a loss leaves a gap in them, as on a wire.
    #[inline]
    pub(crate) fn outer(&mut self, route: &Route) -> Outer {
        let mut outer = self.template;
        outer.envelope.destination = route.gid;
        outer.envelope.traffic_class |= route.traffic_class & self.kept;
        outer.envelope.hop_limit = self.hop_limit.unwrap_or(route.hop_limit);
        outer.priority = self.priority.unwrap_or(route.priority());
        if outer.ethernet.is_some() {
            outer.envelope.source_port = route.source_port();
            outer.envelope.flow_label = route.flow_label;
            self.next_identification = self.next_identification.wrapping_add(1);
            outer.identify(self.next_identification);
        }
        outer
    }
}
