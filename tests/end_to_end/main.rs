//! The command and the library as users meet them, checked against what we did not write.

mod captures;
mod perf;
mod pingpong;
mod rxe_pingpong;
mod rxe_verbs;
mod tshark;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::PcapNgReader;
use softrnic_testkit::Process;

/// Starts the command with these arguments, which are split at spaces.
fn softrnic(arguments: &str) -> Process {
    Process::spawn(
        Command::new(env!("CARGO_BIN_EXE_softrnic")).env_clear().args(arguments.split_whitespace()),
    )
}

/// Starts a server on a loopback address of its own, and returns it with where it listens.
fn server(arguments: &str) -> (Process, String) {
    static HOST: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    let address = format!("127.{}.{low}.{}", high | 1, HOST.fetch_add(1, Relaxed));
    let mut server = softrnic(&format!("{arguments} --addr {address} --port 0"));
    let listening = server.await_log("listening on ").split(' ').next().unwrap().to_string();
    (server, listening)
}

#[track_caller]
fn assert_fails(process: Process, status: i32, message: &str) {
    let finished = process.finish();
    assert!(
        finished.status == Some(status) && finished.stderr.contains(message),
        "expected status {status} and {message:?}: {finished:#?}"
    );
}

/// The frames of a capture, which must be whole to its end.
fn frames(path: &Path) -> Vec<Vec<u8>> {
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
