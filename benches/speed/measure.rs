//! One figure from one program: ours, a bare loop, perftest or qperf.

use std::process::Command;

use serde_json::Value;
use softrnic_testkit::{Host, Lab, Process, run};

const SOFTRNIC: &str = env!("CARGO_BIN_EXE_softrnic");
const TOOLS: &str = env!("CARGO_TARGET_TMPDIR");
/// Ethernet, IPv4, UDP, BTH and ICRC.
const HEADERS: u32 = 58;
const PERFTEST_PORT: u16 = 18_515;
const QPERF_PORT: u16 = 19_765;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Gbps,
    Mpps,
    Microseconds,
}

impl Unit {
    pub fn name(self) -> &'static str {
        ["Gbit/s", "M/s", "us"][self as usize]
    }
}

pub fn build_bare_loops() {
    for name in ["udp_ceiling", "frame_ceiling"] {
        let source = format!("{}/benches/speed/{name}.c", env!("CARGO_MANIFEST_DIR"));
        Process::spawn(Command::new("cc").args(["-O2", &source, "-o", &format!("{TOOLS}/{name}")]))
            .succeed();
    }
}

fn start(program: &str, arguments: &str) -> Process {
    Process::spawn(Command::new(program).args(arguments.split_whitespace()))
}

fn number(text: &str, index: usize) -> f64 {
    text.split_whitespace().nth(index).and_then(|word| word.parse().ok()).expect(text)
}

fn await_port(server: &mut Process, port: u16) {
    server.await_condition("the server", || !run(&format!("ss -Hltn sport {port}")).is_empty());
}

fn perf_client(arguments: &str, unit: Unit) -> f64 {
    let duration = if arguments.contains("--duration") { "" } else { "--duration 700ms" };
    let report = start(SOFTRNIC, &format!("perf {arguments} {duration} --json")).succeed();
    let report: Value = serde_json::from_str(&report).unwrap();
    report.pointer(["/gbps", "/mpps", "/latency_us/p50"][unit as usize]).unwrap().as_f64().unwrap()
}

/// Two processes, as the baselines have. Any fault comes last, and is the client's alone.
pub fn perf(arguments: &str, unit: Unit) -> f64 {
    let (shared, _) = arguments.split_once("--fault").unwrap_or((arguments, ""));
    let mut server = start(SOFTRNIC, &format!("perf {shared} --listen --port 0"));
    let listening = server.await_log("listening on ");
    let address = listening.split(' ').next().unwrap_or_default();
    let figure = perf_client(&format!("{arguments} --connect {address}"), unit);
    server.succeed();
    figure
}

pub fn bare_udp(arguments: &str, unit: Unit) -> f64 {
    number(
        &start(&format!("{TOOLS}/udp_ceiling"), arguments).succeed(),
        if unit == Unit::Mpps { 2 } else { 0 },
    )
}

/// The addresses are owned, so that the kernel's IP code sees neither side's frames.
pub fn perf_across(far: &Host, link: &str, mtu: u32) -> f64 {
    let test = format!("write --link {link} --mtu {mtu}");
    let mut server = far
        .enter(|| start(SOFTRNIC, &format!("perf {test} --listen --iface eth0 --addr 10.0.0.2")));
    server.await_log("listening on ");
    let gbps = perf_client(
        &format!("{test} --connect 10.0.0.2 --iface near --addr 10.0.0.1 --size 1M"),
        Unit::Gbps,
    );
    server.succeed();
    gbps
}

pub fn bare_across(far: &Host, link: &str, mtu: u32) -> f64 {
    let (program, length) = (format!("{TOOLS}/frame_ceiling"), mtu + HEADERS);
    let mut receiver = far.enter(|| start(&program, &format!("{link} receive eth0 {length}")));
    receiver.await_log("ready");
    start(&program, &format!("{link} send near {length}")).succeed();
    number(&receiver.succeed(), 0) * f64::from(mtu) * 8e-9
}

/// The options with which perftest prints little else than the figure.
fn terse(test: &str, unit: Unit) -> String {
    match unit {
        Unit::Gbps => format!("{test} -F -N --output bandwidth --report_gbits"),
        Unit::Mpps => format!("{test} -F -N --output message_rate"),
        Unit::Microseconds => format!("{test} -F"),
    }
}

/// Of latencies it is the median.
fn figure(output: &str, unit: Unit) -> f64 {
    let row = output
        .lines()
        .rfind(|line| line.trim_start().starts_with(|first: char| first.is_ascii_digit()));
    number(row.expect(output), if unit == Unit::Microseconds { 4 } else { 0 })
}

pub fn perftest(test: &str, unit: Unit) -> f64 {
    let line = format!("run -- {}", terse(test, unit));
    let mut server = start(SOFTRNIC, &line);
    await_port(&mut server, PERFTEST_PORT);
    let output = start(SOFTRNIC, &format!("{line} 127.0.0.1")).succeed();
    server.succeed();
    figure(&output, unit)
}

pub fn guest() -> Option<Lab> {
    Lab::for_racing()
        .inspect(|lab| _ = std::fs::copy(SOFTRNIC, lab.folder().join("softrnic")).unwrap())
}

/// On rxe, or else on one of our links. rxe holds UDP port 4791.
pub fn perftest_in(lab: &Lab, link: Option<&str>, test: &str, unit: Unit) -> f64 {
    let runner = link
        .map(|link| format!("./softrnic run --link {link} --udp-port 4792 --"))
        .unwrap_or_default();
    let line = format!("{runner} {} -x 1", terse(test, unit));
    let server = lab.spawn(&line);
    lab.await_listener(PERFTEST_PORT);
    let output = lab.run(&format!("{line} 127.0.0.1"));
    server.succeed();
    figure(&output, unit)
}

pub fn tcp(size: u32, unit: Unit) -> f64 {
    let mut server = start("qperf", "");
    await_port(&mut server, QPERF_PORT);
    let (test, scale) = if unit == Unit::Gbps { ("tcp_bw", 8e-9) } else { ("tcp_lat", 1e-3) };
    let output = start("qperf", &format!("127.0.0.1 -t 1 -uu -m {size} {test} quit")).succeed();
    server.succeed();
    number(&output, 3) * scale
}
