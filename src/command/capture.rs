//! The capture that a command reads.

use std::cell::Cell;
use std::io::{self, IsTerminal, Read};
use std::ops::ControlFlow;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use clap::value_parser;
use softrnic::packet::ROCE_V2_PORT;
use softrnic_pcap::{ReadError, Reader, Record};

use crate::failure::Outcome;
use crate::file::{self, is_standard, unreadable};
use crate::terminal::{self, Progress};

#[derive(clap::Args)]
pub struct PortArgument {
    /// The UDP port that is RoCEv2 in this capture
    #[arg(long, env = "SOFTRNIC_UDP_PORT", value_name = "PORT", default_value_t = ROCE_V2_PORT, value_parser = value_parser!(u16).range(1..))]
    pub udp_port: u16,
}

pub struct Capture {
    reader: Reader<'static>,
    size: Option<u64>,
    bytes_read: Rc<Cell<u64>>,
}

impl Capture {
    pub fn open(path: &Path) -> Outcome<Self> {
        if is_standard(path) && io::stdin().is_terminal() {
            return Err(unreadable(
                path,
                "it is a terminal; pipe a capture in, as from tcpdump -w -",
            ));
        }
        let (input, size) = file::open(path)?;
        Self::new(input, size).map_err(|cause| unreadable(path, cause))
    }

    pub fn new(input: impl Read + 'static, size: Option<u64>) -> Result<Self, ReadError> {
        let bytes_read = Rc::default();
        let reader = Reader::new(Counted(input, Rc::clone(&bytes_read)))?;
        Ok(Self { reader, size, bytes_read })
    }

    /// Whether frames may be long in coming, so that output should not be held back.
    pub fn is_live(&self) -> bool {
        self.size.is_none()
    }

    /// Gives `see` each frame until it breaks off. Returns what else cut the reading short.
    pub fn read(
        &mut self,
        mut progress: Option<Progress>,
        mut see: impl FnMut(&Record<'_>) -> ControlFlow<()>,
    ) -> Option<ReadError> {
        const FRAMES_PER_LOOK: u64 = 1024;
        loop {
            let record = match self.reader.next_record() {
                Ok(record) => record?,
                Err(error) => return Some(error),
            };
            if see(&record).is_break() {
                return None;
            }
            if let Some(progress) =
                progress.as_mut().filter(|_| record.number % FRAMES_PER_LOOK == 0)
            {
                let fraction = self.size.map(|size| self.bytes_read.get() as f64 / size as f64);
                progress.update(Instant::now(), || (fraction, format!("{} frames", record.number)));
            }
            if terminal::interrupted() {
                return Some(ReadError::Interrupted);
            }
        }
    }
}

struct Counted<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.set(self.1.get() + count as u64))
    }
}
