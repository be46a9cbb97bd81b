//! An engine joined to a link and a clock.

use std::time::Instant;

use softrnic_link::{Base, Link, Report};
use softrnic_packet::{Pause, icrc};
use softrnic_qp::{Backlog, Config, Engine, Time};

use super::tx_queue::TxQueue;
use crate::{Counters, DropReason, Error, Gid, Qpn};

/// This many polls read all that a link's buffers can have held before them.
const POLLS_TO_DRAIN: u32 = 256;
/// A device that always has more to send has sent its responses after this many polls.
const POLLS_TO_ANSWER: u32 = 64;

pub(super) struct Nic {
    pub(super) engine: Engine,
    pub(super) clock: Clock,
    pub(super) link: Box<dyn Link>,
    tx: TxQueue,
    bad_icrcs: u64,
    pub(super) last_poll: Time,
    drained: Drained,
    polls_since_answered: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Clock {
    /// Counted from this moment.
    Real(Instant),
    Virtual(Time),
}

/// What one poll has done.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub(super) has_received: bool,
    pub(super) has_sent: bool,
}

impl Work {
    pub(super) fn any(self) -> bool {
        self.has_received || self.has_sent
    }
}

/// How far reception has caught up.
#[derive(Default)]
struct Drained {
    /// All that arrived before this has been read.
    until: Time,
    /// When the current count of polls that found packets began.
    count_start: Time,
    busy_polls: u32,
}

impl Drained {
    fn on_poll(&mut self, now: Time, has_received: bool) {
        self.busy_polls += 1;
        if !has_received {
            *self = Self { until: now, count_start: now, busy_polls: 0 };
        } else if self.busy_polls == POLLS_TO_DRAIN {
            *self = Self { until: self.count_start, count_start: now, busy_polls: 0 };
        }
    }
}

impl Nic {
    pub(super) fn new(config: Config, link: Box<dyn Link>, clock: Clock) -> Self {
        Self {
            engine: Engine::new(config),
            clock,
            tx: TxQueue::new(link.new_batch()),
            link,
            bad_icrcs: 0,
            last_poll: Time::ZERO,
            drained: Drained::default(),
            polls_since_answered: 0,
        }
    }

    /// One batch in, the timers, and one batch out, with every ACK that is owed.
    pub(super) fn poll(&mut self, now: Time) -> Work {
        self.tx.note_shown(&self.engine);
        let has_received = self.receive(now);
        self.run_timers(now, has_received);
        self.engine
            .unblock(|peer, is_datagram| self.link.room_for(now, peer, is_datagram).bytes > 0);
        self.last_poll = if has_received { self.now() } else { now };
        let has_sent = self.send(self.last_poll);
        self.polls_since_answered = self.polls_since_answered.saturating_add(1);
        let has_answered =
            !self.engine.has_packets() || self.polls_since_answered >= POLLS_TO_ANSWER;
        if has_answered && !self.tx.is_blocked() {
            self.polls_since_answered = 0;
            self.link.mark_answered();
        }
        Work { has_received, has_sent }
    }

    fn receive(&mut self, now: Time) -> bool {
        let has_received = self.link.receive(now, &mut |arrival| {
            if arrival.intact
                && let Some((packet, _)) = arrival.datagram.split_last_chunk::<{ icrc::LEN }>()
            {
                self.engine.handle_packet(now, &arrival.network(), packet);
            } else {
                let peer = arrival.outer.envelope.source;
                tracing::debug!(%peer, reason = %DropReason::BadIcrc, "packet dropped");
                self.bad_icrcs += 1;
            }
        });
        while let Some(frame) = self.link.take_pause() {
            if let Ok((_, pause)) = Pause::parse(&frame) {
                self.engine.handle_pause(self.now(), pause);
            }
        }
        self.drained.on_poll(now, has_received);
        has_received
    }

    fn run_timers(&mut self, now: Time, has_received: bool) {
        self.engine.handle_timeout_with(now, &mut |peer, sent, due| {
            // In this order, since a peer sends its response before it says that it has.
            if self.link.has_unanswered(peer, sent) {
                Backlog::Peer
            } else if self.drained.until < due || !has_received && self.link.has_unread() {
                Backlog::Local
            } else {
                Backlog::None
            }
        });
    }

    /// One batch out, with every ACK that is owed. Returns whether any packet left.
    #[inline]
    pub(super) fn transmit(&mut self, now: Time) -> bool {
        self.tx.note_shown(&self.engine);
        self.send(now)
    }

    #[inline]
    fn send(&mut self, now: Time) -> bool {
        (self.engine.has_packets() || self.engine.owes_acks() || self.tx.is_blocked())
            && self.tx.transmit(now, &mut self.engine, &mut *self.link)
    }

    /// Whether another poll would send something.
    pub(super) fn can_send(&self) -> bool {
        self.engine.has_packets() && !self.tx.is_blocked()
    }

    /// When a poll is next needed even if no packet arrives.
    pub(super) fn deadline(&self) -> Option<Time> {
        self.engine.next_deadline().into_iter().chain(self.link_deadline()).min()
    }

    /// When the link next has something to do, such as to release a packet that a fault holds back.
    pub(super) fn link_deadline(&self) -> Option<Time> {
        self.tx.deadline().into_iter().chain(self.link.deadline()).min()
    }

    /// The engine, told the time, for a call that may start a timer or complete work.
    pub(super) fn engine_now(&mut self) -> &mut Engine {
        self.engine.set_time(self.now());
        &mut self.engine
    }

    pub(super) fn base(&mut self) -> &mut dyn Base {
        self.link.base()
    }

    /// The link is in a group from its first queue pair to its last.
    pub(super) fn attach(&mut self, qpn: Qpn, group: Gid) -> Result<(), Error> {
        let was_member = self.engine.is_member(group);
        self.engine.attach(qpn, group)?;
        if !was_member && let Err(error) = self.base().join(group) {
            self.engine.detach(qpn, group)?;
            return Err(error.into());
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, qpn: Qpn, group: Gid) -> Result<(), Error> {
        self.engine.detach(qpn, group)?;
        if !self.engine.is_member(group) {
            self.base().leave(group);
        }
        Ok(())
    }

    pub(super) fn counters(&self) -> Counters {
        let mut counters = self.engine.counters().clone();
        counters.drops += &self.report().drops;
        counters
    }

    pub(super) fn report(&self) -> Report {
        let mut report = Report::default();
        report.drops.add(DropReason::BadIcrc, self.bad_icrcs);
        self.link.report(&mut report);
        self.tx.report(&self.link.port().interface, &mut report);
        report
    }

    #[inline]
    pub(super) fn now(&self) -> Time {
        match self.clock {
            Clock::Real(start) => Time::ZERO + start.elapsed(),
            Clock::Virtual(now) => now,
        }
    }
}
