//! Running other people's RDMA programs under `softrnic run`.

use std::process::Command;

use softrnic_testkit::{Process, enter_namespace, has_programs};

pub const PERFTEST: [&str; 8] = [
    "send_bw",
    "send_lat",
    "write_bw",
    "write_lat",
    "read_bw",
    "read_lat",
    "atomic_bw",
    "atomic_lat",
];

pub const VALGRIND: &str = "valgrind -q --fair-sched=yes --error-exitcode=99";

/// `line` has the options, `--` and the program.
pub fn under_softrnic(line: &str) -> Process {
    Process::spawn(
        Command::new(env!("CARGO_BIN_EXE_softrnic")).arg("run").args(line.split_whitespace()),
    )
}

/// Waits until a server can be reached: on TCP, or at a port of the connection manager.
pub fn await_server(server: &mut Process) {
    let read =
        |name: &str| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
    let listens_on_tcp = || (read("tcp") + &read("tcp6")).contains(" 0A ");
    let has_a_port = || read("unix").contains("/service/");
    server.await_condition("the server to listen", || listens_on_tcp() || has_a_port());
    if !listens_on_tcp() {
        // A port is taken when it is bound. The server listens before it next blocks.
        server.await_idleness();
    }
}

/// Returns what the client has printed.
#[track_caller]
pub fn pair(options: &str, server: &str, client: &str) -> String {
    let mut server = under_softrnic(&format!("{options} -- {server}"));
    await_server(&mut server);
    let output = under_softrnic(&format!("{options} -- {client}")).succeed();
    server.succeed();
    output
}

pub fn isolated_with(programs: &[&str]) -> bool {
    has_programs(programs) && enter_namespace()
}
