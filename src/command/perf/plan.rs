//! The test that both ends run, and how its messages are laid out in memory.
//!
//! Messages are numbered across the queue pairs: number `id` is message `id / qps` of queue pair
//! `id % qps`. With `--verify` each message in flight has a slot of its own, filled from its number.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use softrnic::{GRH_LEN, Mtu, limits};

use super::Test;
use crate::failure::{Failure, Outcome};
use crate::values::{Transport, show_size};

pub const MAX_QPS: u32 = 16_384;
pub const MAX_DEPTH: u32 = 4096;
const MAX_IN_FLIGHT: u64 = 1 << 20;
const MAX_BUFFER: u64 = 8 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Write,
    Read,
    Atomic,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "send",
            Self::Write => "write",
            Self::Read => "read",
            Self::Atomic => "atomic",
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub operation: Operation,
    pub transport: Transport,
    pub size: u32,
    pub qps: u32,
    pub depth: u32,
    pub timeout: u8,
    pub latency: bool,
    pub verify: bool,
    pub cm: bool,
}

impl Plan {
    pub(super) fn new(operation: Operation, test: &Test, mtu: Mtu) -> Outcome<Self> {
        let Test { transport, qps, timeout, latency, verify, cm, .. } = *test;
        let size = test.size.unwrap_or(match (operation, transport) {
            _ if latency => 8,
            (Operation::Atomic, _) => 8,
            (_, Transport::Ud) => mtu.bytes(),
            _ => 64 << 10,
        });
        let depth = if latency { 1 } else { test.depth.unwrap_or(default_depth(size, qps)) };
        let plan = Self { operation, transport, size, qps, depth, timeout, latency, verify, cm };
        plan.check(mtu).map(|()| plan)
    }

    /// A server checks again what its client sends.
    pub fn check(&self, mtu: Mtu) -> Outcome {
        let Self { operation, transport, size, qps, depth, .. } = *self;
        let refuse = |message: String| Err(Failure::Usage(message));
        let in_range = (1..=MAX_QPS).contains(&qps)
            && (1..=MAX_DEPTH).contains(&depth)
            && size <= limits::MESSAGE_BYTES;
        match (operation, transport) {
            (Operation::Read | Operation::Atomic, Transport::Uc | Transport::Ud)
            | (Operation::Write, Transport::Ud) => {
                refuse(format!("{transport} has no {operation} operation: use --transport rc"))
            }
            (Operation::Atomic, _) if size != 8 => {
                refuse("an atomic is always 8 bytes: leave out --size".into())
            }
            (_, Transport::Ud) if size > mtu.bytes() => {
                refuse(format!("a UD message is one packet: use --size {mtu} or less"))
            }
            _ if !in_range || u64::from(qps) * u64::from(depth) > MAX_IN_FLIGHT => {
                refuse(format!("--qps times --depth may be at most {MAX_IN_FLIGHT}"))
            }
            _ if self.inbox().total() > MAX_BUFFER => refuse(format!(
                "verifying {} messages so needs more than 8 GiB: lower --size, --qps or --depth",
                show_size(size)
            )),
            _ => Ok(()),
        }
    }

    pub fn is_reliable(&self) -> bool {
        self.transport == Transport::Rc
    }

    /// Whether each message completes a receive at the peer. A WRITE then has immediate data.
    pub fn is_received(&self) -> bool {
        match self.operation {
            Operation::Send => true,
            Operation::Write => self.verify || self.latency || !self.is_reliable(),
            Operation::Read | Operation::Atomic => false,
        }
    }

    /// Whether each message carries its number as immediate data.
    pub fn is_numbered(&self) -> bool {
        self.is_received()
            && (self.operation == Operation::Write || self.verify || !self.is_reliable())
    }

    /// The receives that each queue pair keeps posted.
    pub fn receives(&self) -> u32 {
        if self.is_received() { 2 * self.depth } else { 0 }
    }

    pub fn lane(&self, id: u64) -> usize {
        if self.qps == 1 { 0 } else { (id % u64::from(self.qps)) as usize }
    }

    /// Where this end's own work requests point.
    pub fn outbox(&self) -> Slots {
        self.slots(self.depth, 0)
    }

    /// What the peer's messages land in, or read from.
    pub fn inbox(&self) -> Slots {
        // A WRITE lands before it asks for a receive, so with one slot more than there are
        // receives, none is overwritten before it has been checked.
        let guarded = 2 * self.depth + 1;
        match (self.operation, self.transport) {
            (Operation::Atomic, _) => Slots { count: self.qps.into(), size: 8 },
            (_, Transport::Ud) => self.slots(guarded, GRH_LEN as u64),
            // Nothing holds back a UC WRITE, so leave room for one that the network held back.
            (Operation::Write, Transport::Uc) => {
                self.slots(guarded.max(((8 << 20) / self.size.max(1024)) / self.qps), 0)
            }
            _ => self.slots(guarded, 0),
        }
    }

    fn slots(&self, each: u32, header: u64) -> Slots {
        let count = if self.verify { u64::from(each) * u64::from(self.qps) } else { 1 };
        Slots { count, size: header + u64::from(self.size) }
    }
}

/// Enough to keep 4 MiB or 256 messages in flight, and two at a time while memory allows.
fn default_depth(size: u32, qps: u32) -> u32 {
    let least = if u64::from(size) * u64::from(qps) <= 256 << 20 { 2 } else { 1 };
    (((4 << 20) / size.max(1)).min(256) / qps).max(least)
}

/// A ring of equal slots.
#[derive(Clone, Copy)]
pub struct Slots {
    pub count: u64,
    size: u64,
}

impl Slots {
    pub fn total(self) -> u64 {
        self.count * self.size
    }

    /// The bytes of message `id`.
    pub fn of(self, id: u64) -> Range<usize> {
        let start = if self.count == 1 { 0 } else { id % self.count * self.size };
        start as usize..(start + self.size) as usize
    }
}
