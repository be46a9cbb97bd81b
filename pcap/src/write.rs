//! Writing Ethernet frames to a pcap file.

use std::io::{self, Write};
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriteError, PcapWriter};

/// Writes Ethernet frames in the classic pcap format, with nanosecond timestamps.
pub struct Writer<W: Write>(PcapWriter<W>);

impl<W: Write> Writer<W> {
    /// Starts a capture by writing its header.
    pub fn new(output: W) -> io::Result<Self> {
        let header = PcapHeader {
            snaplen: 262_144,
            ts_resolution: PcapTsResolution::NanoSecond,
            ..PcapHeader::default()
        };
        PcapWriter::with_header(output, header).map(Self).map_err(into_io)
    }

    /// Adds one whole frame, seen at `time` after the Unix epoch.
    pub fn write(&mut self, time: Duration, frame: &[u8]) -> io::Result<()> {
        let length = u32::try_from(frame.len()).map_err(io::Error::other)?;
        let packet = PcapPacket::new(time, length, frame).map_err(io::Error::other)?;
        self.0.write_packet(&packet).map(drop).map_err(into_io)
    }

    /// Flushes the output.
    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(into_io)
    }
}

fn into_io(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(error) => error,
        other => io::Error::other(other),
    }
}
