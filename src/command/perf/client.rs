//! The client: drives the test and times it.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use softrnic::Device;

use super::control::{Control, LAST_WORDS, Message, REPLY_TIMEOUT, Summary};
use super::plan::Plan;
use super::report::{Measured, Report};
use super::station::{Done, Station, credit};
use crate::failure::Outcome;
use crate::terminal::{self, Progress};

/// How often Ctrl-C and the control channel are looked at while no message completes.
const TICK: Duration = Duration::from_millis(10);
/// UC and UD messages that have not been heard of for this long are taken for lost.
const LOSS_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub enum Limit {
    Messages(u64),
    Time(Duration),
}

/// Runs one test. `delay` is how long this end's own faults hold a packet.
pub fn measure(
    device: &Device,
    control: Control,
    plan: Plan,
    limit: Limit,
    delay: Duration,
) -> Outcome<Report> {
    let (station, window_bytes) =
        prepare(device, &control, plan).inspect_err(|failure| control.refuse(failure))?;
    let mut client = Client {
        station,
        control,
        limit,
        timeout: LOSS_TIMEOUT + 2 * delay,
        start: Instant::now(),
        progress: Progress::start(),
        done: Vec::new(),
        seen: 0,
        summary: None,
        measured: Measured {
            sent: 0,
            delivered: 0,
            elapsed: Duration::ZERO,
            // From a nanosecond to an hour, to three digits.
            round_trips: Histogram::new_with_max(3_600_000_000_000, 3)
                .expect("the bounds are valid"),
        },
    };
    let outcome = if plan.latency {
        client.time_round_trips()
    } else {
        client.stream(credit(&plan, window_bytes))
    };
    Ok(client.conclude(outcome))
}

fn prepare(device: &Device, control: &Control, plan: Plan) -> Outcome<(Station, u32)> {
    let mut station = Station::new(device, plan)?;
    control.send(&Message::Hello { plan, card: station.card() })?;
    station.fill_source(true)?;
    let card = control
        .expect(|message| if let Message::Welcome(card) = message { Some(card) } else { None })?;
    let peers = station.meet(&card)?;
    station.connect(&peers, card.cm_port)?;
    Ok((station, card.window_bytes))
}

struct Client {
    station: Station,
    control: Control,
    limit: Limit,
    timeout: Duration,
    start: Instant,
    progress: Progress,
    done: Vec<Done>,
    /// As the server last said it.
    seen: u64,
    /// If this comes before it is asked for, the server has stopped.
    summary: Option<Summary>,
    measured: Measured,
}

/// One queue pair's place in the stream.
struct Lane {
    next: u64,
    free: u32,
}

impl Client {
    /// Keeps every queue pair full until the limit, and then lets them run empty.
    fn stream(&mut self, credit: u64) -> Outcome {
        let plan = self.station.plan;
        let qps = u64::from(plan.qps);
        let mut lanes: Vec<Lane> = (0..qps).map(|next| Lane { next, free: plan.depth }).collect();
        let mut hungry: Vec<usize> = (0..lanes.len()).collect();
        let (mut in_flight, mut posted) = (0, 0);
        while let Some(end) = self.end_of_work()? {
            let allowed =
                if plan.is_reliable() { end } else { end.min(self.seen.saturating_add(credit)) };
            for &index in &hungry {
                let lane = &mut lanes[index];
                let count = allowed.saturating_sub(lane.next).div_ceil(qps).min(lane.free.into());
                if count > 0 {
                    self.station.post(lane.next, count as u32)?;
                    *lane = Lane { next: lane.next + count * qps, free: lane.free - count as u32 };
                    (in_flight, posted) = (in_flight + count, posted.max(lane.next - qps + 1));
                }
            }
            hungry.retain(|&index| lanes[index].free > 0 && lanes[index].next < end);

            if in_flight > 0 {
                in_flight -= self.reap(&mut lanes, &mut hungry)?;
            } else if allowed < end {
                self.await_credit(posted)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Frees the slots of the messages that complete, and returns how many did.
    fn reap(&mut self, lanes: &mut [Lane], hungry: &mut Vec<usize>) -> Outcome<u64> {
        self.station.wait(TICK, &mut self.done)?;
        let before = self.measured.sent;
        for &done in &self.done {
            let Done::Sent(id) = done else { continue };
            let index = self.station.plan.lane(id);
            lanes[index].free += 1;
            if lanes[index].free == 1 {
                hungry.push(index);
            }
            self.measured.sent += 1;
        }
        self.measured.delivered = self.measured.sent;
        Ok(self.measured.sent - before)
    }

    /// If the last messages were lost the server has nothing to report, and has to be asked.
    fn await_credit(&mut self, posted: u64) -> Outcome {
        if !self.hear(self.timeout)? {
            self.control.send(&Message::Sent(posted))?;
        }
        Ok(())
    }

    fn time_round_trips(&mut self) -> Outcome {
        while self.end_of_work()?.is_some_and(|end| self.measured.sent < end) {
            let round_trip = self.round_trip(self.measured.sent)?;
            self.measured.sent += 1;
            if let Some(round_trip) = round_trip {
                self.measured.delivered += 1;
                self.measured.round_trips.saturating_record(round_trip.as_nanos() as u64);
            }
        }
        Ok(())
    }

    /// The time to the answer, or for a READ or atomic to the completion. Nothing, if it was lost.
    fn round_trip(&mut self, id: u64) -> Outcome<Option<Duration>> {
        let (plan, start) = (self.station.plan, Instant::now());
        // A long message gets a microsecond for every ten bytes on top.
        let timeout = self.timeout + Duration::from_micros((plan.size / 10).into());
        self.station.post(id, 1)?;
        let (mut completed, mut answered) = (false, None);
        while !completed || answered.is_none() {
            self.station.wait(TICK, &mut self.done)?;
            for &done in &self.done {
                completed |= matches!(done, Done::Sent(_));
                if matches!((done, plan.is_received()), (Done::Received(other), true) | (Done::Sent(other), false) if other == id)
                {
                    answered.get_or_insert_with(|| start.elapsed());
                }
            }
            let lost = || !plan.is_reliable() && completed && start.elapsed() > timeout;
            if self.done.is_empty() && (lost() || self.end_of_work()?.is_none()) {
                break;
            }
        }
        Ok(answered)
    }

    /// The number below which messages may still be posted, or nothing if the test must stop now.
    /// This is also where the clock, the server and the terminal are attended to.
    fn end_of_work(&mut self) -> Outcome<Option<u64>> {
        while self.hear(Duration::ZERO)? {}
        let now = Instant::now();
        self.measured.elapsed = now - self.start;
        let (end, fraction) = match self.limit {
            Limit::Messages(count) => (count, self.measured.sent as f64 / count as f64),
            Limit::Time(time) if self.measured.elapsed < time => {
                (u64::MAX, self.measured.elapsed.div_duration_f64(time))
            }
            Limit::Time(_) => (0, 1.0),
        };
        self.progress.update(now, || (Some(fraction), self.measured.so_far(&self.station)));
        Ok((!terminal::interrupted() && self.summary.is_none()).then_some(end))
    }

    /// Takes one message from the server, and returns whether there was one.
    fn hear(&mut self, timeout: Duration) -> Outcome<bool> {
        if self.summary.is_some() {
            return Ok(false);
        }
        match self.control.poll(timeout)? {
            Some(Message::Seen(seen)) => self.seen = seen,
            Some(Message::Summary(summary)) => self.summary = Some(summary),
            other => return Ok(other.is_some()),
        }
        Ok(true)
    }

    /// Gets the server's side of the story, and tells it the result.
    fn conclude(mut self, outcome: Outcome) -> Report {
        let cut_short = terminal::interrupted() || self.summary.is_some();
        let sent = (outcome.is_ok() && !cut_short).then_some(self.measured.sent);
        let (server, server_error) =
            match self.summary.take().map_or_else(|| self.ask_for_summary(sent), Ok) {
                Ok(Summary { received, side, error }) => {
                    if !self.station.plan.is_reliable() && !self.station.plan.latency {
                        self.measured.delivered = received;
                    }
                    (Some(side), error.map(|error| format!("at the server, {error}")))
                }
                Err(failure) => (None, Some(failure.to_string())),
            };
        let error = outcome.err().map(|failure| failure.to_string()).or(server_error);
        let report = Report::new(&self.station, &self.measured, server, cut_short, error);
        // The result stands whether or not the server is still there to hear it.
        let _ = self.control.send(&Message::Result(Box::new(report.clone())));
        report
    }

    fn ask_for_summary(&self, sent: Option<u64>) -> Outcome<Summary> {
        if !self.station.plan.is_reliable() {
            // The last messages may still be held by this end's faults.
            std::thread::sleep(self.timeout);
        }
        self.control.send(&Message::Done(sent))?;
        let timeout = if sent.is_some() { REPLY_TIMEOUT } else { LAST_WORDS };
        self.control.expect_within(timeout, |message| {
            if let Message::Summary(summary) = message { Some(summary) } else { None }
        })
    }
}
