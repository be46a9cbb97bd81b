//! What the test targets of this package share.

#![allow(dead_code, reason = "each target uses a part")]

pub mod agents;
pub mod fabric;
pub mod stock;
pub mod tshark;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::PcapNgReader;
use serde_json::Value;
use softrnic_testkit::{Process, has_programs, run};

/// Starts the command with these arguments, which are split at spaces.
pub fn softrnic(arguments: &str) -> Process {
    Process::spawn(
        Command::new(env!("CARGO_BIN_EXE_softrnic")).env_clear().args(arguments.split_whitespace()),
    )
}

/// A copy of the command that `nobody` may run.
pub struct Unprivileged(tempfile::TempDir);

impl Unprivileged {
    pub fn new() -> Option<Self> {
        let folder = has_programs(&["setpriv"]).then(|| tempfile::tempdir().unwrap())?;
        run(&format!(
            "install -m 755 {} {}",
            env!("CARGO_BIN_EXE_softrnic"),
            folder.path().display()
        ));
        run(&format!("chmod 755 {}", folder.path().display()));
        Some(Self(folder))
    }

    /// Runs it as `nobody`, with only these capabilities.
    pub fn run(&self, capabilities: &str, arguments: &str) -> Process {
        let capabilities: String =
            capabilities.split_terminator(',').map(|name| format!(",+{name}")).collect();
        let mut setpriv = Command::new("setpriv");
        setpriv.args("--reuid 65534 --regid 65534 --clear-groups".split(' '));
        setpriv.args(
            ["--inh-caps", "--ambient-caps"].map(|flag| format!("{flag}=-all{capabilities}")),
        );
        Process::spawn(setpriv.arg(self.0.path().join("softrnic")).args(arguments.split(' ')))
    }
}

/// Starts a bash script in the checkout, with the command on its path and `$T` a scratch folder.
pub fn shell(script: &str, scratch: &Path) -> Process {
    let folder = Path::new(env!("CARGO_BIN_EXE_softrnic")).parent().unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.args(["-eo", "pipefail", "-c", script]).env("PATH", path).env("T", scratch);
    Process::spawn(bash.current_dir(env!("CARGO_MANIFEST_DIR")))
}

/// The report on a capture. The exit status has to agree with it.
pub fn check(path: &Path) -> Value {
    let finished = softrnic(&format!("check --json {}", path.display())).finish();
    let report = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    assert_eq!(finished.status, Some(i32::from(!rules(&report, "error").is_empty())));
    report
}

/// The rules that a report names with this severity, in order and once each.
pub fn rules<'a>(report: &'a Value, severity: &str) -> Vec<&'a str> {
    let findings = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|finding| finding["severity"] == severity);
    let names: std::collections::BTreeSet<_> =
        findings.map(|finding| finding["rule"].as_str().unwrap()).collect();
    names.into_iter().collect()
}

/// Nobody broke the protocol, though the network may have corrupted frames.
#[track_caller]
pub fn assert_legal(path: &Path, is_corrupted: bool) -> Value {
    let report = check(path);
    let errors = rules(&report, "error");
    assert!(errors.is_empty() || is_corrupted && errors == ["icrc"], "{:#}", report["findings"]);
    assert!(report["packets"].as_u64() > Some(0));
    report
}

pub fn decode(path: &Path) -> Vec<Value> {
    let lines = softrnic(&format!("decode --json {}", path.display())).succeed();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// It writes once a second. In immediate mode each packet takes a whole snapshot's room in its
/// ring, so for more than 128 packets `options` have to make that ring larger too.
pub fn tcpdump(options: &str, path: &Path) -> Process {
    let mut command = Command::new("tcpdump");
    command.args(["-Z", "root", "-B", "32768", "-U", "-w"]).arg(path).args(options.split(' '));
    let mut tcpdump = Process::spawn(&mut command);
    tcpdump.await_log("tcpdump: listening on ");
    tcpdump
}

pub fn captures_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.to_string_lossy().contains(".pcap")).collect();
    assert!(paths.len() >= 13);
    paths
}

pub fn rxe_captures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures/rxe")
}

pub fn public_captures() -> Option<PathBuf> {
    let folder = std::env::var_os("SOFTRNIC_CAPTURES").map(PathBuf::from);
    if folder.is_none() {
        softrnic_testkit::skip("SOFTRNIC_CAPTURES does not name a folder of hardware captures");
    }
    folder
}

/// Starts a server on a loopback address of its own, and returns it with where it listens.
pub fn server(arguments: &str) -> (Process, String) {
    static HOST: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    let address = format!("127.{}.{low}.{}", high | 1, HOST.fetch_add(1, Relaxed));
    let mut server = softrnic(&format!("{arguments} --addr {address} --port 0"));
    let listening = server.await_log("listening on ").split(' ').next().unwrap().to_string();
    (server, listening)
}

#[track_caller]
pub fn assert_fails(process: Process, status: i32, message: &str) {
    let finished = process.finish();
    assert!(
        finished.status == Some(status) && finished.stderr.contains(message),
        "expected status {status} and {message:?}: {finished:#?}"
    );
}

/// The frames of a capture, which must be whole to its end.
pub fn frames(path: &Path) -> Vec<Vec<u8>> {
    let (file, mut frames) = (std::fs::File::open(path).unwrap(), Vec::new());
    if path.extension().is_some_and(|extension| extension == "pcapng") {
        let mut reader = PcapNgReader::new(file).unwrap();
        while let Some(block) = reader.next_block() {
            frames
                .extend(block.unwrap().0.into_enhanced_packet().map(|packet| packet.data.to_vec()));
        }
    } else {
        let mut reader = PcapReader::new(file).unwrap();
        while let Some(packet) = reader.next_raw_packet() {
            frames.push(packet.unwrap().data.to_vec());
        }
    }
    frames
}

/// The devices that `softrnic stats` finds.
pub fn stats(options: &str) -> Vec<Value> {
    let report: Value =
        serde_json::from_str(&softrnic(&format!("stats --json {options}")).succeed()).unwrap();
    report["devices"].as_array().unwrap().clone()
}

/// The report of `softrnic perf`.
#[track_caller]
pub fn perf(arguments: &str) -> Value {
    println!("perf {arguments}");
    serde_json::from_str(&softrnic(&format!("perf {arguments} --json")).succeed()).unwrap()
}
