//! Priority flow control: which priority a packet has, and which of them have been told to stop.

use softrnic_packet::Pause;

use crate::units::Rate;
use crate::{Route, Time};

/// How the network tells a packet's priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Priorities {
    /// By the VLAN tag, which has the service level. Otherwise by the top three bits of the DSCP.
    pub is_tagged: bool,
    /// The link gives this one to all but CNPs.
    pub fixed: Option<u8>,
}

/// A set of priorities, with the means to tell whether a route is in it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stopped {
    priorities: Priorities,
    bits: u8,
}

impl Stopped {
    /// The route's priority, if that is stopped.
    pub(crate) fn holds(self, route: &Route) -> Option<usize> {
        let Priorities { is_tagged, fixed } = self.priorities;
        let own = if is_tagged { route.priority() } else { route.traffic_class >> 5 };
        Some(usize::from(fixed.unwrap_or(own) & 7))
            .filter(|priority| self.bits >> priority & 1 == 1)
    }

    pub(crate) fn holds_cnp(mut self, route: &Route) -> bool {
        self.priorities.fixed = None;
        self.holds(route).is_some()
    }
}

pub(crate) struct Pauses {
    pub(crate) stopped: Stopped,
    until: [Time; 8],
}

impl Pauses {
    pub(crate) fn new(priorities: Priorities) -> Self {
        Self { stopped: Stopped { priorities, bits: 0 }, until: [Time::ZERO; 8] }
    }

    /// A time replaces the one before, so 0 resumes.
    pub(crate) fn hear(&mut self, now: Time, pause: Pause, line: Rate) {
        for (priority, quanta) in pause.times() {
            self.until[priority] = now + line.pause(quanta);
            self.stopped.bits |= 1 << priority;
        }
    }

    fn each_stopped(&self) -> impl Iterator<Item = usize> + use<> {
        let bits = self.stopped.bits;
        (0..(u8::BITS - bits.leading_zeros()) as usize)
            .filter(move |priority| bits >> priority & 1 == 1)
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        self.each_stopped().map(|priority| self.until[priority]).min()
    }

    /// Lets one priority go whose time is over.
    pub(crate) fn release(&mut self, now: Time) -> Option<usize> {
        let priority = self.each_stopped().find(|&priority| self.until[priority] <= now)?;
        self.stopped.bits &= !(1 << priority);
        Some(priority)
    }
}
