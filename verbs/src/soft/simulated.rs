//! A device on virtual time. It has no thread, and moves only when it is told to.

use std::sync::Arc;
use std::time::Duration;

use softrnic_link::Link;
use softrnic_qp::Time;

use super::Soft;
use super::nic::Clock;
use super::reactor::Reactor;
use crate::{Device, DeviceOptions, Error};

/// A device, and the means to poll it. No call on the device may wait.
pub struct Simulated {
    /// The device.
    pub device: Device,
    reactor: Arc<Reactor>,
}

impl Simulated {
    /// The same `seed` gives the same keys and numbers.
    pub fn new(link: Box<dyn Link>, options: &DeviceOptions, seed: u64) -> Result<Self, Error> {
        let soft = Soft::on(link, options, Clock::Virtual(Time::ZERO), seed, None)?;
        Ok(Self { reactor: Arc::clone(&soft.reactor), device: Device(Arc::new(soft)) })
    }

    /// Does all that takes no time. Returns whether any packet moved.
    pub fn settle(&self) -> bool {
        self.reactor
            .with(|nic| std::iter::from_fn(|| nic.poll(nic.now()).any().then_some(())).count() > 0)
    }

    /// Lets time pass up to the next timer, but no more than `most`.
    pub fn advance(&self, most: Duration) {
        self.reactor.with(|nic| {
            let (now, timer) = (nic.now(), nic.engine.next_deadline());
            nic.clock =
                Clock::Virtual(timer.map_or(now + most, |timer| timer.clamp(now, now + most)));
        });
        self.settle();
    }
}
