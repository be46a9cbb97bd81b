//! `softrnic check`: what happened in a capture, and who broke which rule.

use std::ops::ControlFlow;
use std::path::PathBuf;

use softrnic_pcap::check::{Checker, Rule, Severity, Text};
use softrnic_pcap::dissect;
use softrnic_pcap::html::{self, Trace};

use crate::capture::{Capture, PortArgument};
use crate::failure::{Failure, Outcome};
use crate::file::{self, Output};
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
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// List every connection and loss episode, not only the worst few
    #[arg(long, short)]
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
    let page = arguments.html.as_deref().map(|out| Output::open(out, path, "capture"));
    let mut page = page.transpose()?.map(|output| (output, Trace::default()));
    let mut checker = Checker::new(if arguments.messages { LISTED_MESSAGES } else { 0 });
    terminal::catch_interrupts();
    let ending = capture.read(Some(Progress::start()), |record| {
        dissect(record, arguments.port.udp_port, |sighting| {
            let placement = checker.see(sighting);
            if let Some((_, trace)) = &mut page {
                trace.record(sighting, placement);
            }
        });
        ControlFlow::Continue(())
    });
    let report = checker.finish(ending.as_ref());

    let name = file::name(path);
    if arguments.json {
        terminal::print_json_so_far(&report)?;
    } else {
        terminal::print_verdicts(format_args!(
            "{name}: {}",
            Text { report: &report, all: arguments.all }
        ))?;
    }
    if let Some((output, trace)) = page {
        output.write(|file| html::write(file, &name, &report, &trace))?;
    }
    if report.count(Severity::Error) > 0 { Err(Failure::Reported) } else { Ok(()) }
}

fn list_rules() -> Outcome {
    let line =
        |rule: &Rule| format!("{:<8} {:<20} {}", rule.severity(), rule.name(), rule.meaning());
    terminal::print_verdicts(Rule::ALL.iter().map(line).collect::<Vec<_>>().join("\n"))
}
