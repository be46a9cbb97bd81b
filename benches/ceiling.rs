//! `softrnic perf` against a bare UDP loop with no protocol work, in turns, as a ratio.

use std::process::Command;

use softrnic_testkit::{Process, median};

const ROUNDS: usize = 9;

fn output(program: &str, arguments: &str) -> String {
    Process::spawn(Command::new(program).args(arguments.split(' '))).succeed()
}

fn main() {
    let ceiling = concat!(env!("CARGO_TARGET_TMPDIR"), "/udp_ceiling");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/udp_ceiling.c");
    Process::spawn(Command::new("cc").args(["-O2", source, "-o", ceiling])).succeed();

    println!("Gbit/s of payload: 1 MiB RC WRITE at MTU 4096, against UDP trains of 15");
    println!("{:>10} {:>10} {:>10}", "softrnic", "ceiling", "ratio");
    let round = |_| {
        let report =
            output(env!("CARGO_BIN_EXE_softrnic"), "perf write --size 1M --mtu 4096 --json");
        let ours =
            serde_json::from_str::<serde_json::Value>(&report).unwrap()["gbps"].as_f64().unwrap();
        let bare: f64 = output(ceiling, "bw 4096 15").split(' ').next().unwrap().parse().unwrap();
        println!("{ours:>10.1} {bare:>10.1} {:>10.2}", ours / bare);
        [ours, bare, ours / bare]
    };
    let rounds: Vec<[f64; 3]> = (0..ROUNDS).map(round).collect();
    let [ours, bare, ratio] =
        [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column])));
    println!("{ours:>10.1} {bare:>10.1} {ratio:>10.2}   medians");
}
