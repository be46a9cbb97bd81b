//! What Linux says of threads and processes, for waiting on their progress and not on the clock.

use std::fs::{read_dir, read_link, read_to_string};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// `USER_HZ`, in which `/proc` counts time.
const TICK: Duration = Duration::from_millis(10);

/// The calling thread's folder in `/proc`.
pub fn this_thread() -> PathBuf {
    Path::new("/proc").join(read_link("/proc/thread-self").unwrap())
}

/// Whether the thread with this folder is blocked.
pub fn is_asleep(thread: &Path) -> bool {
    switches_if_asleep(thread).is_some()
}

fn switches_if_asleep(thread: &Path) -> Option<String> {
    let status = read_to_string(thread.join("status")).ok()?;
    Some(status.split_once("State:\tS")?.1.split_once("voluntary")?.1.into())
}

/// Whether there was a moment at which all of a process's threads were blocked.
pub(crate) fn is_idle(pid: u32) -> bool {
    let look = || -> Option<Vec<_>> {
        let threads = read_dir(format!("/proc/{pid}/task")).ok()?;
        threads.map(|thread| switches_if_asleep(&thread.ok()?.path())).collect()
    };
    // The threads are read in turn, so one look could miss each of them running.
    look().is_some_and(|first| look() == Some(first))
}

pub(crate) fn processor_time(pid: u32) -> Duration {
    let stat = read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| TICK * ticks.parse().unwrap()).sum()
}
