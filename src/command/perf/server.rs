//! The server: receives, checks and counts, and in a latency test answers.

use std::time::Duration;

use softrnic::Device;

use super::Arguments;
use super::control::{Card, Control, Message, Summary};
use super::plan::Plan;
use super::report::{Report, Side};
use super::station::{Done, Station, credit};
use crate::failure::{Failure, Outcome};
use crate::terminal;
use crate::values::Transport;

/// How often the control channel is looked at while no message completes.
const TICK: Duration = Duration::from_millis(2);

/// Serves one test. `delay` is how long this end's own faults hold a packet.
pub fn serve(
    device: &Device,
    control: Control,
    arguments: &Arguments,
    delay: Duration,
) -> Outcome<Report> {
    let station =
        prepare(device, &control, arguments).inspect_err(|failure| control.refuse(failure))?;
    let mut server = Server {
        station,
        control: &control,
        delay,
        done: Vec::new(),
        received: 0,
        seen: 0,
        told: 0,
    };
    let error = server.run().err().map(|failure| failure.to_string());
    let summary = Message::Summary(Summary {
        received: server.received,
        side: Side::of(device),
        error: error.clone(),
    });
    let report = control.send(&summary).and_then(|()| {
        control.expect(
            |message| if let Message::Result(report) = message { Some(*report) } else { None },
        )
    });
    // If the client is gone, our own failure says more than that does.
    report.map_err(|failure| error.map_or(failure, Failure::Found))
}

fn prepare(device: &Device, control: &Control, arguments: &Arguments) -> Outcome<Station> {
    let (plan, card) = control.expect(|message| {
        if let Message::Hello { plan, card } = message { Some((plan, card)) } else { None }
    })?;
    agree(arguments, &plan)?;
    plan.check(device.port().mtu)?;
    let mut station = Station::new(device, plan)?;
    station.fill_source(false)?;
    let peers = station.meet(&card)?;
    if plan.cm {
        let port = station.listen()?;
        control.send(&Message::Welcome(Card { cm_port: Some(port), ..station.card() }))?;
        station.accept(&peers)?;
    } else {
        station.connect(&peers, None)?;
        control.send(&Message::Welcome(station.card()))?;
    }
    Ok(station)
}

/// The client chooses the test, but must not go against what the server was told outright.
fn agree(arguments: &Arguments, plan: &Plan) -> Outcome {
    let (ours, test) = (arguments.operation, &arguments.test);
    if plan.operation != ours {
        let asked = plan.operation;
        return Err(Failure::Usage(format!(
            "the server runs {ours} and the client {asked}: give both the same"
        )));
    }
    let conflicts = [
        ("--verify", test.verify && !plan.verify),
        ("--cm", test.cm && !plan.cm),
        ("--latency", test.latency && !plan.latency),
        ("--transport", ![Transport::Rc, plan.transport].contains(&test.transport)),
        ("--size", test.size.is_some_and(|size| size != plan.size)),
        ("--qps", ![1, plan.qps].contains(&test.qps)),
    ];
    conflicts.iter().find(|(_, differs)| *differs).map_or(Ok(()), |(option, _)| {
        Err(Failure::Usage(format!(
            "the server's {option} is not the client's: give both the same, or only the client"
        )))
    })
}

struct Server<'a> {
    station: Station,
    control: &'a Control,
    delay: Duration,
    done: Vec<Done>,
    received: u64,
    /// Every message below this number has come, or is taken for lost.
    seen: u64,
    /// The same, as the client last heard it.
    told: u64,
}

impl Server<'_> {
    fn run(&mut self) -> Outcome {
        let plan = self.station.plan;
        let tell_every = credit(&plan, self.station.device.port().window_bytes).div_ceil(4);
        while !terminal::interrupted() {
            self.receive(TICK)?;
            if !plan.is_reliable()
                && !plan.latency
                && self.seen >= self.told.saturating_add(tell_every)
            {
                self.tell()?;
            }
            match self.control.poll(Duration::ZERO)? {
                Some(Message::Sent(sent)) => {
                    self.drain()?;
                    self.seen = self.seen.max(sent);
                    self.tell()?;
                }
                Some(Message::Done(Some(sent))) => {
                    self.drain()?;
                    return self.station.check_total(self.received, sent);
                }
                Some(Message::Done(None)) => break,
                _ => {}
            }
        }
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Outcome {
        self.station.wait(timeout, &mut self.done)?;
        for &done in &self.done {
            let Done::Received(id) = done else { continue };
            self.received += 1;
            self.seen = self.seen.max(id.saturating_add(1));
            if self.station.plan.latency {
                self.station.post(id, 1)?;
            }
        }
        Ok(())
    }

    /// Takes in what is still on its way, for up to a second.
    fn drain(&mut self) -> Outcome {
        let heard = |station: &Station| station.device.counters().packets_received;
        for _ in 0..500 {
            let before = heard(&self.station);
            self.receive(TICK + self.delay)?;
            if self.done.is_empty() && heard(&self.station) == before {
                break;
            }
        }
        Ok(())
    }

    fn tell(&mut self) -> Outcome {
        self.told = self.seen;
        self.control.send(&Message::Seen(self.seen))
    }
}
