//! The rules for PAUSE and PFC: whether the frames are right, obeyed, and ever lifted.
//!
//! A pause is counted in bit times, and a capture does not say how fast its link is. So each rule
//! takes the speed that favours the accused.

use std::collections::HashMap;
use std::time::Duration;

use softrnic_packet::{Ethernet, Mac, Pause};

use super::findings::{At, Findings};
use super::rule::Rule;
use crate::dissect::{Roce, Sighting};
use crate::units;

const FASTEST_GBPS: u64 = 400;
const SLOWEST_GBPS: u64 = 10;
/// For what is already on the wire, and for the sender to react.
const GRACE: Duration = Duration::from_micros(50);
const STORM: Duration = Duration::from_millis(100);
const MOST_SENDERS: usize = 4096;

#[derive(Default)]
pub(super) struct Pauses {
    pub(super) count: u64,
    stops: HashMap<Mac, [Option<Stop>; 8]>,
    /// The time from each pause to the frame that renews or lifts it, with no packet between.
    held: HashMap<Way, Duration>,
}

/// The port that a packet is sent to, and its priority.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Way(Mac, usize);

impl Way {
    pub(super) fn of(sighting: &Sighting<'_>, roce: &Roce<'_>) -> Option<Self> {
        let (ethernet, ..) = Ethernet::parse(sighting.ethernet).ok()?;
        let priority = ethernet.vlans[0].map_or(roce.traffic_class() >> 5, |tag| tag.priority);
        Some(Self(ethernet.destination, priority.into()))
    }
}

/// A priority that its port has stopped, and not yet resumed.
#[derive(Clone, Copy)]
struct Stop {
    frame: u64,
    /// It has surely been stopped between these times.
    surely: (Duration, Duration),
    /// It may have been between these, and nothing has come meanwhile.
    maybe: (Duration, Duration),
    /// The time of its frame, or of a later packet.
    latest: Duration,
}

impl Stop {
    fn after(earlier: Option<Self>, frame: u64, now: Duration, quanta: u16) -> Self {
        let end = |gbps| now.saturating_add(Duration::from_nanos(512 * u64::from(quanta) / gbps));
        let start = |(start, end): (Duration, Duration)| (now <= end).then_some(start);
        let surely = earlier.and_then(|stop| start(stop.surely)).unwrap_or(now);
        let maybe = earlier.and_then(|stop| start(stop.maybe)).unwrap_or(now);
        let (surely, maybe) = ((surely, end(FASTEST_GBPS)), (maybe, end(SLOWEST_GBPS)));
        Self { frame, surely, maybe, latest: now }
    }
}

impl Pauses {
    pub(super) fn held(&self, way: Way) -> Duration {
        self.held.get(&way).copied().unwrap_or_default()
    }

    pub(super) fn longest_held(&self) -> Option<Duration> {
        self.held.values().copied().max()
    }

    /// `body` is what follows the Ethernet header.
    pub(super) fn hear(
        &mut self,
        sighting: &Sighting<'_>,
        sender: Mac,
        pause: Pause,
        body: &[u8],
        findings: &mut Findings,
    ) {
        let (frame, now) = (sighting.number.frame, sighting.time);
        let at = At::capture(frame);
        self.count += 1;
        if let Some(flaw) = flaw(sighting.ethernet, pause, body) {
            return findings
                .add(Rule::PauseMalformed, at, || format!("a PFC frame from {sender} {flaw}"));
        }
        let what = |priority| match pause {
            Pause::Link { .. } => "the whole link, by PAUSE".into(),
            Pause::Priority { .. } => format!("priority {priority}, by PFC"),
        };
        if let Some((priority, _)) = pause.times().find(|&(_, quanta)| quanta > 0) {
            findings.add(Rule::Pause, at, || format!("{sender} stops {}", what(priority)));
        }
        if self.stops.len() == MOST_SENDERS && !self.stops.contains_key(&sender) {
            return;
        }
        let (stops, mut storm) = (self.stops.entry(sender).or_default(), None);
        for (priority, quanta) in pause.times() {
            if let Some(stop) = stops[priority].filter(|stop| now <= stop.maybe.1) {
                let held = self.held.entry(Way(sender, priority)).or_default();
                *held = held.saturating_add(now.saturating_sub(stop.latest));
            }
            stops[priority] =
                (quanta > 0).then(|| Stop::after(stops[priority], frame, now, quanta));
            if stops[priority].is_some_and(|stop| now.saturating_sub(stop.maybe.0) >= STORM) {
                storm.get_or_insert(priority);
            }
        }
        if let Some(priority) = storm {
            findings.add(Rule::PauseStorm, at, || {
                format!(
                    "for {} without a break, {sender} has stopped {}",
                    units::time(STORM),
                    what(priority)
                )
            });
        }
    }

    pub(super) fn see(
        &mut self,
        sighting: &Sighting<'_>,
        roce: &Roce<'_>,
        at: At,
        findings: &mut Findings,
    ) {
        if self.stops.is_empty() {
            return;
        }
        let Some(Way(port, priority)) = Way::of(sighting, roce) else { return };
        let Some(stops) = self.stops.get_mut(&port) else { return };
        let Some(stop) = &mut stops[priority] else { return };
        let (now, (start, end)) = (sighting.time, stop.surely);
        stop.maybe.0 = now;
        stop.latest = now;
        if now.saturating_sub(start) > GRACE && now < end {
            findings.add(Rule::PauseIgnored, at, || {
                format!(
                    "it is sent on priority {priority}, {} after {port} stopped that; the last \
                     pause is frame {}",
                    units::time(now - start),
                    stop.frame
                )
            });
        }
    }
}

/// PAUSE may also go to a station's own address.
fn flaw(ethernet: &[u8], pause: Pause, body: &[u8]) -> Option<&'static str> {
    match (pause, Ethernet::parse(ethernet)) {
        (Pause::Link { .. }, _) | (_, Err(_)) => None,
        (_, Ok((header, ..))) if header.destination != Pause::DESTINATION => {
            Some("is not addressed to 01:80:c2:00:00:01")
        }
        (_, Ok((header, ..))) if header.vlans[0].is_some() => Some("has a VLAN tag"),
        _ => (body.get(2) > Some(&0))
            .then_some("has bits set in the reserved half of its enable vector"),
    }
}
