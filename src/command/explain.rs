//! `softrnic explain`: one frame, field by field.

use std::io::{Cursor, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use softrnic_pcap::{Content, Explanation, LinkType, ReadError, Record, dissect, hex, no_roce};

use crate::capture::{Capture, PortArgument};
use crate::failure::{Failure, Outcome};
use crate::file;
use crate::terminal::{self, Progress};

/// The most text that is taken as a dump.
const LONGEST_DUMP: usize = 16 << 20;

/// Show each field of one frame, and work its ICRC step by step
#[derive(clap::Args)]
#[command(after_help = "Examples:
  softrnic explain roce.pcap --frame 12
  softrnic craft RC_SEND_ONLY text=hello | softrnic explain -")]
pub struct Arguments {
    /// A capture, or a text file with a hex dump; - for standard input
    #[arg(required_unless_present = "hex", conflicts_with = "hex")]
    file: Option<PathBuf>,

    /// The frame's number, from 1; 7.2 is the second packet of a train [default: the first RoCE]
    #[arg(long, value_name = "N", value_parser = number)]
    frame: Option<(u64, Option<usize>)>,

    /// The frame's bytes, as tcpdump -xx, Wireshark or xxd show them, or plain
    #[arg(long, value_name = "BYTES", num_args = 1..)]
    hex: Option<Vec<String>>,

    #[command(flatten)]
    port: PortArgument,
}

fn number(text: &str) -> Result<(u64, Option<usize>), &'static str> {
    let (frame, segment) =
        text.split_once('.').map_or((text, None), |(frame, segment)| (frame, Some(segment)));
    match (frame.parse(), segment.map(str::parse).transpose()) {
        (Ok(frame @ 1..), Ok(segment @ (None | Some(1..)))) => Ok((frame, segment)),
        _ => Err("frames count from 1"),
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let mut search = Search { arguments, frames: 0, result: None };
    let ending = match (&arguments.file, arguments.hex.as_deref().unwrap_or_default()) {
        (Some(path), _) => search.file(path)?,
        (None, [only]) if only == "-" => search.file(Path::new("-"))?,
        (None, words) => {
            let frames = hex::parse(&words.join(" "))
                .map_err(|cause| Failure::Usage(format!("cannot read --hex: {cause}")))?;
            search.dump(&frames)
        }
    };
    let cut = ending.map(|cause| format!(" ({cause})")).unwrap_or_default();
    match (search.result, arguments.frame) {
        (Some(Ok(explanation)), _) => terminal::print(explanation),
        (Some(Err(refusal)), _) => Err(Failure::Usage(refusal)),
        (None, Some((frame, _))) => Err(Failure::Usage(format!(
            "there is no frame {frame}: the last is {}{cut}",
            search.frames
        ))),
        (None, None) => Err(Failure::Usage(no_roce(search.frames) + &cut)),
    }
}

struct Search<'a> {
    arguments: &'a Arguments,
    frames: u64,
    result: Option<Result<String, String>>,
}

impl Search<'_> {
    fn file(&mut self, path: &Path) -> Outcome<Option<ReadError>> {
        let (mut input, size) = file::open(path)?;
        let mut start = Vec::new();
        input
            .by_ref()
            .take(16)
            .read_to_end(&mut start)
            .map_err(|cause| file::unreadable(path, cause))?;
        let is_text = !start.is_empty()
            && matches!(Capture::new(Cursor::new(start.clone()), None), Err(ReadError::NoCapture));
        let input = Cursor::new(start).chain(input);
        if is_text {
            return Ok(self.dump(&read_dump(input).map_err(|cause| file::unreadable(path, cause))?));
        }
        let mut capture =
            Capture::new(input, size).map_err(|cause| file::unreadable(path, cause))?;
        Ok(capture.read(Some(Progress::start()), |record| self.frame(record, false)))
    }

    /// A dump does not say what it starts with: `tcpdump -x` leaves Ethernet out.
    fn dump(&mut self, frames: &[Vec<u8>]) -> Option<ReadError> {
        let guesses = [
            LinkType::ETHERNET,
            LinkType::RAW_IP,
            LinkType::LINUX_COOKED_V2,
            LinkType::LINUX_COOKED,
        ];
        let _ = (1..).zip(frames).try_for_each(|(number, bytes)| {
            let records = guesses.map(|link_type| Record {
                number,
                time: Duration::ZERO,
                interface: 0,
                link_type,
                bytes,
                is_snapped: true,
            });
            let record = records.iter().find(|record| self.is_roce(record)).unwrap_or(&records[0]);
            self.frame(record, frames.len() == 1)
        });
        None
    }

    fn is_roce(&self, record: &Record<'_>) -> bool {
        let mut is_roce = false;
        dissect(record, self.arguments.port.udp_port, |sighting| {
            is_roce = sighting.content.is_roce()
        });
        is_roce
    }

    fn frame(&mut self, record: &Record<'_>, is_alone: bool) -> ControlFlow<()> {
        self.frames = record.number;
        let is_wanted = self
            .arguments
            .frame
            .map_or_else(|| is_alone || self.is_roce(record), |(frame, _)| frame == record.number);
        if !is_wanted {
            return ControlFlow::Continue(());
        }
        let (frame, segment) =
            (record.number, self.arguments.frame.and_then(|(_, segment)| segment).unwrap_or(1));
        self.result = Some(Err(format!("frame {frame} has no packet {segment}")));
        dissect(record, self.arguments.port.udp_port, |sighting| {
            if sighting.number.segment.unwrap_or(1) == segment {
                self.result = Some(match sighting.content {
                    Content::Foreign(cause) => Err(format!("frame {frame} is not RoCE: {cause}")),
                    Content::Unreadable(cause) => {
                        Err(format!("frame {frame} cannot be read: {cause}"))
                    }
                    _ => Ok(Explanation(sighting).to_string()),
                });
            }
        });
        ControlFlow::Break(())
    }
}

fn read_dump(input: impl Read) -> Result<Vec<Vec<u8>>, String> {
    let text = file::take_text(input, LONGEST_DUMP).map_err(|cause| cause.to_string())?;
    let text = text.ok_or("it is no capture, and a hex dump may have 16 MiB at most")?;
    hex::parse(&text).map_err(|cause| format!("it is no capture, nor a hex dump: {cause}"))
}
