//! The RC requester: what may be sent now.
//!
//! ```text
//!  acknowledged |  in flight  | to be sent again |  never sent
//!            unacked         next             frontier
//! ```
//!
//! What responses do to this picture is in `responses.rs`, and going back is in `retry.rs`.

use std::ops::Range;
use std::time::Duration;

use softrnic_packet::Psn;

use super::retry::Retries;
use super::rtt_sampler::RttSampler;
use crate::engine::Shared;
use crate::outbox::Quantum;
use crate::pair::core::Core;
use crate::pair::queues::{SendWqe, Seq};
use crate::pair::segment;
use crate::path::{Load, Resource, packet_cost};
use crate::time::timeout;
use crate::{QpAttributes, QpState, Status, Time};

#[derive(Default)]
pub(in crate::pair) struct Requester {
    pub(super) unacked: Seq,
    pub(super) next: Seq,
    pub(super) frontier: Seq,
    /// The index in the send queue of the request that holds `next`.
    cursor: usize,
    /// The READ and atomic requests in flight.
    rd_atomics: u8,
    /// Just past the newest packet that asked for a response.
    asked: Seq,
    /// How many of the peer's receives there are to take in all, if the peer says.
    pub(super) receive_limit: Option<u64>,
    /// The request at `cursor` has a bad buffer, and waits for earlier ones to complete.
    stalled: bool,
    pub(super) waits_for: Option<Resource>,
    /// Its position among those that wait.
    ticket: Option<u64>,
    /// An implied NAK has been acted on, so the rest of the broken response stream is ignored.
    pub(super) recovering: bool,
    pub(super) retries: Retries,
    pub(super) policy: Policy,
    /// For a congestion algorithm that goes by delay.
    algorithm_sampler: RttSampler,
    path_sampler: RttSampler,
}

#[derive(Default)]
pub(super) struct Policy {
    pub(super) timeout: Option<Duration>,
    pub(super) retry_cnt: u8,
    pub(super) rnr_retry: u8,
    max_rd_atomic: u8,
    read_piece: u32,
}

impl Policy {
    fn new(set: &QpAttributes, read_piece: u32) -> Self {
        Self {
            timeout: set.timeout.filter(|&code| code > 0).map(timeout),
            retry_cnt: set.retry_cnt.unwrap_or_default(),
            rnr_retry: set.rnr_retry.unwrap_or_default(),
            max_rd_atomic: set.max_rd_atomic.unwrap_or_default(),
            read_piece,
        }
    }
}

impl Requester {
    pub(super) fn new(first: Psn, set: &QpAttributes, read_piece: u32) -> Self {
        let policy = Policy::new(set, read_piece);
        let first = Seq::from(first);
        Self {
            unacked: first,
            next: first,
            frontier: first,
            asked: first,
            policy,
            ..Self::default()
        }
    }

    /// In SQD the attributes may change. So may the peer, whose wait queue is then the wrong one.
    pub(super) fn retune(&mut self, set: &QpAttributes) {
        self.policy = Policy::new(set, self.policy.read_piece);
        (self.waits_for, self.ticket) = (None, None);
    }

    pub(in crate::pair) fn has_begun(&self, wqe: &SendWqe) -> bool {
        wqe.seqs.start < self.frontier
    }

    #[inline]
    pub(super) fn has_packets(&self, core: &Core, shared: &Shared) -> bool {
        self.cursor < core.sends.len()
            && core.throttle.is_open(shared.now)
            && self.sendable(core, self.window(core, shared)).is_some()
    }

    /// The most PSNs to have in flight.
    pub(super) fn window(&self, core: &Core, shared: &Shared) -> u32 {
        let share = match core.path_id {
            _ if self.retries.is_early_probe() => 1,
            Some(path) => shared.paths[path].share(core.path.mtu, self.retries.is_probing()),
            None => u32::MAX,
        };
        share.min(shared.config.window_packets).max(1)
    }

    /// Whether several requests are on their way, and what waits behind them would not fill a batch.
    pub(in crate::pair) fn is_streaming(&self, core: &Core) -> bool {
        // With no system call to share, it is better that the peer starts sooner.
        let batch = if core.is_link_lossless { Quantum::PACKETS / 2 } else { Quantum::PACKETS };
        self.cursor >= 2 && core.sends.end() < self.next + batch
    }

    /// The request at the cursor, if its next packet may go now.
    fn sendable<'a>(&self, core: &'a Core, window: u32) -> Option<&'a SendWqe> {
        let wqe = core.sends.get(self.cursor)?;
        let paused = self.stalled || self.waits_for.is_some() || self.retries.is_holding();
        let held = wqe.op.is_local() || core.state() == QpState::Sqd && !self.has_begun(wqe);
        (!paused && !held && self.window_allows(window) && self.order_allows(wqe)).then_some(wqe)
    }

    /// The window can shrink under packets in flight. If none of them asked for an ACK, one more
    /// has to.
    fn window_allows(&self, window: u32) -> bool {
        self.next.since(self.unacked) < window || !self.awaits_response()
    }

    fn order_allows(&self, wqe: &SendWqe) -> bool {
        let too_many_rd_atomics =
            wqe.op.is_rd_atomic() && self.rd_atomics >= self.policy.max_rd_atomic;
        let fenced = wqe.fence && self.rd_atomics > 0;
        // One message beyond the credits may go: its ACK or RNR NAK brings news of the peer.
        let beyond_credits = wqe.takes_receive()
            && !self.has_begun(wqe)
            && self.receive_limit.is_some_and(|limit| wqe.receives_before > limit);
        !too_many_rd_atomics && (self.cursor == 0 || !(fenced || beyond_credits))
    }

    /// The PSNs of the READ or atomic request that `seq` belongs to, as it was first sent.
    pub(super) fn rd_atomic_around(&self, wqe: &SendWqe, seq: Seq) -> Range<Seq> {
        let piece = self.policy.read_piece;
        let start = wqe.seqs.start + seq.since(wqe.seqs.start) / piece * piece;
        start..wqe.seqs.end.min(start + piece)
    }

    /// Just past the PSNs that the next packet of `wqe` takes.
    pub(super) fn end_of_next_packet(&self, wqe: &SendWqe) -> Seq {
        if wqe.op.is_rd_atomic() {
            self.rd_atomic_around(wqe, self.next).end
        } else {
            self.next + 1
        }
    }

    /// Without a timeout, what is lost would stay in the window for ever. What has timed out is
    /// not in any queue.
    fn counts_against_window(&self) -> bool {
        self.policy.timeout.is_some() && !self.retries.is_probing()
    }

    #[inline]
    pub(in crate::pair) fn load(&self, core: &Core) -> Option<Load> {
        let path = core.path_id?;
        let packets = self.next.since(self.unacked).max(self.retries.unconfirmed_packets());
        let cost = if self.counts_against_window() { packet_cost(core.path.mtu) } else { 0 };
        Some(Load {
            path,
            bytes: u64::from(packets) * u64::from(cost),
            has_reads: self.rd_atomics > 0 && !core.is_link_lossless,
            is_probing: self.retries.is_probing(),
        })
    }

    /// What it waits for under this ticket, if it still does.
    pub(in crate::pair) fn wait_of(&self, ticket: u64) -> Option<Resource> {
        self.waits_for.filter(|_| self.ticket == Some(ticket))
    }

    /// Returns whether it can now send.
    pub(in crate::pair) fn stop_waiting(&mut self, core: &Core, shared: &Shared) -> bool {
        self.waits_for = None;
        self.has_packets(core, shared)
    }

    /// Joins the queue for `resource` if that has no room, and returns whether it did. `first` is
    /// where this quantum began.
    fn wait_for(
        &mut self,
        resource: Resource,
        first: Seq,
        core: &Core,
        shared: &mut Shared,
    ) -> bool {
        // Packets in flight that asked for no ACK would never leave the window, so more must follow.
        let may_wait = self.counts_against_window()
            && !self.retries.is_early_probe()
            && self.next <= self.asked.max(self.unacked);
        let sent = u64::from(self.next.since(first)) * u64::from(packet_cost(core.path.mtu));
        let is_full = |&path: &_| may_wait && !shared.paths.has_room(path, resource, sent);
        let Some(path) = core.path_id.filter(is_full) else { return false };
        self.ticket = Some(shared.paths.enqueue(path, resource, core.qpn, self.ticket));
        self.waits_for = Some(resource);
        true
    }

    pub(super) fn transmit(
        &mut self,
        quantum: &mut Quantum<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        let (first, window) = (self.next, self.window(core, shared));
        if self.sendable(core, window).is_none()
            || self.wait_for(Resource::Window, first, core, shared)
        {
            return;
        }
        while quantum.has_room()
            && core.throttle.is_open(shared.now)
            && let Some(wqe) = self.sendable(core, window)
        {
            let needs_buffer = wqe.op.is_rd_atomic() && !core.is_link_lossless;
            if needs_buffer && self.wait_for(Resource::ReceiveBuffer, first, core, shared) {
                return;
            }
            let is_repeat = self.next < self.frontier;
            if self.send_next(wqe, window, quantum, core, shared) {
                core.charge(quantum, shared);
                if is_repeat {
                    core.count(shared, |all| &mut all.retransmits);
                }
            } else if self.cursor == 0 {
                core.fail_send(Status::LocalProtection, shared);
            } else {
                self.stalled = true;
            }
        }
    }

    /// Returns false if the request's buffers are not accessible.
    #[inline]
    fn send_next(
        &mut self,
        wqe: &SendWqe,
        window: u32,
        quantum: &mut Quantum<'_>,
        core: &Core,
        shared: &mut Shared,
    ) -> bool {
        let end = self.end_of_next_packet(wqe);
        let is_timed = !wqe.op.is_rd_atomic()
            && self.next == self.frontier
            && self.algorithm_sampler.is_due(shared.config.congestion.timing_interval());
        // Ask four times a window, so that ACKs reopen it before it closes.
        let ack_interval = shared.config.ack_interval.min(window / 4);
        let ask = is_timed
            || wqe.op.is_rd_atomic()
            || end == wqe.seqs.end
            || end.since(self.asked.max(self.unacked)) >= ack_interval
            || core.path_id.is_some() && end.since(self.unacked) >= window;
        if segment::send(
            core,
            wqe,
            self.next..end,
            ask,
            core.access_check(&shared.regions),
            quantum,
        )
        .is_err()
        {
            return false;
        }
        self.note_sent(wqe, end, ask, core, shared);
        self.algorithm_sampler.count(quantum.latest());
        if is_timed {
            self.algorithm_sampler.start(shared.now, end);
        }
        true
    }

    fn note_sent(
        &mut self,
        wqe: &SendWqe,
        end: Seq,
        asked: bool,
        core: &Core,
        shared: &mut Shared,
    ) {
        // A slow sender may take long to reach a packet that asks. The peer's time runs from that
        // one.
        if self.retries.is_timer_stopped() || asked && !self.awaits_response() {
            self.start_timer(core, shared);
        }
        if asked && self.next == self.frontier && !self.path_sampler.is_running() {
            // A READ's first response will do.
            self.path_sampler.start(shared.now, self.next + 1);
        }
        (self.next, self.ticket) = (end, None);
        self.frontier = self.frontier.max(end);
        if asked {
            self.asked = end;
        }
        self.cursor += usize::from(end == wqe.seqs.end);
        self.rd_atomics += u8::from(wqe.op.is_rd_atomic());
    }

    pub(super) fn awaits_response(&self) -> bool {
        self.unacked < self.asked
    }

    /// Moves `unacked` forward within the oldest request, and completes that if it is all done.
    pub(super) fn progress(&mut self, to: Seq, core: &mut Core, shared: &mut Shared) {
        let Some(wqe) = core.sends.oldest() else { return };
        let answered = wqe.op.is_rd_atomic() && self.rd_atomic_around(wqe, self.unacked).end == to;
        let completes = wqe.seqs.end == to;
        self.rd_atomics -= u8::from(answered && self.has_packets_in_flight());
        self.refill_retries(core, shared);
        self.measure(to, core, shared);
        self.unacked = to;
        // An ACK can overtake a retransmission, which then skips ahead.
        self.next = self.next.max(to);
        if completes {
            // If this is what it was waiting to send, it may now be idle, and its queue be cleared.
            self.waits_for.take_if(|_| self.cursor == 0);
            self.cursor = self.cursor.saturating_sub(1);
            core.complete_send(Status::Success, shared);
        }
        (self.stalled, self.recovering) = (false, false);
        if self.has_packets_in_flight() {
            self.start_timer(core, shared);
        }
    }

    /// Tells the congestion algorithm and the path that all before `to` has arrived.
    fn measure(&mut self, to: Seq, core: &mut Core, shared: &mut Shared) {
        let now = shared.now;
        if let Some(sent) = self.algorithm_sampler.stop(to) {
            core.throttle.hear_round_trip(now, now.since(sent), &shared.config);
        }
        let Some(path) = core.path_id else { return };
        shared.paths.on_progress(path, now, to.since(self.unacked), core.path.mtu);
        if let Some(sent) = self.path_sampler.stop(to) {
            shared.paths[path].on_round_trip(now, sent, self.policy.timeout);
            self.retries.reset_early_backoff();
        }
    }

    pub(super) fn has_packets_in_flight(&self) -> bool {
        self.unacked < self.next
    }

    /// Makes the oldest unacknowledged packet the next to be sent.
    pub(super) fn go_back(&mut self) {
        (self.next, self.asked) = (self.unacked, self.unacked);
        self.algorithm_sampler.cancel();
        self.path_sampler.cancel();
        (self.cursor, self.rd_atomics, self.stalled) = (0, 0, false);
        self.waits_for = None;
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.retries.deadline()
    }
}
