//! The raw and xdp links against bare loops on the same kind of socket, in turns, across a veth.

use std::process::Command;

use softrnic_testkit::{Host, Process, enter_namespace};

const ROUNDS: usize = 7;
const CEILING: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/frame_ceiling");
/// Ethernet, IPv4, UDP, BTH and ICRC.
const HEADERS: u32 = 58;

fn start(program: &str, arguments: &str) -> Process {
    Process::spawn(Command::new(program).args(arguments.split(' ')))
}

/// The addresses are owned, so that the kernel's IP code sees neither side's frames.
fn softrnic(far: &Host, link: &str, mtu: u32) -> f64 {
    let (program, test) =
        (env!("CARGO_BIN_EXE_softrnic"), format!("perf write --link {link} --mtu {mtu}"));
    let mut server =
        far.enter(|| start(program, &format!("{test} --listen --iface eth0 --addr 10.0.0.2")));
    server.await_log("listening on ");
    let client = start(
        program,
        &format!(
            "{test} --connect 10.0.0.2 --iface near --addr 10.0.0.1 --size 1M --duration 1s --json"
        ),
    );
    let report: serde_json::Value = serde_json::from_str(&client.succeed()).unwrap();
    server.succeed();
    report["gbps"].as_f64().unwrap()
}

fn bare(far: &Host, link: &str, mtu: u32) -> f64 {
    let mut receiver =
        far.enter(|| start(CEILING, &format!("{link} receive eth0 {}", mtu + HEADERS)));
    receiver.await_log("ready");
    start(CEILING, &format!("{link} send near {}", mtu + HEADERS)).succeed();
    receiver.succeed().trim().parse::<f64>().unwrap() * f64::from(mtu) * 8e-9
}

fn main() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/frame_ceiling.c");
    Process::spawn(Command::new("cc").args(["-O2", source, "-o", CEILING])).succeed();
    if !enter_namespace() {
        return;
    }
    let far = Host::behind("near", "mtu 4200");
    println!("Gbit/s of payload, 1 MiB RC WRITE, medians of {ROUNDS} rounds");
    println!("link   MTU  softrnic      bare     ratio");
    for (link, mtu) in [("raw", 1024), ("raw", 4096), ("xdp", 1024), ("xdp", 4096)] {
        let round = |_| (softrnic(&far, link, mtu), bare(&far, link, mtu));
        let rounds: Vec<_> =
            (0..ROUNDS).map(round).map(|(ours, bare)| [ours, bare, ours / bare]).collect();
        let [ours, bare, ratio] = [0, 1, 2]
            .map(|column| softrnic_testkit::median(rounds.iter().map(|round| round[column])));
        println!("{link:<4} {mtu:>5} {ours:>9.1} {bare:>9.1} {ratio:>9.2}");
    }
}
