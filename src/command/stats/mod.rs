//! `softrnic stats`: the counters of running devices.

mod table;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softrnic_link::unix_socket::{self, AllowedUsers, UnixConnection};
use softrnic_verbs::{counter_names, limits};

use crate::failure::{Failure, Outcome};
use crate::terminal;

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_MESSAGE: usize = 1 << 16;

/// Show the counters of your running devices and their queue pairs
#[derive(clap::Args)]
#[command(
    after_help = "It sees your own processes in this network namespace, or everyone's for root.

Examples:
  softrnic stats
  watch -n1 softrnic stats --pid 4242"
)]
pub struct Arguments {
    /// Only the devices of this process
    #[arg(long)]
    pid: Option<u32>,
    /// Every queue pair, not only the busiest, and the counters that are still 0
    #[arg(long, short)]
    all: bool,
    /// Print one JSON object, with everything
    #[arg(long)]
    json: bool,
}

#[derive(Serialize, Deserialize)]
struct Device {
    pid: u32,
    program: String,
    address: String,
    interface: String,
    link: String,
    mtu: u32,
    seconds: f64,
    warnings: Vec<String>,
    #[serde(flatten)]
    counts: Counts,
    #[serde(skip_serializing)]
    qp_count: usize,
    #[serde(skip_deserializing)]
    rxe: BTreeMap<&'static str, u64>,
    #[serde(skip_deserializing)]
    mlx5: BTreeMap<&'static str, u64>,
    #[serde(skip_deserializing)]
    qps: Vec<QueuePair>,
}

#[derive(Serialize, Deserialize)]
struct QueuePair {
    qpn: u32,
    transport: String,
    state: String,
    peer: Option<String>,
    peer_qpn: Option<u32>,
    sends: u64,
    receives: u64,
    #[serde(flatten)]
    counts: Counts,
}

#[derive(Serialize, Deserialize)]
struct Counts {
    counters: BTreeMap<String, u64>,
    drops: BTreeMap<String, u64>,
}

impl Counts {
    /// A counter, or a drop reason.
    fn get(&self, name: &str) -> u64 {
        self.counters.get(name).or(self.drops.get(name)).copied().unwrap_or(0)
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let devices = survey(arguments.pid)?;
    if let (Some(pid), []) = (arguments.pid, &devices[..]) {
        return Err(Failure::Found(format!("process {pid} has no device that you can see")));
    }
    if arguments.json {
        terminal::print_json(&BTreeMap::from([("devices", devices)]))
    } else if devices.is_empty() {
        terminal::print("No device of yours is running.")
    } else {
        let tables: Vec<_> =
            devices.iter().map(|device| table::draw(device, arguments.all)).collect();
        terminal::print(tables.join("\n\n"))
    }
}

fn survey(pid: Option<u32>) -> Outcome<Vec<Device>> {
    let prefix =
        format!("{}{}", unix_socket::STATS, pid.map(|pid| format!("{pid}/")).unwrap_or_default());
    let names = unix_socket::list(&prefix)
        .map_err(|error| Failure::Usage(format!("cannot look for devices in /proc: {error}")))?;
    let mut devices = Vec::new();
    for name in names {
        match unix_socket::connect(&name, AllowedUsers::SameUserOrRoot)
            .and_then(|call| call.as_ref().map(hear_device).transpose())
        {
            Ok(device) => devices.extend(device),
            // It has just been closed.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset
                ) => {}
            Err(error) => terminal::warn([complaint(&name, &error)]),
        }
    }
    devices.sort_by(|one, other| (one.pid, &one.address).cmp(&(other.pid, &other.address)));
    Ok(devices)
}

fn complaint(name: &str, error: &io::Error) -> String {
    let pid = name[unix_socket::STATS.len()..].split('/').next().unwrap_or_default();
    terminal::printable(&match error.kind() {
        io::ErrorKind::WouldBlock => format!("process {pid} does not answer, and may be stopped"),
        _ => format!("cannot read the counters of process {pid}: {error}"),
    })
}

fn hear_device(call: &UnixConnection) -> io::Result<Device> {
    let mut room = vec![0; LONGEST_MESSAGE];
    let mut device: Device = recv(call, &mut room)?;
    let count = device.qp_count.min(limits::QUEUE_PAIRS);
    device.qps = (0..count).map(|_| recv(call, &mut room)).collect::<io::Result<_>>()?;
    for names in counter_names::ALL {
        let count = device.counts.get(names.ours);
        device.rxe.extend(names.rxe.map(|name| (name, count)));
        device.mlx5.extend(names.mlx5.map(|name| (name, count)));
    }
    Ok(device)
}

fn recv<T: DeserializeOwned>(call: &UnixConnection, room: &mut [u8]) -> io::Result<T> {
    Ok(serde_json::from_slice(call.recv_within(room, REPLY_TIMEOUT)?)?)
}
