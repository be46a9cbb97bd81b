//! `softrnic check`: what happened in a capture, and who broke which rule.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use softrnic_pcap::check::{Checker, Rule, Severity, Text};
use softrnic_pcap::dissect;
use softrnic_pcap::html::{self, Trace};

use crate::capture::{self, Capture, PortArgument, unwritable};
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, Progress};

const LISTED_MESSAGES: usize = 100_000;

/// Follow the connections in a capture, and say who broke which rule
#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if a sender broke the protocol or a frame is corrupt.

Example:
  softrnic check roce.pcap --html report.html")]
pub struct Arguments {
    /// A pcap or pcapng file, gzipped or not; - for standard input
    #[arg(required_unless_present = "rules")]
    file: Option<PathBuf>,

    /// Also write a page with the findings, a ladder diagram and a plot of PSNs over time
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// List every connection and loss episode, not only the worst few
    #[arg(long)]
    all: bool,

    /// List the messages too, up to 100,000
    #[arg(long)]
    messages: bool,

    #[command(flatten)]
    port: PortArgument,

    /// List the rules instead
    #[arg(long, exclusive = true)]
    rules: bool,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let Some(path) = &arguments.file else { return list_rules() };
    let mut capture = Capture::open(path)?;
    let mut page = arguments.html.as_deref().map(|out| Page::create(out, path)).transpose()?;
    let mut checker = Checker::new(if arguments.messages { LISTED_MESSAGES } else { 0 });
    terminal::catch_interrupts();
    let ending = capture.read(Some(Progress::start()), |record| {
        dissect(record, arguments.port.udp_port, |sighting| {
            let placement = checker.see(sighting);
            page.iter_mut().for_each(|page| page.trace.record(sighting, placement));
        });
        ControlFlow::Continue(())
    });
    let report = checker.finish(ending.as_ref());

    let name = capture::name(path);
    if arguments.json {
        terminal::print_json(&report)?;
    } else {
        terminal::print(format_args!("{name}: {}", Text { report: &report, all: arguments.all }))?;
    }
    if let Some(Page { path, mut file, trace }) = page {
        let written = html::write(&mut file, &name, &report, &trace).and_then(|()| file.flush());
        written.map_err(|cause| unwritable(path, cause))?;
    }
    if report.count(Severity::Error) > 0 { Err(Failure::Reported) } else { Ok(()) }
}

fn list_rules() -> Outcome {
    let line =
        |rule: &Rule| format!("{:<8} {:<20} {}", rule.severity(), rule.name(), rule.meaning());
    terminal::print(Rule::ALL.iter().map(line).collect::<Vec<_>>().join("\n"))
}

struct Page<'a> {
    path: &'a Path,
    file: BufWriter<File>,
    trace: Trace,
}

impl<'a> Page<'a> {
    /// The file is made first, so that a wrong path does not cost a long run.
    fn create(path: &'a Path, capture: &Path) -> Outcome<Self> {
        if capture::is_same_file(path, capture) {
            return Err(unwritable(path, "that is the capture itself"));
        }
        if capture::is_standard(path) {
            return Err(Failure::Usage(
                "--html needs a file's name, since the report goes to standard output".into(),
            ));
        }
        let file = File::create(path).map_err(|cause| unwritable(path, cause))?;
        Ok(Self { path, file: BufWriter::new(file), trace: Trace::default() })
    }
}
