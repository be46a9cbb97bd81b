//! The one device of this process, which all its contexts share.

use std::ffi::{c_int, c_void};
use std::fs::{File, OpenOptions, TryLockError};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{
    AtomicPtr,
    Ordering::{AcqRel, Acquire, Relaxed},
};
use std::time::Duration;
use std::{io, ptr};

use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::Mutex;
use softrnic_qp::Engine;
use softrnic_verbs::{Backend, DeviceOptions, Faults, Gid, Soft};

use crate::edge::{Failure, Outcome};
use crate::remarks::{self, tell};
use crate::{cm, fork, verbs};

/// How long the last packets may hold up an exit.
const FAREWELL: Duration = Duration::from_secs(1);

pub(crate) struct Host {
    pub(crate) device: Soft,
    pub(crate) objects: Arc<verbs::Registry>,
    pub(crate) connections: Arc<cm::Registry>,
    pub(crate) udp_port: u16,
    asked_address: Option<IpAddr>,
    has_faults: bool,
    _capture_lock: Option<File>,
    slot: &'static Slot,
}

/// Null until the first call, and again in the child of a `fork`, where its lock may be held.
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());

#[derive(Default)]
struct Slot {
    host: std::sync::OnceLock<Host>,
    /// Held while the device is opened. It has the last reason why that failed.
    opening: Mutex<String>,
}

fn current_slot() -> Option<&'static Slot> {
    // SAFETY: a slot is never freed.
    unsafe { SLOT.load(Acquire).as_ref() }
}

impl Host {
    /// It stays open until the process ends.
    pub(crate) fn get() -> Outcome<&'static Self> {
        if current_slot().is_none() {
            let _ =
                SLOT.compare_exchange(ptr::null_mut(), Box::leak(Box::default()), AcqRel, Acquire);
        }
        let no_device = || Failure::Plain(libc::ENODEV, "the device cannot be opened");
        let slot = current_slot().ok_or_else(no_device)?;
        let mut last_reason = slot.opening.lock();
        if let Some(host) = slot.host.get() {
            return Ok(host);
        }
        match Self::open(slot) {
            Ok(host) => Ok(slot.host.get_or_init(|| host)),
            Err(reason) => {
                if reason != *last_reason {
                    tell(&reason);
                    *last_reason = reason;
                }
                Err(no_device())
            }
        }
    }

    pub(crate) fn is_ours(&self) -> bool {
        ptr::eq(self.slot, SLOT.load(Relaxed))
    }

    /// For the child of a `fork`. Returns the parent's.
    pub(crate) fn forget() -> Option<&'static Self> {
        let parents = current_slot()?.host.get();
        SLOT.store(ptr::null_mut(), Relaxed);
        parents
    }

    pub(crate) fn gid(&self) -> Gid {
        self.device.port().gid
    }

    fn open(slot: &'static Slot) -> Result<Self, String> {
        static HOOKS: std::sync::Once = std::sync::Once::new();
        // SAFETY: these functions last as long as the process, since the library is never unloaded.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(fork::start_child));
            libc::atexit(say_farewell);
            on_exit(explain_failure, ptr::null_mut());
        });
        remarks::start_logging();
        let mut options = options()?;
        let capture = options.link.pcap.as_deref().map(|path| {
            choose_capture(path)
                .map_err(|error| format!("cannot write {}: {error}", path.display()))
        });
        let (path, lock) = capture.transpose()?.unzip();
        options.link.pcap = path;

        let objects = Arc::new(verbs::Registry::default());
        let connections = Arc::new(cm::Registry::default());
        let hear = {
            let (objects, connections) = (Arc::clone(&objects), Arc::clone(&connections));
            move |engine: &mut Engine| {
                objects.hear(engine);
                connections.hear(engine);
                remarks::note_drops(engine);
            }
        };
        let device = without_signals(|| Soft::open(&options, Some(Box::new(hear))));
        let device = device.map_err(|error| error.to_string())?;
        Ok(Self {
            device,
            objects,
            connections,
            udp_port: options.link.udp_port,
            asked_address: options.link.addr,
            has_faults: options.link.faults != Faults::default(),
            _capture_lock: lock.flatten(),
            slot,
        })
    }
}

/// It opens nothing.
pub(crate) fn asked_address() -> Option<IpAddr> {
    match current_slot().and_then(|slot| slot.host.get()) {
        Some(host) => host.asked_address,
        None => options().ok()?.link.addr,
    }
}

fn options() -> Result<DeviceOptions, String> {
    softrnic_arguments::from_environment().map(|arguments| arguments.options_for_programs())
}

/// The first process has the file as it was named, and each later one puts its ID into the name.
/// The lock tells another `run` that the file is still being written.
fn choose_capture(path: &Path) -> io::Result<(PathBuf, Option<File>)> {
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        return Ok((path.into(), None));
    }
    let first = OpenOptions::new().append(true).create(true).open(path)?;
    if !matches!(first.try_lock(), Err(TryLockError::WouldBlock)) && first.metadata()?.len() == 0 {
        return Ok((path.into(), Some(first)));
    }
    // A process keeps its ID across `exec`, and a container's IDs repeat.
    let name = |count| {
        let suffix = if count == 0 { String::new() } else { format!("-{count}") };
        path.with_extension(format!("{}{suffix}.pcap", std::process::id()))
    };
    let free = (0..u16::MAX).map(name).find(|path| !path.exists());
    Ok((free.ok_or(io::ErrorKind::AlreadyExists)?, None))
}

/// Threads that start meanwhile take no signals, which are the program's to handle.
fn without_signals<T>(act: impl FnOnce() -> T) -> T {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = act();
    let _ = before.and_then(|mask| mask.thread_set_mask());
    result
}

/// Does what a kernel and a NIC would do after the program has gone.
extern "C" fn say_farewell() {
    let Some(host) = current_slot().and_then(|slot| slot.host.get()) else { return };
    // `exit` may have been called by a signal handler, on a thread that has the device locked.
    let (done, wait) = std::sync::mpsc::channel();
    let farewell = move || {
        host.device.with_engine(|engine| host.connections.close_all(engine));
        host.device.flush(FAREWELL);
        host.device.warnings().iter().for_each(tell);
        let counters = host.device.counters();
        if host.has_faults && counters.packets_sent + counters.packets_received > 0 {
            remarks::tell_of_faults(&counters);
        }
        let _ = done.send(());
    };
    if without_signals(|| std::thread::Builder::new().spawn(farewell)).is_ok() {
        let _ = wait.recv_timeout(FAREWELL);
    }
}

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

extern "C" fn explain_failure(status: c_int, _: *mut c_void) {
    if status != 0 {
        remarks::tell_the_untold();
    }
}
