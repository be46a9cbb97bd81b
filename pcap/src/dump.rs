//! Finding the frames in bytes that have no capture format round them.
//!
//! A dump does not say what it starts with, where a frame ends, or in which order a bus carries the
//! bytes of a word. Each is found by trying, until something is RoCE.

use std::time::Duration;

use softrnic_packet::IcrcVerdict;

use crate::dissect::preamble_len;
use crate::hex::{self, HexError};
use crate::{Content, LinkType, Record, dissect};

/// `tcpdump -x` leaves Ethernet out.
const LINK_TYPES: [LinkType; 4] =
    [LinkType::ETHERNET, LinkType::RAW_IP, LinkType::LINUX_COOKED_V2, LinkType::LINUX_COOKED];
const BUS_WIDTHS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
/// ARP with no pad, or the headers of Ethernet, IPv4 and UDP.
const SHORTEST: usize = 42;
const ROCE_V1: &[u8] = b"\x89\x15";
/// An EtherType and what follows it, for ARP, IPv4 and IPv6.
const OTHER_TRAFFIC: [&[u8]; 3] = [b"\x08\x06\x00\x01", b"\x08\x00\x45", b"\x86\xdd\x60"];

/// The frames of a text in hex.
pub struct Dump {
    frames: Vec<(LinkType, Vec<u8>)>,
    /// If its words have their first byte last, how many bytes they have.
    pub bus_width: Option<usize>,
}

impl Dump {
    /// RoCEv2 is what goes to `udp_port`.
    pub fn parse(text: &str, udp_port: u16) -> Result<Self, HexError> {
        let mut dump = Self { frames: Vec::new(), bus_width: None };
        for run in hex::parse(text)? {
            let (reading, width) = Reading::find(&run, udp_port);
            dump.bus_width = dump.bus_width.or((width > 1).then_some(width));
            dump.add_frames(reading, &reverse_words(&run, width));
        }
        Ok(dump)
    }

    fn add_frames(&mut self, reading: Reading, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (frame, rest) = bytes.split_at(reading.next_start(bytes).unwrap_or(bytes.len()));
            self.frames.push((reading.link_type, frame.into()));
            bytes = rest;
        }
    }

    /// Its frames, all at time 0.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        (1..).zip(&self.frames).map(|(number, (kind, bytes))| record(number, *kind, bytes))
    }
}

fn record(number: u64, link_type: LinkType, bytes: &[u8]) -> Record<'_> {
    Record { number, time: Duration::ZERO, interface: 0, link_type, bytes, is_snapped: true }
}

fn reverse_words(bytes: &[u8], width: usize) -> Vec<u8> {
    bytes.chunks(width).flat_map(|word| word.iter().rev()).copied().collect()
}

/// A guess at what bytes are.
#[derive(Clone, Copy)]
struct Reading {
    link_type: LinkType,
    udp_port: u16,
}

/// How far a frame reaches.
struct Extent {
    surely: usize,
    /// By its headers, which a frame with a wrong ICRC may have wrong.
    as_announced: usize,
    has_sound_headers: bool,
}

impl Extent {
    const fn unknown(surely: usize) -> Self {
        Self { surely, as_announced: SHORTEST, has_sound_headers: false }
    }
}

impl Reading {
    /// The reading and the bus width with which `run` starts with RoCE, or else has some further on.
    fn find(run: &[u8], udp_port: u16) -> (Self, usize) {
        let readings = LINK_TYPES.map(|link_type| Self { link_type, udp_port });
        let [ethernet, ..] = readings;
        let at_the_start = BUS_WIDTHS.into_iter().find_map(|width| {
            let bytes = reverse_words(run, width);
            Some((readings.into_iter().find(|one| one.roce(&bytes).is_some())?, width))
        });
        at_the_start.unwrap_or_else(|| {
            let has_roce = |&width: &usize| {
                let bytes = reverse_words(run, width);
                let mut found = (0..bytes.len()).filter_map(|start| ethernet.roce(&bytes[start..]));
                found.any(|extent| extent.has_sound_headers)
            };
            (ethernet, BUS_WIDTHS.into_iter().find(has_roce).unwrap_or(1))
        })
    }

    /// Where the frame after the first starts. Pad, FCS and idle symbols stay with the first.
    fn next_start(self, bytes: &[u8]) -> Option<usize> {
        let extent = self.roce(bytes).unwrap_or(Extent::unknown(1));
        (extent.surely..bytes.len()).find(|&start| {
            let rest = &bytes[start..];
            self.starts_roce(rest) || start >= extent.as_announced && self.starts_other(rest)
        })
    }

    /// Two bytes make a broken RoCEv1 frame, and any payload may have those by chance.
    fn starts_roce(self, bytes: &[u8]) -> bool {
        self.roce(bytes).is_some_and(|extent| {
            extent.has_sound_headers || !after_addresses(bytes).starts_with(ROCE_V1)
        })
    }

    fn starts_other(self, bytes: &[u8]) -> bool {
        self.link_type == LinkType::ETHERNET
            && OTHER_TRAFFIC.iter().any(|mark| after_addresses(bytes).starts_with(mark))
    }

    /// If `bytes` start with RoCE, its extent.
    fn roce(self, bytes: &[u8]) -> Option<Extent> {
        let mut extent = None;
        dissect(&record(1, self.link_type, bytes), self.udp_port, |sighting| {
            extent = match sighting.content {
                Content::Roce(roce) if sighting.number.segment.is_none() => {
                    let end = bytes.len() - roce.view.trailer.len();
                    let is_bad = roce.icrc == IcrcVerdict::Bad;
                    let in_doubt = if is_bad { roce.view.datagram.len() } else { 0 };
                    Some(Extent {
                        surely: end - in_doubt,
                        as_announced: end,
                        has_sound_headers: true,
                    })
                }
                other if other.is_roce() => Some(Extent::unknown(SHORTEST)),
                _ => None,
            };
        });
        extent
    }
}

fn after_addresses(frame: &[u8]) -> &[u8] {
    frame.get(preamble_len(frame) + 12..).unwrap_or_default()
}
