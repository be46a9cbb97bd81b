//! What the processes of one test have in common, and how they are connected.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::str::FromStr;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::node::{Link, Node, Plan, Polling, Settings};
use crate::peer::{Order, Peer};

/// One test's hold on the machine. Each test loads every core, so they take turns.
pub struct Host {
    pub settings: Settings,
    next_message: Cell<u64>,
    _turn: MutexGuard<'static, ()>,
}

impl Host {
    pub fn new(link: Link) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock();
        let seed = variable("SOFTRNIC_TEST_SEED").unwrap_or(0);
        println!("SOFTRNIC_TEST_SEED={seed}");
        // A process ID has 22 bits, so no other run has this address.
        let addr = Ipv4Addr::from_bits(Ipv4Addr::new(127, 64, 0, 0).to_bits() | std::process::id());
        let settings = Settings { link, addr, seed, polling: Polling::Wait, retry_cnt: 7 };
        Self { settings, next_message: Cell::new(0), _turn: turn }
    }

    /// Numbers for `count` messages. No two of a test have the same, nor so the same bytes.
    pub fn messages(&self, count: u64) -> Range<u64> {
        let first = self.next_message.replace(self.next_message.get() + count);
        first..first + count
    }
}

/// Connects a queue pair of `node` to one of `peer` for each plan, and returns their indexes in
/// `node`.
pub fn connect(node: &mut Node, peer: &mut Peer, plans: &[Plan]) -> Range<usize> {
    let first = node.flows.len();
    let ours = node.create(plans);
    let theirs: Vec<_> = peer.ask(&Order::Create(plans.iter().map(Plan::mirrored).collect()));
    node.connect(&theirs);
    peer.ask::<()>(&Order::Connect(ours));
    first..node.flows.len()
}

pub fn scale() -> f64 {
    variable("SOFTRNIC_LOAD_SCALE").unwrap_or(1.0)
}

/// How long anything may take before it counts as a hang.
pub fn patience() -> Duration {
    Duration::from_secs(60).mul_f64(scale().max(1.0))
}

pub struct HangGuard(Instant);

impl HangGuard {
    pub fn new() -> Self {
        Self(Instant::now() + patience())
    }

    pub fn has_expired(&self) -> bool {
        Instant::now() > self.0
    }
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is not a number: {text}")))
}
