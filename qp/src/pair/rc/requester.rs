//! The RC requester: what may be sent now, and going back to send it again.
//!
//! ```text
//!  acknowledged |  in flight  | to be sent again |  never sent
//!            unacked         next             frontier
//! ```
//!
//! What responses do to this picture is in `responses.rs`.

use std::ops::Range;
use std::time::Duration;

use softrnic_packet::{Psn, RnrTimer};

use super::caution::Caution;
use super::stopwatch::Stopwatch;
use crate::engine::Shared;
use crate::outbox::Turn;
use crate::pair::core::Core;
use crate::pair::queues::{SendWqe, Seq};
use crate::pair::segment;
use crate::time::timeout;
use crate::window::Load;
use crate::{QpAttributes, QpState, Status, Time};

const RNR_RETRY_FOREVER: u8 = 7;

#[derive(Default)]
pub(in crate::pair) struct Requester {
    pub(super) unacked: Seq,
    next: Seq,
    pub(super) frontier: Seq,
    /// The index in the send queue of the request that holds `next`.
    cursor: usize,
    /// The READ and atomic requests in flight.
    fetches: u8,
    /// Just past the newest packet that asked for a response.
    asked: Seq,
    /// How many of the peer's receives there are to take in all, if the peer says.
    pub(super) receive_limit: Option<u64>,
    /// The request at `cursor` has a bad buffer, and waits for earlier ones to complete.
    stalled: bool,
    /// The peer's window is full, and this queue pair waits to be called.
    in_line: bool,
    /// An implied NAK has been acted on, so the rest of the broken response stream is ignored.
    pub(super) recovering: bool,
    timer: Timer,
    retries_spent: u8,
    rnr_retries_spent: u8,
    policy: Policy,
    stopwatch: Stopwatch,
    caution: Caution,
}

#[derive(Clone, Copy, Default)]
enum Timer {
    #[default]
    Stopped,
    Ack(Time),
    /// Before the timeout, on a lossy path. Going back then is no retry.
    Early(Time),
    Rnr(Time),
}

#[derive(Default)]
struct Policy {
    timeout: Option<Duration>,
    retry_cnt: u8,
    rnr_retry: u8,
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

    /// In SQD the attributes may change. So may the peer, whose line is then the wrong one.
    pub(super) fn retune(&mut self, set: &QpAttributes) {
        (self.policy, self.in_line) = (Policy::new(set, self.policy.read_piece), false);
    }

    pub(in crate::pair) fn has_begun(&self, wqe: &SendWqe) -> bool {
        wqe.seqs.start < self.frontier
    }

    pub(super) fn has_packets(&self, core: &Core, shared: &Shared) -> bool {
        self.cursor < core.sends.len()
            && core.throttle.is_open(shared.now)
            && self.sendable(core, self.window(core, shared)).is_some()
    }

    fn window(&self, core: &Core, shared: &Shared) -> u32 {
        shared
            .windows
            .share(core.path.peer(), core.path.mtu, self.retries_spent == 0)
            .min(self.caution.window(self.unacked))
    }

    /// Whether several requests are on their way, and what waits behind them would not fill a turn.
    pub(in crate::pair) fn is_streaming(&self, core: &Core) -> bool {
        self.cursor >= 2 && core.sends.end() < self.next + Turn::PACKETS
    }

    /// The request at the cursor, if its next packet may go now.
    fn sendable<'a>(&self, core: &'a Core, window: u32) -> Option<&'a SendWqe> {
        let wqe = core.sends.get(self.cursor)?;
        let paused = self.stalled || self.in_line || self.is_waiting_for_receiver();
        let held = wqe.op.is_local() || core.state() == QpState::Sqd && !self.has_begun(wqe);
        (!paused && !held && self.window_allows(window) && self.order_allows(wqe)).then_some(wqe)
    }

    /// The window can shrink under packets in flight. If none of them asked for an ACK, one more
    /// has to.
    fn window_allows(&self, window: u32) -> bool {
        self.next.since(self.unacked) < window || !self.awaits_response()
    }

    fn order_allows(&self, wqe: &SendWqe) -> bool {
        let too_many_fetches = wqe.op.fetches() && self.fetches >= self.policy.max_rd_atomic;
        let fenced = wqe.fence && self.fetches > 0;
        // One message beyond the credits may go: its ACK or RNR NAK brings news of the peer.
        let beyond_credits = wqe.takes_receive()
            && !self.has_begun(wqe)
            && self.receive_limit.is_some_and(|limit| wqe.receives_before > limit);
        !too_many_fetches && (self.cursor == 0 || !(fenced || beyond_credits))
    }

    /// The PSNs of the READ or atomic request that `seq` belongs to, as it was first sent.
    pub(super) fn fetch_around(&self, wqe: &SendWqe, seq: Seq) -> Range<Seq> {
        let piece = self.policy.read_piece;
        let start = wqe.seqs.start + seq.since(wqe.seqs.start) / piece * piece;
        start..wqe.seqs.end.min(start + piece)
    }

    /// Without a timeout, what is lost would stay in the window for ever, so it is not counted.
    pub(in crate::pair) fn load(&self, core: &Core) -> Load {
        let packets = self.policy.timeout.map_or(0, |_| self.next.since(self.unacked));
        Load::new(core.path.peer(), packets, core.path.mtu)
    }

    pub(in crate::pair) fn leave_line(&mut self, core: &Core, shared: &Shared) -> bool {
        std::mem::take(&mut self.in_line) && self.has_packets(core, shared)
    }

    /// Packets in flight that asked for no ACK would never leave the window, so more must follow.
    fn can_wait_in_line(&self) -> bool {
        self.policy.timeout.is_some() && self.next <= self.asked.max(self.unacked)
    }

    pub(super) fn transmit(
        &mut self,
        now: Time,
        turn: &mut Turn<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        let window = self.window(core, shared);
        if self.can_wait_in_line() && self.sendable(core, window).is_some() {
            self.in_line = shared.windows.must_wait(core.path.peer(), core.qpn);
        }
        // Ask four times a window, so that ACKs reopen it before it closes.
        let ack_interval = shared.config.ack_interval.min(window / 4);
        while turn.has_room()
            && core.throttle.is_open(now)
            && let Some(wqe) = self.sendable(core, window)
        {
            let end = if wqe.op.fetches() {
                self.fetch_around(wqe, self.next).end
            } else {
                self.next + 1
            };
            let is_timed = !wqe.op.fetches()
                && self.next == self.frontier
                && self.stopwatch.is_due(shared.config.congestion.timing_interval());
            let ask = is_timed
                || wqe.op.fetches()
                || end == wqe.seqs.end
                || end.since(self.asked.max(self.unacked)) >= ack_interval;
            let is_repeat = self.next < self.frontier;
            let gate = core.gate(&shared.regions).taking_risk(!is_repeat);
            match segment::send(core, wqe, self.next..end, ask, gate, turn) {
                Ok(()) => {
                    self.note_sent(now, wqe, end, ask);
                    self.stopwatch.count(turn.latest());
                    if is_timed {
                        self.stopwatch.start(now, end);
                    }
                    core.charge(turn, shared);
                    if is_repeat {
                        core.count(shared, |all| &mut all.retransmits);
                    }
                }
                Err(_) if self.cursor == 0 => core.fail_send(Status::LocalProtection, shared),
                Err(_) => self.stalled = true,
            }
        }
    }

    fn note_sent(&mut self, now: Time, wqe: &SendWqe, end: Seq, asked: bool) {
        // A slow sender may take long to reach a packet that asks. The peer's time runs from that
        // one.
        if matches!(self.timer, Timer::Stopped) || asked && !self.awaits_response() {
            self.start_timer(now);
        }
        if asked && self.next == self.frontier {
            // A READ's first response will do.
            self.caution.note_request(now, self.next + 1);
        }
        self.next = end;
        self.frontier = self.frontier.max(end);
        if asked {
            self.asked = end;
        }
        self.cursor += usize::from(end == wqe.seqs.end);
        self.fetches += u8::from(wqe.op.fetches());
    }

    fn awaits_response(&self) -> bool {
        self.unacked < self.asked
    }

    /// Moves `unacked` forward within the oldest request, and completes that if it is all done.
    pub(super) fn progress(&mut self, now: Time, to: Seq, core: &mut Core, shared: &mut Shared) {
        let Some(wqe) = core.sends.oldest() else { return };
        let answered = wqe.op.fetches() && self.fetch_around(wqe, self.unacked).end == to;
        self.fetches -= u8::from(answered && self.has_packets_in_flight());
        self.unacked = to;
        if let Some(time) = self.stopwatch.stop(now, to) {
            core.throttle.hear_round_trip(now, time, &shared.config);
        }
        self.caution.note_progress(now, to);
        // An ACK can overtake a retransmission, which then skips ahead.
        self.next = self.next.max(to);
        if wqe.seqs.end == to {
            // If this is what it was in line for, it may now be idle, and the line be dissolved.
            self.in_line &= self.cursor > 0;
            self.cursor = self.cursor.saturating_sub(1);
            core.complete_send(Status::Success, shared);
        }
        (self.stalled, self.recovering) = (false, false);
        (self.retries_spent, self.rnr_retries_spent) = (0, 0);
        self.timer = Timer::Stopped;
        if self.has_packets_in_flight() {
            self.start_timer(now);
        }
    }

    pub(super) fn has_packets_in_flight(&self) -> bool {
        self.unacked < self.next
    }

    fn is_waiting_for_receiver(&self) -> bool {
        matches!(self.timer, Timer::Rnr(_))
    }

    /// Go-Back-N, at the price of one retry.
    pub(super) fn retry(&mut self, core: &mut Core, shared: &mut Shared) {
        if self.retries_spent == self.policy.retry_cnt {
            return core.fail_send(Status::RetryExceeded, shared);
        }
        self.retries_spent += 1;
        self.recover(shared);
    }

    fn recover(&mut self, shared: &Shared) {
        // A simulated card keeps to plain Go-Back-N.
        if shared.windows.is_shared() && shared.config.adapts_to_loss {
            self.caution.note_loss(self.unacked);
        }
        self.go_back(Timer::Stopped);
    }

    /// Go-Back-N after the wait that an RNR NAK asked for.
    pub(super) fn wait_for_receiver(
        &mut self,
        now: Time,
        wait: RnrTimer,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        if self.policy.rnr_retry != RNR_RETRY_FOREVER {
            if self.rnr_retries_spent == self.policy.rnr_retry {
                return core.fail_send(Status::RnrRetryExceeded, shared);
            }
            self.rnr_retries_spent += 1;
        }
        // The peer is alive, so losses during a long wait for it should not add up to a failure.
        self.retries_spent = 0;
        self.go_back(Timer::Rnr(now + wait.duration()));
    }

    fn go_back(&mut self, timer: Timer) {
        (self.next, self.asked) = (self.unacked, self.unacked);
        self.stopwatch.cancel();
        self.caution.note_going_back();
        (self.cursor, self.fetches, self.stalled) = (0, 0, false);
        self.timer = timer;
    }

    fn start_timer(&mut self, now: Time) {
        self.timer = self.policy.timeout.map_or(Timer::Stopped, |timeout| {
            let patience = self.caution.patience(self.unacked, timeout);
            patience
                .map_or_else(|| Timer::Ack(now + timeout), |patience| Timer::Early(now + patience))
        });
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        match self.timer {
            Timer::Stopped => None,
            Timer::Ack(deadline) | Timer::Early(deadline) | Timer::Rnr(deadline) => Some(deadline),
        }
    }

    pub(super) fn expire(&mut self, core: &mut Core, shared: &mut Shared) {
        match std::mem::take(&mut self.timer) {
            Timer::Ack(_) if self.awaits_response() => {
                core.count(shared, |all| &mut all.timeouts);
                self.recovering = false;
                self.retry(core, shared);
            }
            Timer::Early(_) if self.awaits_response() => {
                core.count(shared, |all| &mut all.early_timeouts);
                self.recovering = false;
                self.caution.back_off();
                self.recover(shared);
            }
            _ => {}
        }
    }
}
