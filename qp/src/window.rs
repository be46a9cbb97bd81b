//! The send window: one for each peer, shared by the RC queue pairs that talk to it.
//!
//! RoCE expects a lossless network, and a socket buffer is not one, so no more is kept in flight
//! than the buffer holds. Each busy queue pair gets an even share. When there are more of them than
//! there is room, they wait in line, with no timer running. A dead peer holds up only its own.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use softrnic_packet::{Gid, Mtu, Qpn};

use crate::outbox::Turn;
use crate::{Block, Config};

/// What a packet costs a buffer beyond its payload.
const PACKET_OVERHEAD: u32 = 512;

pub(crate) struct Windows {
    bytes: u32,
    most_packets: u32,
    peers: FxHashMap<Peer, Window>,
}

/// A device, as far as can be told. Several may share an address, each with a buffer of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Peer(pub(crate) Gid, pub(crate) Block);

#[derive(Default)]
struct Window {
    busy: u32,
    in_flight: u64,
    line: VecDeque<Qpn>,
}

/// What a queue pair with sends outstanding holds of its peer's window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) peer: Peer,
    bytes: u64,
}

impl Load {
    pub(crate) fn new(peer: Peer, packets: u32, mtu: Mtu) -> Self {
        Self { peer, bytes: u64::from(packets) * u64::from(cost(mtu)) }
    }
}

fn cost(mtu: Mtu) -> u32 {
    mtu.bytes() + PACKET_OVERHEAD
}

impl Windows {
    pub(crate) fn new(port: &Config) -> Self {
        Self {
            bytes: port.window_bytes,
            most_packets: port.window_packets.max(1),
            peers: FxHashMap::default(),
        }
    }

    /// A card has no socket buffer, and its queue pairs do not hold each other back.
    pub(crate) fn is_shared(&self) -> bool {
        self.bytes < u32::MAX
    }

    /// How many PSNs one queue pair may have in flight to `peer`. A crowd does better to wait in
    /// line for whole turns than to send a few packets each, but one that is not answered gets no
    /// such turn.
    pub(crate) fn share(&self, peer: Peer, mtu: Mtu, is_answered: bool) -> u32 {
        if !self.is_shared() {
            return self.most_packets;
        }
        let busy = self.peers.get(&peer).map_or(1, |peer| peer.busy);
        let whole = self.bytes / cost(mtu);
        let (even, turn) = (whole / busy, Turn::PACKETS.min(whole / 4));
        let share = if is_answered && 8 * even < turn { turn } else { even };
        share.clamp(1, self.most_packets)
    }

    /// The most responses that one READ request may ask for. Nothing can slow them down, so a
    /// longer READ is asked for in pieces, two of which fill the window.
    pub(crate) fn read_piece(&self, mtu: Mtu) -> u32 {
        (self.bytes / cost(mtu) / 2).max(1)
    }

    /// If the window is full, puts `qpn` in line and returns true.
    pub(crate) fn must_wait(&mut self, peer: Peer, qpn: Qpn) -> bool {
        let full = self.peers.get_mut(&peer).filter(|peer| peer.in_flight > self.bytes.into());
        full.map(|peer| peer.line.push_back(qpn)).is_some()
    }

    /// The first in line, if there is room for it.
    pub(crate) fn next_in_line(&mut self, peer: Peer) -> Option<Qpn> {
        self.peers
            .get_mut(&peer)
            .filter(|peer| peer.in_flight <= self.bytes.into())?
            .line
            .pop_front()
    }

    /// Follows a change in one queue pair's load.
    pub(crate) fn update(&mut self, before: Option<Load>, after: Option<Load>) {
        if let Some(load) = after {
            let peer = self.peers.entry(load.peer).or_default();
            (peer.busy, peer.in_flight) = (peer.busy + 1, peer.in_flight + load.bytes);
        }
        if let Some(load) = before
            && let Some(peer) = self.peers.get_mut(&load.peer)
        {
            (peer.busy, peer.in_flight) = (peer.busy - 1, peer.in_flight - load.bytes);
            if peer.busy == 0 {
                self.peers.remove(&load.peer);
            }
        }
    }
}
