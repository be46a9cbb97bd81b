//! Reading pcap and pcapng, plain or gzipped, one frame at a time and in bounded memory.

mod classic;
mod error;
mod ng;
mod source;

use std::io::Read;
use std::ops::Range;
use std::time::Duration;

pub use error::ReadError;
use source::Source;

/// The longest record or block. A frame is 64 KiB at most, and capture tools stop at 256 KiB.
const MAX_RECORD: usize = 16 << 20;

/// What a frame starts with, by its number in tcpdump.org's registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkType(pub u16);

impl LinkType {
    /// Ethernet.
    pub const ETHERNET: Self = Self(1);
    /// IPv4 or IPv6, with nothing before it.
    pub const RAW_IP: Self = Self(101);
    /// What `tcpdump -i any` wrote before libpcap 1.10.
    pub const LINUX_COOKED: Self = Self(113);
    /// What `tcpdump -i any` writes since.
    pub const LINUX_COOKED_V2: Self = Self(276);
    /// Endace's extensible record format, which ibdump writes.
    pub const ERF: Self = Self(197);
}

/// One frame of a capture.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// Its number, from 1, as Wireshark counts.
    pub number: u64,
    /// When it was seen, after the Unix epoch.
    pub time: Duration,
    /// The interface that saw it, within its section.
    pub interface: u32,
    /// What it starts with.
    pub link_type: LinkType,
    /// As much of it as was kept.
    pub bytes: &'a [u8],
    /// Whether the sniffer says that it kept less than it saw.
    pub is_snapped: bool,
}

/// A frame, located in the source's buffer.
struct Located {
    time: Duration,
    interface: u32,
    link_type: LinkType,
    /// Where its bytes are in the record.
    range: Range<usize>,
    original_len: u32,
}

/// What one record of a file turned out to be.
enum Item {
    Frame(Located),
    /// No frame, but Wireshark gives it a frame number.
    Numbered,
    Metadata,
}

enum Format {
    Classic(classic::File),
    Ng(ng::File),
}

/// The frames of a capture.
pub struct Reader<'a> {
    source: Source<'a>,
    format: Format,
    frames: u64,
}

impl<'a> Reader<'a> {
    /// Recognises the format by its first bytes.
    pub fn new(input: impl Read + 'a) -> Result<Self, ReadError> {
        let mut source = Source::new(input)?;
        let start = source.peek(classic::SIGNATURE_LEN)?;
        let format = if start.starts_with(&ng::MAGIC) {
            Format::Ng(ng::File::default())
        } else if classic::is_header(start) {
            Format::Classic(classic::File::open(&mut source)?)
        } else {
            return Err(ReadError::unrecognised(start));
        };
        Ok(Self { source, format, frames: 0 })
    }

    /// The next frame. After an error there is no more to read, and the frames before it stand.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, ReadError> {
        while !self.source.peek(1)?.is_empty() {
            let item = match &mut self.format {
                Format::Classic(file) => file.next(&mut self.source)?,
                Format::Ng(file) => file.next(&mut self.source)?,
            };
            self.frames += u64::from(!matches!(item, Item::Metadata));
            if let Item::Frame(Located { time, interface, link_type, range, original_len }) = item {
                let bytes = &self.source.taken()[range];
                return Ok(Some(Record {
                    number: self.frames,
                    time,
                    interface,
                    link_type,
                    bytes,
                    is_snapped: bytes.len() < original_len as usize,
                }));
            }
        }
        Ok(None)
    }
}

/// The 32 bits at `offset` of a header that is known to hold them.
fn word(header: &[u8], offset: usize, big_endian: bool) -> u32 {
    let bytes = std::array::from_fn(|index| header[offset + index]);
    if big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }
}
