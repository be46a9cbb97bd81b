//! Finding the frames in bytes that have no capture format round them.
//!
//! A dump does not say what it starts with, where a frame ends, or in which order a bus carries the
//! bytes of a word. Each is found by trying, until something is RoCE.

use std::time::Duration;

use crate::hex::{self, HexError};
use crate::{Content, LinkType, Record, dissect};

/// `tcpdump -x` leaves Ethernet out.
const LINK_TYPES: [LinkType; 4] =
    [LinkType::ETHERNET, LinkType::RAW_IP, LinkType::LINUX_COOKED_V2, LinkType::LINUX_COOKED];
const BUS_WIDTHS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
/// Pad, FCS, idle symbols and the rest of a word.
const LONGEST_GAP: usize = 128;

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
            let reading = BUS_WIDTHS.into_iter().find_map(|width| {
                let bytes =
                    Vec::from_iter(run.chunks(width).flat_map(|word| word.iter().rev()).copied());
                let is_it = |&kind: &LinkType| roce_end(kind, &bytes, udp_port).is_some();
                Some((LINK_TYPES.into_iter().find(is_it)?, width, bytes))
            });
            let (link_type, width, bytes) = reading.unwrap_or((LinkType::ETHERNET, 1, run));
            dump.bus_width = dump.bus_width.or((width > 1).then_some(width));
            dump.add_frames(link_type, &bytes, udp_port);
        }
        Ok(dump)
    }

    fn add_frames(&mut self, link_type: LinkType, mut bytes: &[u8], udp_port: u16) {
        while let Some(end) = roce_end(link_type, bytes, udp_port)
            && let Some(next) = (end..bytes.len().min(end + LONGEST_GAP))
                .find(|&start| roce_end(link_type, &bytes[start..], udp_port).is_some())
        {
            self.frames.push((link_type, bytes[..next].into()));
            bytes = &bytes[next..];
        }
        self.frames.push((link_type, bytes.into()));
    }

    /// Its frames, all at time 0.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        (1..).zip(&self.frames).map(|(number, (kind, bytes))| record(number, *kind, bytes))
    }
}

fn record(number: u64, link_type: LinkType, bytes: &[u8]) -> Record<'_> {
    Record { number, time: Duration::ZERO, interface: 0, link_type, bytes, is_snapped: true }
}

/// If `bytes` start with RoCE, where that ends.
fn roce_end(link_type: LinkType, bytes: &[u8], udp_port: u16) -> Option<usize> {
    let mut end = None;
    dissect(&record(1, link_type, bytes), udp_port, |sighting| {
        end = match sighting.content {
            Content::Roce(roce) if sighting.number.segment.is_none() => {
                Some(bytes.len() - roce.view.trailer.len())
            }
            other => other.is_roce().then_some(bytes.len()),
        };
    });
    end
}
