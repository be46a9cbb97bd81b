//! A link that loses, repeats, reorders, corrupts, marks and delays packets, in both directions.

mod lane;
mod spec;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use softrnic_packet::icrc;

use self::lane::Lane;
pub use self::spec::{Faults, FaultsError};
use crate::batch::{Fate, flip};
use crate::{Arrival, Base, Batch, Link, PauseFrame, Port, Report};

pub(crate) struct Faulty {
    inner: Box<dyn Link>,
    outbound: Lane,
    inbound: Lane,
    released: Batch,
    /// The traffic classes of a batch before any mark, which is how the capture shows them.
    unmarked: Vec<u8>,
}

impl Faulty {
    pub(crate) fn new(inner: Box<dyn Link>, faults: Faults, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let outbound = Lane::new(faults, random.fork());
        let inbound = Lane::new(faults, random.fork());
        Self { released: inner.new_batch(), inner, outbound, inbound, unmarked: Vec::new() }
    }

    fn release_outbound(&mut self, now: Instant) {
        while let Some(held) = self.outbound.pop_due(now) {
            let fate = held.damage.map_or(Fate::Send, Fate::Damage);
            while !self.released.push(held.outer, &held.datagram, fate) {
                self.send_released();
            }
        }
        self.send_released();
    }

    fn send_released(&mut self) {
        self.inner.transmit(&mut self.released);
        self.released.clear();
    }
}

impl Link for Faulty {
    fn port(&self) -> &Port {
        self.inner.port()
    }

    fn new_batch(&self) -> Batch {
        self.inner.new_batch()
    }

    fn transmit(&mut self, batch: &mut Batch) {
        let now = Instant::now();
        if self.outbound.may_hold() {
            batch.fill_holes();
        }
        self.unmarked.extend(batch.slots.iter().map(|slot| slot.outer.envelope.traffic_class));
        for slot in batch.slots.iter_mut().filter(|slot| !slot.comes_back) {
            self.outbound.mark(&mut slot.outer);
            if !self.outbound.passes(now, &slot.outer, &batch.bytes[slot.range.clone()]) {
                slot.fate = Fate::Withhold;
            }
        }
        self.inner.transmit(batch);
        for (slot, class) in batch.slots.iter_mut().zip(self.unmarked.drain(..)) {
            slot.outer.envelope.traffic_class = class;
        }
        self.release_outbound(now);
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let now = Instant::now();
        self.release_outbound(now);
        let released = release_inbound(&mut self.inbound, now, deliver);
        let arrived = self.inner.receive(&mut |arrival| {
            let mut outer = *arrival.outer;
            self.inbound.mark(&mut outer);
            if self.inbound.passes(now, &outer, arrival.datagram) {
                deliver(Arrival { outer: &outer, ..arrival });
            }
            release_inbound(&mut self.inbound, now, deliver);
        });
        released || arrived
    }

    fn take_pause(&mut self) -> Option<PauseFrame> {
        self.inner.take_pause()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.inner.descriptors()
    }

    fn deadline(&self) -> Option<Instant> {
        [self.inner.deadline(), self.outbound.deadline(), self.inbound.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn base(&mut self) -> &mut dyn Base {
        self.inner.base()
    }

    fn report(&self, report: &mut Report) {
        self.inner.report(report);
        report.drops += &self.outbound.drops;
        report.drops += &self.inbound.drops;
    }
}

/// Returns whether anything was due.
fn release_inbound(lane: &mut Lane, now: Instant, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
    let mut any = false;
    while let Some(mut held) = lane.pop_due(now) {
        if let Some(bit) = held.damage {
            flip(&mut held.datagram, bit);
        }
        let intact = icrc::verify(&held.outer.network(), &held.datagram);
        deliver(Arrival { outer: &held.outer, datagram: &held.datagram, intact });
        any = true;
    }
    any
}
