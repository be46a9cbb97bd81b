//! Virtual time, and what is to happen when.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use softrnic_qp::Time;

/// Picoseconds, since a small frame at 400 Gbit/s takes under 2 ns.
pub(crate) type Ps = u64;

pub(crate) const NEVER: Ps = Ps::MAX;
/// How many ports, or flows, an event can name.
pub(crate) const MOST_SUBJECTS: usize = 1 << SUBJECT_BITS;
const SUBJECT_BITS: u32 = 18;
/// What is left of 64 bits lasts 17 s.
const TIME_SHIFT: u32 = SUBJECT_BITS + 2;

pub(crate) fn ps(time: Duration) -> Ps {
    (time.as_nanos() as u64).saturating_mul(1000)
}

pub(crate) fn duration(time: Ps) -> Duration {
    Duration::from_nanos(time / 1000)
}

pub(crate) fn seconds(time: Ps) -> f64 {
    time as f64 / 1e12
}

pub(crate) fn engine_time(time: Ps) -> Time {
    Time::ZERO + duration(time)
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    /// The oldest frame that this port has sent reaches the far end.
    Arrival,
    /// The port has sent its frame, and has more.
    Free,
    /// A timer of the port, or of its host.
    Alarm,
    /// A flow starts, stops or has a new message.
    Flow,
}

pub(crate) struct Agenda {
    pub(crate) now: Ps,
    end: Ps,
    /// Time, event and subject in one word, so that ordering them is one comparison.
    events: BinaryHeap<Reverse<u64>>,
}

impl Agenda {
    pub(crate) fn new(end: Ps) -> Self {
        Self { now: 0, end, events: BinaryHeap::new() }
    }

    pub(crate) fn add(&mut self, time: Ps, event: Event, subject: usize) {
        if time <= self.end {
            self.events.push(Reverse(
                time.max(self.now) << TIME_SHIFT | (event as u64) << SUBJECT_BITS | subject as u64,
            ));
        }
    }

    /// Moves to the next event, if that comes before `limit`; and otherwise to `limit`.
    pub(crate) fn next_before(&mut self, limit: Ps) -> Option<(Event, usize)> {
        self.now = self.events.peek().map_or(limit, |Reverse(word)| limit.min(word >> TIME_SHIFT));
        let Reverse(word) = (self.now < limit).then(|| self.events.pop())??;
        let event = [Event::Arrival, Event::Free, Event::Alarm, Event::Flow]
            [(word >> SUBJECT_BITS) as usize & 3];
        Some((event, word as usize % MOST_SUBJECTS))
    }
}

/// The alarms that one subject has in the agenda. None is ever taken back, so one is added only if
/// it is the earliest, and the subject asks again whenever one rings.
#[derive(Default)]
pub(crate) struct Alarms(Vec<Ps>);

impl Alarms {
    pub(crate) fn set(&mut self, time: Ps, event: Event, subject: usize, agenda: &mut Agenda) {
        if time < self.0.last().copied().unwrap_or(NEVER) && time <= agenda.end {
            self.0.push(time);
            agenda.add(time, event, subject);
        }
    }

    pub(crate) fn ring(&mut self) {
        self.0.pop();
    }
}
