//! What is compared with what, and the goal for each ratio.

use std::time::Duration;

use softrnic_testkit::{Host, enter_namespace, has_programs};

use crate::engine::writes_a_second;
use crate::measure::Unit::{self, Gbps, Microseconds, Mpps, Seconds};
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

pub const GROUPS: [(&str, Group); 8] = [
    ("udp", udp),
    ("scale", scale),
    ("frames", frames),
    ("run", run),
    ("perftest", stock_programs),
    ("rxe", rxe),
    ("engine", engine),
    ("shm", shm),
];

const UDP: &str = "--link udp";

fn perf_on_udp(arguments: &str, unit: Unit) -> f64 {
    let (test, options) = arguments.split_once(' ').unwrap_or((arguments, ""));
    perf(&format!("{test} {UDP} {options}"), unit)
}

fn udp(take: Take<'_>) {
    for (work, ours, baseline, bare, unit, goal) in [
        ("1 MiB WRITE", "write -s 1M", "Bare, GSO batches of 15", "bw 4096 15", Gbps, 0.75),
        ("1 MiB READ", "read -s 1M", "Bare, GSO batches of 15", "bw 4096 15", Gbps, 0.75),
        ("1 MiB SEND", "send -s 1M", "Bare, GSO batches of 15", "bw 4096 15", Gbps, 0.75),
        ("64 KiB WRITE", "write", "Bare, GSO batches of 15", "bw 4096 15", Gbps, 0.6),
        (
            "64 KiB WRITE, MTU 1024",
            "write -m 1024",
            "Bare, GSO batches of 62",
            "bw 1024 62",
            Gbps,
            0.6,
        ),
        ("64-byte WRITE, in lists", "write -s 64", "Bare, one a call", "bw 64 1", Mpps, 10.0),
        ("8-byte SEND, latency", "send --latency", "Bare ping-pong", "lat", Microseconds, 1.8),
    ] {
        let round = &|| [perf_on_udp(ours, unit), bare_udp(bare, unit)];
        take(Row { work: format!("udp, {work}"), baseline, unit, goal: Some(goal), round });
    }
    take(Row {
        work: "udp, 8-byte SEND, latency".into(),
        baseline: "Bare, with an ACK first",
        unit: Microseconds,
        goal: None,
        round: &|| [perf_on_udp("send --latency", Microseconds), bare_udp("lat rc", Microseconds)],
    });
}

fn scale(take: Take<'_>) {
    for (work, options, baseline, goal) in [
        ("10,000 queue pairs", "--qps 10000 --duration 2s", "One", Some(0.7)),
        ("1% loss", "--fault loss=1%", "No loss", Some(0.5)),
        ("a socket buffer of 208 KiB", "--socket-buffer 208K", "4 MiB", None),
    ] {
        let round =
            &|| [perf_on_udp(&format!("write {options}"), Gbps), perf_on_udp("write", Gbps)];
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
            let round = &|| [perftest(UDP, theirs, unit), perf_on_udp(ours, unit)];
            take(Row {
                work: format!("udp, run, {work}"),
                baseline: "softrnic perf",
                unit,
                goal,
                round,
            });
        }
    }
}

/// Unmodified programs under `run`, on the default link.
fn stock_programs(take: Take<'_>) {
    if has_programs(&["ib_write_bw", "qperf"]) {
        one_sided_latency(take);
        one_sided_bandwidth(take);
    }
    if has_programs(&["mpirun", "mpicc"]) {
        build_mpi_job();
        take(Row {
            work: "Open MPI over UCX, 8 ranks, 1% loss".into(),
            baseline: "No loss",
            unit: Seconds,
            goal: Some(3.0),
            round: &|| [mpi_job(1), mpi_job(0)],
        });
    }
}

fn one_sided_latency(take: Take<'_>) {
    for (name, which, goal) in [("median", Percentile::Median, 1.5), ("p99", Percentile::P99, 3.0)]
    {
        take(Row {
            work: format!("ib_write_lat, {name}"),
            baseline: "Waking a thread",
            unit: Microseconds,
            goal: Some(goal),
            round: &|| [perftest_latency("ib_write_lat -n 5000", which), wake_floor(which)],
        });
    }
    // perftest gives a READ's whole round trip, and qperf half of TCP's.
    let read = || perftest_latency("ib_read_lat -n 30000", Percentile::Median);
    take(Row {
        work: "ib_read_lat".into(),
        baseline: "TCP's round trip",
        unit: Microseconds,
        goal: Some(0.25),
        round: &|| [read(), 2.0 * tcp(2, Microseconds)],
    });
}

fn one_sided_bandwidth(take: Take<'_>) {
    for (test, name, size, count, goal) in [
        ("ib_write_bw", "64 bytes", 64, 2_000_000, 4.0),
        ("ib_write_bw", "64 KiB", 65_536, 50_000, 3.0),
        ("ib_read_bw", "64 KiB", 65_536, 50_000, 3.0),
    ] {
        let line = format!("{test} -s {size} -n {count}");
        take(Row {
            work: format!("{test}, {name}"),
            baseline: "TCP",
            unit: Gbps,
            goal: Some(goal),
            round: &|| [perftest("", &line, Gbps), tcp(size, Gbps)],
        });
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
