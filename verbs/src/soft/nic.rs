//! An engine joined to a link and a clock.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use softrnic_link::{Base, Batch, Link, Report};
use softrnic_packet::{Pause, icrc};
use softrnic_qp::{Config, Engine, Time};

use super::echo::Echo;
use crate::notices::Notices;
use crate::{Counters, DropReason, Error, Gid, Qpn};

/// Between two turns, while the program polls.
const LONGEST_REST: Duration = Duration::from_micros(100);

pub(super) struct Nic {
    pub(super) engine: Engine,
    pub(super) clock: Clock,
    /// Takes the engine's events.
    pub(super) listener: Box<dyn Fn(&mut Engine) + Send>,
    pub(super) echo: Echo,
    link: Box<dyn Link>,
    batch: Batch,
    bad_icrcs: u64,
    last_turn: Time,
}

#[derive(Clone, Copy)]
pub(super) enum Clock {
    /// Counted from this moment.
    Real(Instant),
    Virtual(Time),
}

impl Nic {
    pub(super) fn new(
        config: Config,
        link: Box<dyn Link>,
        clock: Clock,
        notices: Arc<Notices>,
    ) -> Self {
        Self {
            engine: Engine::new(config),
            clock,
            listener: Box::new(move |engine| {
                while let Some(event) = engine.poll_event() {
                    notices.post(event);
                }
            }),
            echo: Echo::default(),
            batch: link.new_batch(),
            link,
            bad_icrcs: 0,
            last_turn: Time::ZERO,
        }
    }

    /// One batch in, the timers, and one batch out. Returns whether any packet moved.
    pub(super) fn turn(&mut self) -> bool {
        self.receive(self.now()) | self.transmit()
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.now().since(self.last_turn) > LONGEST_REST
    }

    /// The first half of a turn.
    pub(super) fn receive(&mut self, now: Time) -> bool {
        self.last_turn = now;
        let received = self.link.receive(&mut |arrival| {
            if arrival.intact
                && let Some((packet, _)) = arrival.datagram.split_last_chunk::<{ icrc::LEN }>()
            {
                self.engine.handle_packet(now, &arrival.outer.network(), packet);
            } else {
                self.bad_icrcs += 1;
            }
        });
        while let Some(frame) = self.link.take_pause() {
            if let Ok((_, pause)) = Pause::parse(&frame) {
                self.engine.handle_pause(self.now(), pause);
            }
        }
        self.engine.handle_timeout(now);
        received
    }

    /// One batch out. Returns whether there was any packet.
    pub(super) fn transmit(&mut self) -> bool {
        self.engine.has_packets() && self.transmit_at(self.now())
    }

    /// The same, for a caller that has read the clock.
    pub(super) fn transmit_at(&mut self, now: Time) -> bool {
        if !self.engine.has_packets() {
            return false;
        }
        self.engine.poll_transmit(now, &mut self.batch);
        self.link.transmit(&mut self.batch);
        self.batch.clear();
        true
    }

    /// Passes on the engine's events.
    pub(super) fn announce(&mut self) {
        (self.listener)(&mut self.engine);
    }

    /// When a turn is next needed even if no packet arrives.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let Clock::Real(start) = self.clock else { return None };
        let timer =
            if self.engine.has_packets() { Some(Time::ZERO) } else { self.engine.next_deadline() };
        timer.map(|time| start + time.since_start()).into_iter().chain(self.link.deadline()).min()
    }

    /// When the link next has something to do, such as to release a packet that a fault holds back.
    pub(super) fn link_deadline(&self) -> Option<Instant> {
        self.link.deadline()
    }

    /// The engine, told the time, for a call that may start a timer or complete work.
    pub(super) fn engine_now(&mut self) -> &mut Engine {
        self.engine.set_time(self.now());
        &mut self.engine
    }

    pub(super) fn base(&mut self) -> &mut dyn Base {
        self.link.base()
    }

    /// Copies of the link's, for a thread to sleep on without holding the NIC.
    pub(super) fn descriptors(&self) -> io::Result<Vec<OwnedFd>> {
        self.link.descriptors().iter().map(BorrowedFd::try_clone_to_owned).collect()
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
        report
    }

    pub(super) fn now(&self) -> Time {
        match self.clock {
            Clock::Real(start) => Time::ZERO + start.elapsed(),
            Clock::Virtual(now) => now,
        }
    }
}
