//! `softrnic interop`: every kind of transfer between softrnic and an agent's device.

use std::path::PathBuf;
use std::time::Instant;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use softrnic::{Device, DropReason, Faults, Mtu};
use softrnic_conform::agent::{self, Control, Description, Puppet};
use softrnic_conform::interop::{self, Cell, Tally, Transfer};
use softrnic_conform::{Trouble, Verdict};

use crate::device::{self, DeviceArguments};
use crate::failure::{Failure, Outcome};
use crate::results::{Entry, Results};
use crate::target::{AgentArguments, options_towards};
use crate::terminal::{self, Progress};
use crate::values::{self, Transport, show_size};

const LARGEST: u32 = 64 << 20;
const MOST_ATTEMPTS: usize = 16;

/// Run every transport, operation, size, MTU, direction and loss against a device, and compare the data
#[derive(clap::Args)]
#[command(
    mut_arg("agent", |agent| agent.required(true)),
    after_help = "Examples:
  softrnic interop --agent 192.0.2.2 --token secret
  softrnic interop --agent 127.0.0.1 --transport rc --operation read --size 1M --loss 0%,5%"
)]
pub struct Arguments {
    /// The transport services
    #[arg(long, value_delimiter = ',', default_value = "rc,uc,ud", ignore_case = true)]
    transport: Vec<Transport>,
    /// The operations [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(Transfer::ALL.map(Transfer::name)).map(transfer))]
    operation: Vec<Transfer>,
    /// The message sizes, up to 64M. Atomics have 8 bytes, and datagrams one MTU at most
    #[arg(long, short, value_delimiter = ',', default_value = "1,4097,64K", value_parser = values::size)]
    size: Vec<u32>,
    /// The path MTUs, or with --mtu only that one
    #[arg(long, value_name = "BYTES", value_delimiter = ',', default_value = "256,1024,4096", value_parser = values::mtu)]
    mtus: Vec<Mtu>,
    /// The chances that a packet is lost, each way
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', default_value = "0%,2%", value_parser = loss)]
    loss: Vec<(String, Faults)>,
    /// The ACK timeout, as the power in 4.096 us * 2^N; 14 is 67 ms
    #[arg(long, value_name = "N", default_value_t = 14, value_parser = clap::value_parser!(u8).range(1..=18))]
    timeout: u8,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    agent: AgentArguments,
    #[command(flatten)]
    device: DeviceArguments,
}

fn transfer(name: String) -> Transfer {
    Transfer::ALL
        .into_iter()
        .find(|transfer| name.eq_ignore_ascii_case(transfer.name()))
        .unwrap_or(Transfer::Send)
}

fn loss(text: &str) -> Result<(String, Faults), String> {
    let text = if text.trim() == "0" { "0%" } else { text.trim() };
    format!("loss={text}")
        .parse()
        .map(|faults| (text.into(), faults))
        .map_err(|error: softrnic::FaultsError| error.to_string())
}

#[derive(Serialize)]
struct Detail {
    transport: Transport,
    operation: Transfer,
    size: u32,
    mtu: u32,
    /// `to` the agent's device, or `from` it: which end posts the work.
    direction: &'static str,
    loss: String,
    #[serde(flatten)]
    tally: Tally,
    packets_lost: u64,
    /// The size as it was asked for.
    #[serde(skip)]
    row: String,
}

struct Matrix<'a> {
    arguments: &'a Arguments,
    theirs: (agent::Client, Description),
    results: Results<Detail>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    if arguments.size.iter().any(|&size| size > LARGEST) {
        return Err(Failure::Usage("a message here has 64M at most (--size)".into()));
    } else if arguments.device.options(None).link.faults != Faults::default() {
        return Err(Failure::Usage(
            "the matrix has losses of its own: use --loss in place of --fault".into(),
        ));
    }
    arguments
        .junit
        .iter()
        .try_for_each(|path| Results::<()>::new(String::new()).write_junit("interop", path))?;
    let theirs =
        arguments.agent.connect()?.ok_or(Failure::Usage("name the agent (--agent)".into()))?;
    let mut matrix = Matrix {
        arguments,
        results: Results::new(format!("{} at {}", theirs.1.name, theirs.1.address)),
        theirs,
    };
    terminal::catch_interrupts();
    for (index, loss) in arguments.loss.iter().enumerate() {
        let mut options =
            options_towards(&arguments.device, matrix.theirs.1.address, matrix.theirs.1.roce_v1)?;
        options.link.faults = loss.1;
        // Each loss has a device of its own, and so a capture.
        options.link.pcap = options.link.pcap.map(|path| {
            if index == 0 { path } else { path.with_extension(format!("{index}.pcap")) }
        });
        if let Err(trouble) = matrix.run_under(loss, &device::open(&options)?) {
            matrix.results.error = Some(terminal::printable(&trouble.to_string()));
            break;
        }
    }
    let results = matrix.results;
    if arguments.json { terminal::print_json(&results) } else { terminal::print(draw(&results)) }?;
    arguments.junit.iter().try_for_each(|path| results.write_junit("interop", path))?;
    results.outcome()
}

impl Matrix<'_> {
    /// Each with its row's title.
    fn cells(&self, is_lossy: bool) -> Vec<(String, Cell)> {
        let Arguments { transport, operation, size, mtus, timeout, device, .. } = self.arguments;
        let (transfers, mtus) = (
            if operation.is_empty() { &Transfer::ALL[..] } else { operation },
            device.mtu.map_or(mtus.clone(), |mtu| vec![mtu]),
        );
        let mut cells = Vec::new();
        for &transport in transport {
            for &transfer in transfers.iter().filter(|transfer| transfer.exists_on(transport)) {
                let mut sizes: Vec<_> =
                    size.iter().map(|&size| if transfer.is_atomic() { 8 } else { size }).collect();
                sizes
                    .iter_mut()
                    .filter(|_| transport == Transport::Ud)
                    .for_each(|size| *size = 4096.min(*size));
                sizes.dedup();
                for (size, mtu) in sizes
                    .into_iter()
                    .flat_map(|size| mtus.iter().map(move |mtu| (size, mtu.bytes())))
                {
                    let (shown, size) = match transport {
                        Transport::Ud if size > 256 => {
                            (format!("{} or the MTU", show_size(size)), size.min(mtu))
                        }
                        _ => (show_size(size), size),
                    };
                    let row = format!("{} {} {shown}", transport.qp_type(), transfer.name());
                    cells.push((
                        row,
                        Cell { transport, transfer, size, mtu, is_lossy, timeout: *timeout },
                    ));
                }
            }
        }
        cells
    }

    fn run_under(
        &mut self,
        (loss, faults): &(String, Faults),
        device: &Device,
    ) -> Result<(), Trouble> {
        let (mut ours, cells) =
            (Puppet::new(device.clone()), self.cells(*faults != Faults::default()));
        let (own, total) = (ours.describe()?, 2 * cells.len() * self.arguments.loss.len());
        let lost = || device.counters().drops.get(DropReason::InjectedLoss);
        for ((row, cell), direction) in cells.iter().flat_map(|cell| [(cell, "to"), (cell, "from")])
        {
            let Cell { transport, transfer: operation, size, mtu, .. } = *cell;
            let name = format!(
                "{}/{}/size-{size}/mtu-{mtu}/{direction}/loss-{loss}",
                transport.qp_type(),
                operation.name()
            )
            .to_lowercase();
            let _progress = Progress::now(self.results.cases.len() as f64 / total as f64, &name);
            let (start, lost_before, most) =
                (Instant::now(), lost(), own.mtu.min(self.theirs.1.mtu));
            let mut attempt = || {
                let mut ends: [(&mut dyn Control, _); 2] =
                    [(&mut ours, &own), (&mut self.theirs.0, &self.theirs.1)];
                ends.rotate_left(usize::from(direction == "from"));
                interop::run(*cell, ends)
            };
            let tally = match () {
                () if terminal::interrupted() => Err(Trouble::Lost("interrupted".into())),
                () if mtu > most => {
                    Err(Trouble::Refused(format!("this path has an MTU of {most}")))
                }
                () => until_tried(&mut attempt, || !cell.is_lossy || lost() > lost_before),
            };
            let (result, message, tally) = match tally {
                Ok(Ok(tally)) => (Verdict::Pass, None, tally),
                Ok(Err(wrong)) => (Verdict::Fail, Some(wrong), Tally::default()),
                Err(Trouble::Refused(reason)) => (Verdict::Skip, Some(reason), Tally::default()),
                Err(lost) => return Err(lost),
            };
            let (loss, row, packets_lost, message) = (
                loss.clone(),
                row.clone(),
                lost() - lost_before,
                message.map(|text| terminal::printable(&text)),
            );
            let detail = Detail {
                transport,
                operation,
                size,
                mtu,
                direction,
                loss,
                tally,
                packets_lost,
                row,
            };
            self.results.cases.push(Entry {
                name,
                result,
                message,
                seconds: start.elapsed().as_secs_f64(),
                detail,
                excuse: None,
            });
        }
        Ok(())
    }
}

type Attempt = Result<Result<Tally, String>, Trouble>;

/// A cell under loss that happens to lose nothing has shown nothing, so it runs again.
fn until_tried(mut attempt: impl FnMut() -> Attempt, is_tried: impl Fn() -> bool) -> Attempt {
    for _ in 1..MOST_ATTEMPTS {
        match attempt() {
            Ok(Ok(_)) if !is_tried() && !terminal::interrupted() => {}
            ending => return ending,
        }
    }
    attempt()
}

fn pass_mark(tally: &Tally) -> &'static str {
    match tally {
        Tally { stalled: true, .. } => "ok*",
        Tally { delivered: 0, .. } => "ok0",
        _ => "ok",
    }
}

fn distinct<T: PartialEq>(all: impl Iterator<Item = T>) -> Vec<T> {
    all.fold(Vec::new(), |mut seen, one| {
        seen.extend((!seen.contains(&one)).then_some(one));
        seen
    })
}

/// A row for each transport, operation and size, and a pair of columns for each loss and MTU.
fn draw(results: &Results<Detail>) -> String {
    let details = || results.cases.iter().map(|entry| &entry.detail);
    let (rows, columns) = (
        distinct(details().map(|cell| &cell.row)),
        distinct(details().map(|cell| (&cell.loss, cell.mtu))),
    );
    let width = rows.iter().map(|row| row.len()).max().unwrap_or(0);
    let line = |title: &str, cell: &dyn Fn(&String, u32) -> String| {
        let cells = columns.iter().map(|&(loss, mtu)| format!("  {:<9}", cell(loss, mtu)));
        format!("{title:<width$}{}", String::from_iter(cells)).trim_end().to_owned()
    };
    let mark = |entry: &Entry<Detail>| {
        format!("{:<4}", [pass_mark(&entry.detail.tally), "FAIL", "-"][entry.result as usize])
    };
    let marks = |row: &String, loss: &String, mtu| {
        let here = results.cases.iter().filter(|entry| {
            (&entry.detail.row, &entry.detail.loss, entry.detail.mtu) == (row, loss, mtu)
        });
        Vec::from_iter(here.map(mark)).join(" ")
    };
    let head = [
        line("loss", &|loss, _| loss.clone()),
        line("MTU", &|_, mtu| mtu.to_string()),
        line("the device", &|_, _| "to   from".into()),
    ];
    let body = rows.iter().map(|row| line(row, &|loss, mtu| marks(row, loss, mtu)));
    let failures =
        results.cases.iter().filter(|entry| entry.result == Verdict::Fail).map(|entry| {
            format!("FAIL  {}: {}", entry.name, entry.message.as_deref().unwrap_or_default())
        });
    let skips = distinct(
        results
            .cases
            .iter()
            .filter(|entry| entry.result == Verdict::Skip)
            .filter_map(|entry| entry.message.as_ref()),
    );
    let legend = [
        ("ok*", "nothing wrong came, but after a loss nothing got through any more"),
        ("ok0", "each message lost a packet and none was delivered, so no data was compared"),
    ];
    let passes = || results.cases.iter().filter(|entry| entry.result == Verdict::Pass);
    let is_used =
        |(mark, _): &&(&str, _)| passes().any(|entry| pass_mark(&entry.detail.tally) == *mark);
    let legend = legend.iter().filter(is_used).map(|(mark, meaning)| format!("{mark}   {meaning}"));
    let notes = failures.chain(legend).chain(skips.iter().map(|reason| format!("skip  {reason}")));
    Vec::from_iter(
        head.into_iter().chain(body).chain([String::new()]).chain(notes).chain([results.summary()]),
    )
    .join("\n")
}
