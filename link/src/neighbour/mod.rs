//! The MAC address behind each peer.
//!
//! Sending only looks into a table. An entry that is missing or old is handed to a thread, which
//! asks the kernel or the network. An old answer stays in use until there is a new one.

mod kernel;
pub(crate) mod netlink;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use softrnic_packet::{Gid, Mac};

pub(crate) use self::kernel::ask_the_kernel;
use crate::{Error, Waker, interface};

/// How long an answer is used before it is asked for again.
const FRESH: Duration = Duration::from_secs(2);
/// How often an answer that is in doubt is asked for again, at most.
const DOUBTFUL: Duration = Duration::from_millis(50);
/// As long as Linux waits.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(3);
const MOST_PEERS: usize = 1 << 16;

/// A frame link's table of next hops.
#[derive(Clone)]
pub struct Neighbours(Arc<Shared>);

struct Shared {
    table: Mutex<Table>,
    answered: Condvar,
    waker: Waker,
    closing: AtomicBool,
    own: Gid,
    /// How often an open question is put again.
    retry: Duration,
}

#[derive(Default)]
struct Table {
    peers: HashMap<Gid, Entry>,
    questions: Vec<Gid>,
    warning: Option<String>,
}

struct Entry {
    /// Or why it is not known.
    mac: Result<Mac, String>,
    due: Instant,
}

impl Neighbours {
    pub(crate) fn new(own: Gid, retry: Duration) -> Result<Self, Error> {
        Ok(Self(Arc::new(Shared {
            table: Mutex::default(),
            answered: Condvar::new(),
            waker: Waker::new()?,
            closing: AtomicBool::new(false),
            own,
            retry,
        })))
    }

    /// Blocks until the next hop to `peer` is known, for three seconds at most.
    pub fn wait_for(&self, peer: Gid) -> Result<(), Error> {
        // A group has no next hop. The engine refuses the others, and says why.
        let is_refused =
            !interface::is_unicast(peer.ip()) || peer.is_ipv4() != self.0.own.is_ipv4();
        if is_refused || peer == self.0.own {
            return Ok(());
        }
        let start = Instant::now();
        let mut table = self.0.table.lock();
        // Nothing has gone to it for a while, and it may have come back with another address.
        if table.peers.get(&peer).is_some_and(|entry| start > entry.due + FRESH) {
            table.peers.remove(&peer);
        }
        while self.consult(&mut table, peer).is_none() {
            if start.elapsed() > RESOLVE_TIMEOUT {
                let reason = table.peers.get(&peer).and_then(|entry| entry.mac.clone().err());
                return Err(Error::Unreachable {
                    peer: peer.ip(),
                    reason: reason.unwrap_or("there are 65,536 peers already".into()),
                });
            }
            self.0.answered.wait_for(&mut table, self.0.retry);
        }
        Ok(())
    }

    pub(crate) fn look_up(&self, peer: Gid) -> Option<Mac> {
        self.consult(&mut self.0.table.lock(), peer)
    }

    fn consult(&self, table: &mut Table, peer: Gid) -> Option<Mac> {
        if table.peers.len() == MOST_PEERS && !table.peers.contains_key(&peer) {
            return None;
        }
        let now = Instant::now();
        let entry = table
            .peers
            .entry(peer)
            .or_insert_with(|| Entry { mac: Err("no answer has come".into()), due: now });
        if now >= entry.due {
            entry.due = now + if entry.mac.is_ok() { FRESH } else { self.0.retry };
            table.questions.push(peer);
            self.wake();
        }
        entry.mac.as_ref().ok().copied()
    }

    pub(crate) fn take_questions(&self) -> Vec<Gid> {
        std::mem::take(&mut self.0.table.lock().questions)
    }

    /// A failure does not replace an answer, but puts it in doubt.
    pub(crate) fn answer(&self, peer: Gid, mac: Result<Mac, String>) {
        let mut table = self.0.table.lock();
        let Some(entry) = table.peers.get_mut(&peer) else { return };
        if mac.is_err() && entry.mac.is_ok() {
            entry.due = Instant::now() + self.0.retry.max(DOUBTFUL);
            return;
        }
        if mac.is_ok() {
            entry.due = Instant::now() + FRESH;
        }
        entry.mac = mac;
        self.0.answered.notify_all();
    }

    pub(crate) fn peers(&self) -> Vec<Gid> {
        self.0.table.lock().peers.keys().copied().collect()
    }

    pub(crate) fn warn(&self, warning: String) {
        self.0.table.lock().warning = Some(warning);
    }

    pub(crate) fn warning(&self) -> Option<String> {
        self.0.table.lock().warning.clone()
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.0.waker
    }

    pub(crate) fn wake(&self) {
        self.0.waker.wake();
    }

    pub(crate) fn close(&self) {
        self.0.closing.store(true, Relaxed);
        self.wake();
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.0.closing.load(Relaxed)
    }
}

/// What to say while `hop` has not answered.
pub(crate) fn silence(hop: IpAddr, interface: &str) -> String {
    let protocol = if hop.is_ipv4() { "ARP" } else { "NDP" };
    format!(
        "{hop} does not answer {protocol} on {interface}. Check the address, the cable and the \
         VLAN, and that it is running"
    )
}

/// What to say of a peer that is the kernel beside us.
pub(crate) fn hairpin(interface: &str) -> String {
    format!("it is this machine's own, and frames on {interface} do not come back: use --link udp")
}

/// The thread that answers a table's questions.
pub(crate) struct Keeper {
    pub(crate) neighbours: Neighbours,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub(crate) fn start(
        neighbours: Neighbours,
        run: impl FnOnce() + Send + 'static,
    ) -> Result<Self, Error> {
        let thread = thread::Builder::new().name("softrnic-hops".into()).spawn(run);
        Ok(Self { neighbours, thread: Some(thread.map_err(Error::during("start a thread"))?) })
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.neighbours.close();
        // A panic there has been printed, and there is nothing more to do about it.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
