//! An engine joined to a link and a clock.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, bounded};
use rustc_hash::FxHashMap;
use softrnic_link::{Base, Batch, Link, Mailbox, Report};
use softrnic_packet::icrc;
use softrnic_qp::{Config, CqId, Engine, Time};

use crate::{CompletionChannel, Counters, DropReason, Error, Event, Gid, Qpn};

const WAITING_EVENTS: usize = 4096;

pub(super) struct Nic {
    pub(super) engine: Engine,
    /// Rings when an armed completion queue notifies.
    pub(super) bells: FxHashMap<CqId, Bell>,
    events: Arc<Mailbox<Event>>,
    link: Box<dyn Link>,
    batch: Batch,
    bad_icrcs: u64,
    start: Instant,
}

/// One notification that nobody has taken stands for any that follow it.
pub(super) struct Bell {
    rope: Sender<()>,
    pub(super) ear: Receiver<()>,
    pub(super) channel: Option<CompletionChannel>,
}

impl Bell {
    pub(super) fn new(channel: Option<CompletionChannel>) -> Self {
        let (rope, ear) = bounded(1);
        Self { rope, ear, channel }
    }

    fn ring(&self, cq: CqId) {
        let _ = self.rope.try_send(());
        if let Some(channel) = &self.channel {
            channel.0.put_if(cq, |waiting| !waiting.contains(&cq));
        }
    }
}

impl Nic {
    pub(super) fn new(config: Config, link: Box<dyn Link>, events: Arc<Mailbox<Event>>) -> Self {
        let (engine, batch) = (Engine::new(config), link.new_batch());
        Self {
            engine,
            bells: FxHashMap::default(),
            events,
            link,
            batch,
            bad_icrcs: 0,
            start: Instant::now(),
        }
    }

    /// One batch in, the timers, and one batch out. Returns whether any packet moved.
    pub(super) fn turn(&mut self) -> bool {
        let now = self.now();
        let received = self.link.receive(&mut |arrival| match arrival
            .datagram
            .split_last_chunk::<{ icrc::LEN }>()
        {
            Some((packet, _)) if arrival.intact => {
                self.engine.handle_packet(now, &arrival.outer.network(), packet)
            }
            _ => self.bad_icrcs += 1,
        });
        self.engine.handle_timeout(now);
        self.transmit() || received
    }

    /// One batch out. Returns whether there was any packet.
    pub(super) fn transmit(&mut self) -> bool {
        if !self.engine.has_packets() {
            return false;
        }
        self.engine.poll_transmit(self.now(), &mut self.batch);
        self.link.transmit(&mut self.batch);
        self.batch.clear();
        true
    }

    /// Passes on the engine's events.
    pub(super) fn announce(&mut self) {
        while let Some(event) = self.engine.poll_event() {
            if let Event::Notified(cq) | Event::CqOverrun(cq) = event
                && let Some(bell) = self.bells.get(&cq)
            {
                bell.ring(cq);
            }
            if !matches!(event, Event::Notified(_)) {
                self.events.put_if(event, |waiting| waiting.len() < WAITING_EVENTS);
            }
        }
    }

    /// When a turn is next needed even if no packet arrives.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let timer =
            if self.engine.has_packets() { Some(Time::ZERO) } else { self.engine.next_deadline() };
        timer
            .map(|time| self.start + time.since_start())
            .into_iter()
            .chain(self.link.deadline())
            .min()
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
        Time::ZERO + self.start.elapsed()
    }
}
