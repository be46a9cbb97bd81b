//! What an engine is told about its port.

use std::time::Duration;

use softrnic_packet::{Gid, Mtu, Pkey};

use crate::units::Rate;
use crate::{Congestion, Priorities, QpnPrefix};

/// The port that an [`Engine`](crate::Engine) serves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The port's address.
    pub gid: Gid,
    /// The largest path MTU that the link carries. It is also the limit of a UD message.
    pub mtu: Mtu,
    /// The partition table, which a queue pair's `pkey_index` points into.
    pub pkeys: Vec<Pkey>,
    /// The largest window of a path, which all RC queue pairs to one peer share. It also bounds
    /// the READ responses from all peers together. With `u32::MAX` there are no paths.
    pub window_bytes: u32,
    /// The window that a path starts with, if that is less.
    pub initial_window_bytes: u32,
    /// The most packets that one queue pair has in flight. Going back costs them all.
    pub window_packets: u32,
    /// The most packets from one that asks for an ACK to the next. The window may ask for fewer.
    pub ack_interval: u32,
    /// Whether loss shrinks the window and brings early timeouts, and ACK timeouts back off.
    pub adapts_to_loss: bool,
    /// The link is known to lose packets, so early timeouts need not wait for the first losses.
    pub expects_loss: bool,
    /// How queue pairs answer congestion.
    pub congestion: Congestion,
    /// The rate that a queue pair starts from, and that a pause is counted in.
    pub line_rate: Rate,
    /// How much lost time a paced queue pair may make up for, since a driver can be late.
    pub pacing_slack: Duration,
    /// Which packets a pause is for.
    pub priorities: Priorities,
    /// How a READ that is asked for again from its middle is answered.
    pub resumed_read: ResumedRead,
    /// Where its numbers come from. No other device on the address may have the same.
    pub qpn_prefix: QpnPrefix,
    /// Decides keys and queue pair numbers.
    pub seed: u64,
}

impl Config {
    /// A port with a path MTU of 4096, in the default partition.
    pub fn new(gid: Gid, seed: u64) -> Self {
        Self {
            gid,
            mtu: Mtu::B4096,
            pkeys: vec![Pkey::DEFAULT],
            window_bytes: 1 << 20,
            initial_window_bytes: u32::MAX,
            window_packets: 512,
            ack_interval: u32::MAX,
            adapts_to_loss: true,
            expects_loss: false,
            congestion: Congestion::default(),
            line_rate: Rate::gbps(40.0),
            pacing_slack: Duration::from_micros(500),
            priorities: Priorities::default(),
            resumed_read: ResumedRead::default(),
            qpn_prefix: QpnPrefix::pick(seed),
            seed,
        }
    }

    /// The first entry of the partition table that may talk to `theirs`.
    pub(crate) fn partition_of(&self, theirs: Pkey) -> Option<Partition> {
        let mut entries = (0..=u16::MAX).zip(&self.pkeys);
        entries
            .find(|(_, ours)| ours.admits(theirs))
            .map(|(index, &pkey)| Partition { index, pkey })
    }
}

/// An entry of the partition table.
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    pub(crate) index: u16,
    pub(crate) pkey: Pkey,
}

/// The opcode that opens the answer to a READ resumed from its middle.
///
/// Implementations differ, so as a requester the engine accepts both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResumedRead {
    /// FIRST or ONLY, as for a new request.
    #[default]
    Restart,
    /// MIDDLE or LAST, as in the original answer. Linux rxe does this.
    Continue,
}
