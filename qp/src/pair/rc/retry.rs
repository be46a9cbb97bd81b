//! The RC requester: its timer, and when it goes back to send again.
//!
//! A timeout is taken for a loss only if the packet is in no queue: the peer has answered later
//! packets, or has been silent altogether. After one, the queue pair *probes*: it sends its share
//! outside the window, so that queue pairs whose far end has gone do not hold up the others.

use std::time::Duration;

use softrnic_packet::RnrTimer;

use super::requester::Requester;
use crate::engine::Shared;
use crate::pair::core::Core;
use crate::pair::queues::Seq;
use crate::path::packet_cost;
use crate::{Backlog, BacklogOf, Status, Time};

const RNR_RETRY_FOREVER: u8 = 7;
/// After this many timeouts in a row, those that wait behind a queue pair probe too.
const TIMEOUTS_BEFORE_RELEASE: u8 = 3;
/// The most that a timer is put off at a time while this device has packets to read.
const RECHECK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Retries {
    timer: Timer,
    spent: u8,
    rnr_spent: u8,
    /// The ACK timeouts since the peer last answered this queue pair.
    timeouts: u8,
    is_probing: bool,
    early_probe: Option<EarlyProbe>,
    /// The early timeouts since a round trip was measured.
    early_backoff: u8,
    /// At the last ACK timeout the peer had not read the packets.
    was_paused: bool,
    /// A packet that is lost again and again counts as one loss.
    last_loss: Option<Seq>,
}

#[derive(Clone, Copy, Default)]
enum Timer {
    #[default]
    Stopped,
    Ack(AckTimer),
    /// Nothing is sent until then, after an RNR NAK or to pace a probe.
    Hold(Time),
}

#[derive(Clone, Copy)]
struct AckTimer {
    /// The oldest packet that awaits a response was sent no later.
    started: Time,
    timeout: Time,
    /// Before the timeout, where packets are being lost. Going back then spends no retry.
    early: Option<Time>,
}

/// One packet is sent again, since the peer may only be slow.
#[derive(Clone, Copy)]
struct EarlyProbe {
    /// Those that were in flight. They keep their part of the window.
    packets: u32,
    /// The ACK timeout runs on.
    timeout: Time,
}

/// A queue pair has had so many timeouts that its path may be dead.
#[derive(Clone, Copy)]
pub(crate) struct Unanswered {
    pub(crate) timeout: Duration,
    /// What those that wait are charged: none, if the path is answering others.
    pub(crate) timeouts: u8,
}

impl Retries {
    pub(super) fn is_probing(&self) -> bool {
        self.is_probing
    }

    pub(super) fn is_early_probe(&self) -> bool {
        self.early_probe.is_some()
    }

    pub(super) fn unconfirmed_packets(&self) -> u32 {
        self.early_probe.map_or(0, |probe| probe.packets)
    }

    pub(super) fn is_holding(&self) -> bool {
        matches!(self.timer, Timer::Hold(_))
    }

    pub(super) fn is_timer_stopped(&self) -> bool {
        matches!(self.timer, Timer::Stopped)
    }

    pub(super) fn reset_early_backoff(&mut self) {
        self.early_backoff = 0;
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        match self.timer {
            Timer::Stopped => None,
            Timer::Ack(timer) => Some(timer.early.unwrap_or(timer.timeout)),
            Timer::Hold(until) => Some(until),
        }
    }

    fn on_answer(&mut self) {
        (self.timeouts, self.is_probing, self.was_paused) = (0, false, false);
        (self.timer, self.early_probe) = (Timer::Stopped, None);
    }
}

impl Requester {
    /// For any progress.
    #[inline]
    pub(super) fn refill_retries(&mut self, core: &Core, shared: &mut Shared) {
        // Only now is it known that a packet was lost, and not the far end.
        if self.retries.timeouts > 0 {
            self.report_loss(core, shared);
        }
        (self.retries.spent, self.retries.rnr_spent) = (0, 0);
        self.retries.on_answer();
    }

    fn report_loss(&mut self, core: &Core, shared: &mut Shared) {
        if let Some(path) = core.path_id.filter(|_| shared.config.adapts_to_loss)
            && self.retries.last_loss.replace(self.unacked) != Some(self.unacked)
        {
            shared.paths.on_loss(path, shared.now, core.path.mtu);
        }
    }

    /// Go-Back-N after a sequence NAK or an implied one.
    pub(super) fn retry_after_nak(&mut self, core: &mut Core, shared: &mut Shared) {
        self.report_loss(core, shared);
        self.retries.on_answer();
        self.spend_retry(core, shared);
    }

    fn spend_retry(&mut self, core: &mut Core, shared: &mut Shared) {
        if self.retries.spent >= self.policy.retry_cnt {
            return core.fail_send(Status::RetryExceeded, shared);
        }
        self.retries.spent += 1;
        self.go_back();
    }

    /// Go-Back-N after the wait that an RNR NAK asked for.
    pub(super) fn wait_for_receiver(
        &mut self,
        wait: RnrTimer,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        if self.policy.rnr_retry != RNR_RETRY_FOREVER {
            if self.retries.rnr_spent == self.policy.rnr_retry {
                return core.fail_send(Status::RnrRetryExceeded, shared);
            }
            self.retries.rnr_spent += 1;
        }
        // The peer is alive, so losses during a long wait for it should not add up to a failure.
        self.retries.spent = 0;
        self.retries.on_answer();
        self.go_back();
        self.retries.timer = Timer::Hold(shared.now + wait.duration());
    }

    #[inline]
    pub(super) fn start_timer(&mut self, core: &Core, shared: &mut Shared) {
        let Some(mut wait) = self.policy.timeout else { return };
        if self.retries.timeouts > 0 && core.path_id.is_some() && shared.config.adapts_to_loss {
            wait = shared.paths.back_off(wait, self.retries.timeouts);
        }
        let started = shared.now;
        let timeout = self.retries.early_probe.map_or(started + wait, |probe| probe.timeout);
        let early = self.early_timeout(core, shared).map(|wait| started + wait);
        self.retries.timer =
            Timer::Ack(AckTimer { started, timeout, early: early.filter(|&at| at < timeout) });
    }

    /// A lost NAK or last packet costs a whole ACK timeout, which programs set to thousands of
    /// round trips. So where packets are being lost, silence is answered sooner.
    #[inline]
    fn early_timeout(&self, core: &Core, shared: &Shared) -> Option<Duration> {
        let is_lossy = shared.config.expects_loss || shared.paths.is_lossy();
        let applies = is_lossy && shared.config.adapts_to_loss && !self.retries.is_probing;
        let wait = shared.paths[core.path_id.filter(|_| applies)?].early_timeout();
        Some(wait.saturating_mul(1 << self.retries.early_backoff.min(31)))
    }

    pub(super) fn expire(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        backlog: &mut BacklogOf<'_>,
    ) -> Option<Unanswered> {
        let Timer::Ack(timer) = std::mem::take(&mut self.retries.timer) else { return None };
        let timeout = self.policy.timeout.filter(|_| self.awaits_response())?;
        let is_early = shared.now < timer.timeout;
        let wait = self.early_timeout(core, shared).filter(|_| is_early).unwrap_or(timeout);
        match self.queued_until(timer, wait, core, shared, backlog) {
            Some(later) if is_early => {
                let early = Some(later).filter(|&later| later < timer.timeout);
                self.retries.timer = Timer::Ack(AckTimer { early, ..timer });
            }
            Some(timeout) => {
                self.retries.timer = Timer::Ack(AckTimer { timeout, early: None, ..timer });
            }
            None if is_early => self.time_out_early(timer, core, shared),
            None => return self.time_out(timeout, core, shared),
        }
        None
    }

    /// If the packet or its answer may be in a queue, returns when to look again.
    fn queued_until(
        &mut self,
        timer: AckTimer,
        wait: Duration,
        core: &Core,
        shared: &Shared,
        backlog: &mut BacklogOf<'_>,
    ) -> Option<Time> {
        let (now, is_early) = (shared.now, shared.now < timer.timeout);
        match backlog(core.path.peer(), timer.started, now.min(timer.started + wait)) {
            Backlog::Local => Some(now + wait.min(RECHECK)),
            Backlog::Peer if is_early => Some(now + wait.max(now.since(timer.started) / 4)),
            Backlog::Peer => {
                self.retries.was_paused = true;
                Some(now + wait)
            }
            // The peer gets a whole timeout from when it reads again.
            Backlog::None if std::mem::take(&mut self.retries.was_paused) => Some(now + wait),
            Backlog::None => shared.paths[core.path_id?].is_behind(now, timer.started, wait),
        }
    }

    fn time_out_early(&mut self, timer: AckTimer, core: &mut Core, shared: &mut Shared) {
        tracing::debug!(qp = %core.qpn, psn = %self.unacked.psn(), "early timeout");
        core.count(shared, |all| &mut all.early_timeouts);
        let packets = self.next.since(self.unacked).max(self.retries.unconfirmed_packets());
        self.retries.early_probe = Some(EarlyProbe { packets, timeout: timer.timeout });
        self.retries.early_backoff = self.retries.early_backoff.saturating_add(1);
        self.recovering = false;
        self.go_back();
    }

    fn time_out(
        &mut self,
        timeout: Duration,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Option<Unanswered> {
        let retries_left = self.policy.retry_cnt.saturating_sub(self.retries.spent);
        tracing::info!(qp = %core.qpn, psn = %self.unacked.psn(), retries_left, "ACK timeout");
        core.count(shared, |all| &mut all.timeouts);
        (self.recovering, self.retries.early_probe) = (false, None);
        self.retries.timeouts = self.retries.timeouts.saturating_add(1);
        self.spend_retry(core, shared);

        let path = &mut shared.paths[core.path_id?];
        let is_silent = path.has_been_silent(shared.now, timeout);
        if is_silent {
            path.on_silence();
        }
        self.start_probing(is_silent, core, shared);
        let timeouts = self.retries.timeouts;
        (timeouts >= self.timeouts_before_release() || retries_left == 0)
            .then_some(Unanswered { timeout, timeouts: if is_silent { timeouts } else { 0 } })
    }

    /// Half of the retries at most, so that each queue pair has tries of its own before it fails.
    fn timeouts_before_release(&self) -> u8 {
        TIMEOUTS_BEFORE_RELEASE.min(self.policy.retry_cnt.div_ceil(2))
    }

    /// A path that is answering has a buffer to protect, so its probes are paced.
    fn start_probing(&mut self, is_path_silent: bool, core: &Core, shared: &mut Shared) {
        self.retries.is_probing = true;
        if let Some((path, wqe)) = core.path_id.zip(core.sends.oldest()).filter(|_| !is_path_silent)
        {
            let share = self.window(core, shared).min(core.sends.end().since(self.next));
            let packets = share.max(self.end_of_next_packet(wqe).since(self.next));
            let bytes = u64::from(packets) * u64::from(packet_cost(core.path.mtu));
            let at = shared.paths[path].pace_probe(shared.now, bytes);
            if at > shared.now {
                self.retries.timer = Timer::Hold(at);
            }
        }
    }

    /// Leaves a wait queue to probe, unless its own timer runs. Returns whether it did.
    pub(in crate::pair) fn probe_with(
        &mut self,
        other: Unanswered,
        core: &Core,
        shared: &mut Shared,
    ) -> bool {
        if self.has_packets_in_flight() {
            return false;
        }
        self.waits_for = None;
        self.retries.spent =
            self.retries.spent.max(other.timeouts.min(self.timeouts_before_release()));
        self.start_probing(other.timeouts > 0, core, shared);
        true
    }
}
