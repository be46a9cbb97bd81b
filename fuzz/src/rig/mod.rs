//! Two engines under oracles, with the wire between them in the caller's hands.
//!
//! | Oracle | Holds that |
//! |---|---|
//! | `memory_oracle.rs` | Memory is touched only under a key and rights, and guard bytes stay |
//! | `ledger.rs` | Each work request completes once, and in order |
//! | [`Rig::check`] | What the engines send passes `softrnic check` |

mod ledger;
mod memory_oracle;
mod node;

use std::time::Duration;

use softrnic_packet::{Envelope, Ethernet, Mtu, Network, Psn, ROCE_V2_PORT, icrc};
use softrnic_pcap::check::{Checker, Finding, Rule, Severity, Text};
use softrnic_pcap::{LinkType, Record, dissect};
use softrnic_qp::{Config, Destination, ResumedRead, Time};

pub(crate) use self::memory_oracle::Region;
pub(crate) use self::node::{Node, QKEY, Terms};

/// The rules that need no connection to judge a packet.
const OF_ONE_PACKET: [Rule; 12] = [
    Rule::Icrc,
    Rule::Malformed,
    Rule::BthVersion,
    Rule::OpcodeService,
    Rule::Pad,
    Rule::PadBytes,
    Rule::PayloadLength,
    Rule::Syndrome,
    Rule::CmMalformed,
    Rule::CnpFormat,
    Rule::ReservedBits,
    Rule::UnknownOpcode,
];

/// What both engines are set up with.
#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
pub(crate) struct Setup {
    pub(crate) mtu: u8,
    pub(crate) window: u8,
    pub(crate) congestion: u8,
    pub(crate) continues_reads: bool,
}

impl Setup {
    pub(crate) fn mtu(self) -> Mtu {
        Mtu::ALL[usize::from(self.mtu) % Mtu::ALL.len()]
    }

    fn config(self, host: u8) -> Config {
        const CONGESTION: [&str; 4] = [
            "dcqcn",
            "none,limit=100Mbps",
            "timely,t_low=0us,segment=1K",
            "dcqcn,line_rate=1Gbps,byte_counter=4K",
        ];
        let mut config = Config::new(std::net::Ipv4Addr::new(192, 0, 2, host).into(), host.into());
        config.mtu = self.mtu();
        config.window_bytes = 1 << (10 + self.window % 11);
        config.congestion =
            CONGESTION[usize::from(self.congestion) % CONGESTION.len()].parse().unwrap();
        config.line_rate = config.congestion.line_rate().unwrap_or(config.line_rate);
        config.resumed_read =
            if self.continues_reads { ResumedRead::Continue } else { ResumedRead::Restart };
        config
    }
}

/// A packet on its way, from the BTH to the end of the pad.
#[derive(Clone)]
pub(crate) struct Parcel {
    pub(crate) to: usize,
    pub(crate) traffic_class: u8,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct Rig {
    pub(crate) nodes: [Node; 2],
    pub(crate) now: Time,
    /// A queue pair has started afresh, or a packet was made up. Connections then make no sense to
    /// a sniffer, and only single packets are judged.
    pub(crate) is_confusing: bool,
    /// What has left each engine and reached it. Each is judged at its own port, since the wire may
    /// hold a packet back for any time, and so make a patient sender look hasty.
    frames: [Vec<(Time, Vec<u8>)>; 2],
    next_psn: Psn,
}

impl Rig {
    pub(crate) fn new(setup: Setup) -> Self {
        let nodes = [1, 2].map(|host| Node::new(setup.config(host)));
        Self {
            nodes,
            now: Time::ZERO,
            is_confusing: false,
            frames: Default::default(),
            next_psn: Psn::MAX - 5,
        }
    }

    /// Connects the queue pairs that have this index at both ends, from any state. The first
    /// connection's PSNs wrap.
    pub(crate) fn connect(&mut self, pair: usize, terms: Terms) {
        let psn = self.next_psn;
        self.next_psn = psn + 0x2_3456;
        for side in 0..2 {
            let (peer, qpn) = (self.nodes[1 - side].gid, self.nodes[1 - side].qpn(pair));
            self.nodes[side].connect(pair, (peer, qpn), psn, terms);
        }
    }

    /// Where a datagram from this side goes, to reach the queue pair of the same index.
    pub(crate) fn destination(&mut self, side: usize, pair: usize) -> Destination {
        let peer = &self.nodes[1 - side];
        let (gid, qpn) = (peer.gid, peer.qpn(pair));
        Destination { ah: self.nodes[side].create_ah(pair, gid), qpn, qkey: QKEY }
    }

    pub(crate) fn transmit(&mut self, from: usize, most: usize) -> Vec<Parcel> {
        let packets = self.nodes[from].transmit(self.now, most);
        let parcels = Vec::from_iter(packets.into_iter().map(|(route, bytes)| Parcel {
            to: 1 - from,
            traffic_class: route.traffic_class,
            bytes,
        }));
        parcels.iter().for_each(|parcel| self.sniff(from, parcel));
        parcels
    }

    fn network(&self, parcel: &Parcel) -> Network {
        let mut envelope = Envelope::new(self.nodes[1 - parcel.to].gid, self.nodes[parcel.to].gid);
        envelope.traffic_class = parcel.traffic_class;
        Network::Udp(envelope)
    }

    fn sniff(&mut self, side: usize, parcel: &Parcel) {
        let network = self.network(parcel);
        let ethernet = Ethernet::default();
        let mut frame = vec![0; ethernet.wire_len() + network.wire_len()];
        let start = network.emit(&ethernet, parcel.bytes.len() + icrc::LEN, &mut frame).unwrap();
        frame.extend(parcel.bytes.iter().chain(&[0; icrc::LEN]));
        icrc::seal(&network, &mut frame[start..]);
        self.frames[side].push((self.now, frame));
    }

    /// It counts as having a right ICRC, whatever has been done to it.
    pub(crate) fn deliver(&mut self, parcel: &Parcel) {
        if !self.is_confusing {
            self.sniff(parcel.to, parcel);
        }
        let network = self.network(parcel);
        self.nodes[parcel.to].receive(self.now, &network, &parcel.bytes);
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        self.nodes.iter().filter_map(|node| node.engine.next_deadline()).min()
    }

    pub(crate) fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
        self.nodes.iter_mut().for_each(|node| node.run_timers(self.now));
    }

    /// The traffic so far is judged by all rules, and what follows packet by packet.
    pub(crate) fn confuse(&mut self) {
        if !self.is_confusing {
            self.check();
            self.is_confusing = true;
            self.frames = Default::default();
        }
    }

    /// Flushes both engines, and has every oracle give its last word.
    pub(crate) fn finish(&mut self) {
        for node in &mut self.nodes {
            node.finish();
        }
        self.check();
    }

    pub(crate) fn check(&self) {
        (0..2).for_each(|side| self.check_at(side));
    }

    fn check_at(&self, side: usize) {
        let mut checker = Checker::new(0);
        for (number, (time, bytes)) in (1..).zip(&self.frames[side]) {
            let record = Record {
                number,
                time: time.since_start(),
                interface: 0,
                link_type: LinkType::ETHERNET,
                bytes,
                is_snapped: false,
            };
            dissect(&record, ROCE_V2_PORT, |sighting| _ = checker.see(sighting));
        }
        let report = checker.finish(None);
        let is_wrong = |&Finding { rule, sender, .. }: &Finding| {
            let is_own = sender != Some(self.nodes[1 - side].gid);
            OF_ONE_PACKET.contains(&rule)
                || rule.severity() == Severity::Error && is_own && !self.is_confusing
        };
        assert!(!report.findings.iter().any(is_wrong), "{}", Text { report: &report, all: false });
    }
}
