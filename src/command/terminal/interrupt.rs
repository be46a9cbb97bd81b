//! Ctrl-C, and SIGTERM.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Once};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on the first Ctrl-C asks the work to stop, and only a second ends the process.
pub fn catch_interrupts() {
    let catch = |signal: c_int| {
        flag::register_conditional_default(signal, Arc::clone(&INTERRUPTED))?;
        flag::register_usize(signal, Arc::clone(&SIGNAL), signal as usize)?;
        flag::register(signal, Arc::clone(&INTERRUPTED))
    };
    static ONCE: Once = Once::new();
    // If these fail, the signal keeps its default action, which also stops the work.
    ONCE.call_once(|| _ = (catch(SIGINT), catch(SIGTERM)));
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// The exit status that a shell would report, if a signal has stopped the work.
pub fn interrupted_status() -> Option<u8> {
    interrupted().then(|| 128 + SIGNAL.load(Relaxed) as u8)
}
