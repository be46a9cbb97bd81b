//! What the library tells the program's user: why things fail, and what the faults did.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex};

use softrnic_packet::Headers;
use softrnic_qp::Engine;
use softrnic_verbs::{Completion, Counters, DropReason, Status};

static IS_VERBOSE: LazyLock<bool> = LazyLock::new(|| {
    std::env::var_os("SOFTRNIC_VERBOSE").is_some_and(|value| {
        !["", "0", "false", "no", "off"].iter().any(|no| value.eq_ignore_ascii_case(no))
    })
});

/// The latest troubles that have not been told. It is never waited for, since a `fork` may have
/// left it locked.
static UNTOLD: Mutex<Vec<String>> = Mutex::new(Vec::new());
const MOST_UNTOLD: usize = 3;

pub(crate) fn start_logging() {
    softrnic_arguments::logging::start(*IS_VERBOSE);
}

pub(crate) fn tell(remark: impl Display) {
    // A program may have closed its standard error.
    let _ = io::stderr().write_all(format!("softrnic: {remark}\n").as_bytes());
}

/// Under `--verbose` it is told at once, and else only if the program ends in failure.
pub(crate) fn note_trouble(trouble: impl Display) {
    if *IS_VERBOSE {
        tell(trouble);
    } else if let Ok(mut untold) = UNTOLD.try_lock() {
        if untold.len() == MOST_UNTOLD {
            untold.remove(0);
        }
        untold.push(trouble.to_string());
    }
}

pub(crate) fn tell_the_untold() {
    let untold = UNTOLD.try_lock().map(|mut untold| std::mem::take(&mut *untold));
    for trouble in untold.unwrap_or_default() {
        tell(format_args!("earlier, {trouble}"));
    }
}

pub(crate) fn note_completion(done: &Completion) {
    if !matches!(done.status, Status::Success | Status::Flushed) {
        let Completion { qpn, id, status, .. } = done;
        note_trouble(format_args!("QP {qpn}: work request {id} failed with {status}"));
    }
}

/// What loss and a connection's end bring with them is no news.
pub(crate) fn note_drops(engine: &mut Engine) {
    use DropReason::{OutOfSequence, StaleResponse, StrayCmMessage, UnmatchedDuplicate};
    while let Some((reason, Headers { bth, reth, atomic, .. })) = engine.poll_first_drop() {
        if matches!(reason, OutOfSequence | StaleResponse | StrayCmMessage | UnmatchedDuplicate) {
            continue;
        }
        let reth = reth.map(|reth| (reth.length, reth.address, reth.rkey));
        let memory = reth.or(atomic.map(|atomic| (8, atomic.address, atomic.rkey)));
        let memory = memory.map_or(String::new(), |(length, address, rkey)| {
            format!(", {length} bytes at {address:#x} with rkey {:#x}", rkey.0)
        });
        let packet = format!("{} of PSN {}{memory}", bth.opcode, bth.psn);
        note_trouble(format_args!("QP {} refused {packet}. {}", bth.dest_qp, reason.meaning()));
    }
}

pub(crate) fn tell_of_faults(counters: &Counters) {
    let Counters { packets_sent, packets_received, retransmits, .. } = counters;
    tell(format_args!(
        "process {} sent {packets_sent} packets and received {packets_received}; lost to --fault: {}, \
         resent: {retransmits}, timeouts: {}",
        std::process::id(),
        counters.drops.get(DropReason::InjectedLoss),
        counters.timeouts + counters.early_timeouts,
    ));
}
