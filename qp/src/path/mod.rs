//! One path for each peer device, shared by the RC queue pairs that are connected to it.
//!
//! RoCE expects a lossless network, and a socket buffer is not one. So a path limits the bytes in
//! flight with a congestion window, of which each busy queue pair gets a share. Those that find the
//! window full wait in a queue, with no timer running.

mod loss;
mod rtt;
mod table;
mod wait_queue;
mod window;

use std::time::Duration;

use softrnic_packet::{Gid, Mtu};

use self::loss::LossRate;
use self::rtt::RttEstimator;
pub(crate) use self::table::{Load, PathId, Paths, Resource};
use self::wait_queue::WaitQueue;
pub(crate) use self::wait_queue::Waiter;
use self::window::CongestionWindow;
use crate::outbox::Quantum;
use crate::{Config, QpnPrefix, Time};

/// What a packet costs a buffer beyond its payload.
const PACKET_OVERHEAD: u32 = 512;
/// After this long with nothing in flight, the window no longer says what the peer can take.
const IDLE_RESTART: Duration = Duration::from_millis(100);
/// Probes on a path that answers are paced to one window in a round trip, or in this time.
const LEAST_PROBE_INTERVAL: Duration = Duration::from_millis(1);
const LEAST_EARLY_TIMEOUT: Duration = Duration::from_micros(100);

/// A device, as far as can be told. Several may share an address, each with a buffer of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    /// Its address.
    pub gid: Gid,
    /// The top byte of its queue pair numbers.
    pub qpn_prefix: QpnPrefix,
}

/// The bytes of a window that one packet takes.
pub(crate) fn packet_cost(mtu: Mtu) -> u32 {
    mtu.bytes() + PACKET_OVERHEAD
}

pub(crate) struct Path {
    peer: Peer,
    /// The queue pairs that are connected to the peer.
    users: u32,
    /// Those with sends outstanding, but for the ones that probe.
    busy: u32,
    /// Those that have timed out and have had no answer since. They are outside the window.
    probing: u32,
    in_flight: u64,
    /// That of a packet of the newest queue pair.
    packet_cost: u32,
    window: CongestionWindow,
    waiting: WaitQueue,
    rtt: RttEstimator,
    loss: LossRate,
    /// The link holds packets back when the peer is full, and never drops them.
    is_lossless: bool,
    last_progress: Option<Time>,
    /// When the newest packet that was timed and answered had been sent.
    newest_answered: Time,
    next_probe: Time,
    next_release: Time,
}

impl Path {
    fn new(peer: Peer, config: &Config) -> Self {
        Self {
            peer,
            users: 0,
            busy: 0,
            probing: 0,
            in_flight: 0,
            packet_cost: packet_cost(config.mtu),
            window: CongestionWindow::new(config.initial_window_bytes, config.window_bytes),
            waiting: WaitQueue::default(),
            rtt: RttEstimator::default(),
            loss: LossRate::default(),
            is_lossless: false,
            last_progress: None,
            newest_answered: Time::ZERO,
            next_probe: Time::ZERO,
            next_release: Time::ZERO,
        }
    }

    /// Takes what the link says of the peer: the window of a lossless link, or nothing.
    pub(crate) fn set_link(&mut self, lossless_window: Option<u32>, config: &Config) {
        self.window.set_limit(lossless_window.unwrap_or(config.window_bytes));
        if lossless_window.is_some() && !self.is_lossless {
            self.window.open_fully();
        }
        self.is_lossless = lossless_window.is_some();
    }

    fn has_room(&self) -> bool {
        self.in_flight == 0
            || self.in_flight + u64::from(self.packet_cost) <= self.window.bytes().into()
    }

    /// How many PSNs one queue pair may have in flight.
    #[inline]
    pub(crate) fn share(&self, mtu: Mtu, is_probing: bool) -> u32 {
        let whole = self.window.bytes() / packet_cost(mtu);
        if is_probing {
            return whole / (self.busy + self.probing).max(1);
        } else if self.busy <= 1 {
            return whole;
        }
        // With many busy queue pairs an even share is too small to batch, so each sends a full
        // quantum in turn.
        let (even, quantum) = (whole / self.busy, Quantum::PACKETS.min(whole / 4));
        if 8 * even < quantum { quantum } else { even }
    }

    fn restart_if_idle(&mut self, now: Time) {
        if !self.is_lossless && self.has_been_silent(now, IDLE_RESTART) {
            self.window.restart();
        }
    }

    pub(crate) fn has_been_silent(&self, now: Time, duration: Duration) -> bool {
        self.last_progress.is_none_or(|last| now.since(last) >= duration)
    }

    /// While the peer is answering only packets from before `sent`, one that was sent then is still
    /// in a queue. Returns when the path will have been silent for `wait`.
    pub(crate) fn is_behind(&self, now: Time, sent: Time, wait: Duration) -> Option<Time> {
        let silent_at = self.last_progress? + wait;
        (self.newest_answered <= sent && now < silent_at).then_some(silent_at)
    }

    /// A queue that takes a quarter of the ACK timeout is too long, even if nothing overflows.
    pub(crate) fn on_round_trip(&mut self, now: Time, sent: Time, timeout: Option<Duration>) {
        self.newest_answered = self.newest_answered.max(sent);
        let queueing = self.rtt.add(now.since(sent));
        if timeout.is_some_and(|timeout| queueing > timeout / 4) {
            self.window.halve(now, self.rtt.smoothed(), self.window.initial());
        }
    }

    /// A CNP has come, or a response with a congestion mark.
    pub(crate) fn on_congestion(&mut self, now: Time) {
        self.window.halve(now, self.rtt.smoothed(), self.packet_cost);
    }

    /// Nothing has been answered for a whole ACK timeout.
    pub(crate) fn on_silence(&mut self) {
        if !self.is_lossless {
            self.window.restart();
        }
    }

    /// Before any backoff. On a lossless link the peer says what it has read, so its delays need
    /// no allowance.
    pub(crate) fn early_timeout(&self) -> Duration {
        let round_trip = self.rtt.least().filter(|_| self.is_lossless).unwrap_or(self.rtt.peak());
        round_trip.saturating_mul(3).max(LEAST_EARLY_TIMEOUT)
    }

    /// Books a probe that stands for `bytes`, and returns when it may leave.
    pub(crate) fn pace_probe(&mut self, now: Time, bytes: u64) -> Time {
        let interval = self.rtt.smoothed().max(LEAST_PROBE_INTERVAL);
        let slot = self.next_probe.max(now - interval);
        let fraction = (bytes as f64 / f64::from(self.window.bytes().max(1))).min(16.0);
        self.next_probe = slot + interval.mul_f64(fraction);
        slot
    }
}
