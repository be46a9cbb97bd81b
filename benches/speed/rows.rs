//! What is compared with what, and the goal for each ratio.

use std::time::Duration;

use softrnic_testkit::{Host, enter_namespace, has_programs};

use crate::engine::writes_a_second;
use crate::measure::Unit::{self, Gbps, Microseconds, Mpps};
use crate::measure::*;

pub struct Row<'a> {
    pub work: String,
    pub baseline: &'static str,
    pub unit: Unit,
    /// For ours over the baseline's: the least, or of a time the most.
    pub goal: Option<f64>,
    /// Ours, and then the baseline's.
    pub round: &'a dyn Fn() -> [f64; 2],
}

pub type Take<'a> = &'a mut dyn FnMut(Row<'_>);

type Group = fn(Take<'_>);

pub const GROUPS: [(&str, Group); 7] = [
    ("udp", udp),
    ("scale", scale),
    ("frames", frames),
    ("run", run),
    ("rxe", rxe),
    ("engine", engine),
    ("shm", shm),
];

fn udp(take: Take<'_>) {
    for (work, ours, baseline, bare, unit, goal) in [
        ("1 MiB WRITE", "write -s 1M", "Bare, trains of 15", "bw 4096 15", Gbps, 0.75),
        ("1 MiB READ", "read -s 1M", "Bare, trains of 15", "bw 4096 15", Gbps, 0.75),
        ("1 MiB SEND", "send -s 1M", "Bare, trains of 15", "bw 4096 15", Gbps, 0.75),
        ("64 KiB WRITE", "write", "Bare, trains of 15", "bw 4096 15", Gbps, 0.6),
        ("64 KiB WRITE, MTU 1024", "write -m 1024", "Bare, trains of 62", "bw 1024 62", Gbps, 0.6),
        ("64-byte WRITE, in lists", "write -s 64", "Bare, one a call", "bw 64 1", Mpps, 10.0),
        ("8-byte SEND, latency", "send --latency", "Bare ping-pong", "lat", Microseconds, 1.3),
    ] {
        let round = &|| [perf(ours, unit), bare_udp(bare, unit)];
        take(Row { work: format!("udp, {work}"), baseline, unit, goal: Some(goal), round });
    }
    take(Row {
        work: "udp, 8-byte SEND, latency".into(),
        baseline: "Bare, with RC's system calls",
        unit: Microseconds,
        goal: None,
        round: &|| [perf("send --latency", Microseconds), bare_udp("lat rc", Microseconds)],
    });
}

fn scale(take: Take<'_>) {
    for (work, options, baseline, goal) in [
        ("10,000 queue pairs", "--qps 10000 --duration 2s", "One", Some(0.7)),
        ("1% loss", "--fault loss=1%", "No loss", Some(0.5)),
        ("a socket buffer of 208 KiB", "--socket-buffer 208K", "4 MiB", None),
    ] {
        let round = &|| [perf(&format!("write {options}"), Gbps), perf("write", Gbps)];
        take(Row { work: format!("udp, {work}"), baseline, unit: Gbps, goal, round });
    }
}

fn frames(take: Take<'_>) {
    let Some(far) = enter_namespace().then(|| Host::behind("near", "mtu 4200")) else { return };
    for (link, mtu) in [("raw", 1024), ("raw", 4096), ("xdp", 1024), ("xdp", 4096)] {
        let round = &|| [perf_across(&far, link, mtu), bare_across(&far, link, mtu)];
        let work = format!("{link}, 1 MiB WRITE, MTU {mtu}");
        take(Row { work, baseline: "Bare, on such a socket", unit: Gbps, goal: Some(0.85), round });
    }
}

fn run(take: Take<'_>) {
    for (work, theirs, ours, unit, goal) in [
        ("ib_write_bw", "ib_write_bw -n 30000", "write", Gbps, Some(0.9)),
        (
            "ib_write_bw, 64 bytes, posted singly",
            "ib_write_bw -s 64 -n 1000000",
            "write -s 64",
            Mpps,
            None,
        ),
        ("ib_send_lat", "ib_send_lat -s 8 -n 30000", "send --latency", Microseconds, None),
    ] {
        if has_programs(&["ib_write_bw"]) {
            let round = &|| [perftest(theirs, unit), perf(ours, unit)];
            take(Row {
                work: format!("run, {work}"),
                baseline: "softrnic perf",
                unit,
                goal,
                round,
            });
        }
    }
}

fn rxe(take: Take<'_>) {
    let Some(lab) = guest().filter(|_| has_programs(&["ib_write_bw"])) else { return };
    for (test, unit, goal) in [
        ("ib_write_bw", Gbps, 1.5),
        ("ib_read_bw", Gbps, 1.5),
        ("ib_send_lat", Microseconds, 1.0 / 1.5),
    ] {
        for link in ["udp", "shm"] {
            let line = format!("{test} -n 500");
            let round = &|| [Some(link), None].map(|link| perftest_in(&lab, link, &line, unit));
            take(Row {
                work: format!("{link}, {test}, emulated"),
                baseline: "rxe",
                unit,
                goal: Some(goal),
                round,
            });
        }
    }
}

fn engine(take: Take<'_>) {
    for (size, unit, scale, goal) in [(4096, Gbps, 4096.0 * 8e-9, 50.0), (64, Mpps, 1e-6, 10.0)] {
        let round = &|| [writes_a_second(size, Duration::from_millis(500)) * scale, goal];
        take(Row {
            work: format!("Two engines on one core, {size} bytes"),
            baseline: "A fixed figure",
            unit,
            goal: Some(1.0),
            round,
        });
    }
}

fn shm(take: Take<'_>) {
    if has_programs(&["qperf"]) {
        for (work, size, goal) in [
            ("64-byte", 64, Some(10.0)),
            ("512-byte", 512, None),
            ("4 KiB", 4096, None),
            ("64 KiB", 65_536, Some(1.73)),
        ] {
            let round = &|| [perf(&format!("write --link shm -s {size}"), Gbps), tcp(size, Gbps)];
            take(Row {
                work: format!("shm, {work} WRITE"),
                baseline: "TCP",
                unit: Gbps,
                goal,
                round,
            });
        }
        let round = &|| [perf("send --latency --link shm", Microseconds), tcp(8, Microseconds)];
        take(Row {
            work: "shm, 8-byte SEND, latency".into(),
            baseline: "TCP's mean",
            unit: Microseconds,
            goal: None,
            round,
        });
    }
    let round = &|| [perf("send --latency --link shm", Microseconds), 1.2];
    take(Row {
        work: "shm, 8-byte SEND, latency".into(),
        baseline: "A fixed figure",
        unit: Microseconds,
        goal: Some(1.0),
        round,
    });
}
