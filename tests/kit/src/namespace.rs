//! A network of a test's own.

use nix::sched::{CloneFlags, unshare};

use crate::{has_programs, run, skip};

/// Moves this thread, and all that it starts from now on, into a new network namespace with only
/// loopback. The namespace ends with them. Returns false if the test has to be skipped.
pub fn enter_namespace() -> bool {
    if !has_programs(&["ip"]) {
        return false;
    }
    let entered = unshare(CloneFlags::CLONE_NEWNET);
    match entered {
        Ok(()) => drop(run("ip link set lo up")),
        Err(error) => skip(&format!("a network namespace needs root ({error})")),
    }
    entered.is_ok()
}
