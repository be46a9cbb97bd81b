//! `softrnic explain`: one frame, field by field.

use std::io::{Cursor, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use softrnic_pcap::{Content, Explanation, LinkType, ReadError, Record, dissect, hex, no_roce};

use crate::capture::{self, Capture, PortArgument};
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, Progress};

/// The most text that is taken as a dump.
const LONGEST_DUMP: u64 = 16 << 20;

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
        let (mut input, size) = capture::open(path)?;
        let mut start = Vec::new();
        input
            .by_ref()
            .take(16)
            .read_to_end(&mut start)
            .map_err(|cause| capture::unreadable(path, cause))?;
        let is_text = !start.is_empty()
            && matches!(Capture::new(Cursor::new(start.clone()), None), Err(ReadError::NoCapture));
        let input = Cursor::new(start).chain(input);
        if is_text {
            let frames = hex::parse(&text(input, path)?);
            return Ok(self.dump(&frames.map_err(|cause| {
                capture::unreadable(path, format!("it is no capture, nor a hex dump: {cause}"))
            })?));
        }
        let mut capture =
            Capture::new(input, size).map_err(|cause| capture::unreadable(path, cause))?;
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

/// UTF-8, or the UTF-16 that Windows' shells write.
fn text(input: impl Read, path: &Path) -> Outcome<String> {
    let mut bytes = Vec::new();
    input
        .take(LONGEST_DUMP + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| capture::unreadable(path, cause))?;
    if bytes.len() as u64 > LONGEST_DUMP {
        return Err(capture::unreadable(
            path,
            "it is no capture, and a hex dump may have 16 MiB at most",
        ));
    }
    let units = |read: fn([u8; 2]) -> u16| {
        bytes.as_chunks().0.iter().map(|&pair| read(pair)).collect::<Vec<_>>()
    };
    Ok(match bytes.first_chunk() {
        Some([0xff, 0xfe]) => String::from_utf16_lossy(&units(u16::from_le_bytes)),
        Some([0xfe, 0xff]) => String::from_utf16_lossy(&units(u16::from_be_bytes)),
        _ => String::from_utf8_lossy(&bytes).into(),
    })
}
