//! `softrnic pingpong`: the stock verbs pingpongs' protocol, so that they can be the peer.

mod exchange;
mod player;
mod report;

use std::time::{Duration, Instant};

use clap::value_parser;
use softrnic::{Device, Endpoint, Mtu};

use self::exchange::Exchange;
use self::player::Player;
use self::report::Report;
use crate::device::DeviceArguments;
use crate::failure::Outcome;
use crate::rendezvous;
use crate::terminal::{self, Progress};
use crate::values::{self, Transport};

const EXAMPLES: &str = "\
The defaults are those of the stock programs, with a path MTU of 1024. Both ends must agree.

Examples:
  softrnic pingpong rc & softrnic pingpong rc 127.0.0.1
  softrnic pingpong rc --addr 192.0.2.1        serves:  ibv_rc_pingpong -g 1 192.0.2.1
  softrnic pingpong ud 192.0.2.2               calls:   ibv_ud_pingpong -g 1";

/// Bounce messages off another softrnic, or off a stock ibv_{rc,uc,ud}_pingpong
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The transport service
    #[arg(ignore_case = true)]
    transport: Transport,

    /// The server's address or name; without it, be the server
    server: Option<String>,

    /// The message size [default: 4K, or 1K on UD]
    #[arg(long, short, value_parser = values::size)]
    size: Option<u32>,

    /// How many round trips
    #[arg(long, short = 'n', value_name = "N", default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
    iters: u64,

    /// The TCP port on which the ends meet
    #[arg(long, short, default_value_t = rendezvous::DEFAULT_PORT)]
    port: u16,

    /// As the client, send new bytes each time and check that they come back
    #[arg(long, requires = "server")]
    verify: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    device: DeviceArguments,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (device, stream) = match &arguments.server {
        Some(server) => rendezvous::connect(&arguments.device, server, arguments.port)?,
        None => rendezvous::accept(&arguments.device, arguments.port)?,
    };
    let outcome = play(arguments, &device, Exchange::new(stream)?);
    terminal::warn(device.warnings());
    if outcome.is_err() {
        let drops = device.counters().drops;
        terminal::warn(drops.iter().map(|(reason, count)| format!("{count} dropped: {reason}")));
    }
    outcome
}

fn play(arguments: &Arguments, device: &Device, exchange: Exchange) -> Outcome {
    let size =
        arguments.size.unwrap_or(if arguments.transport == Transport::Ud { 1024 } else { 4096 });
    let mut player = Player::new(device, arguments.transport, size)?;
    if arguments.transport == Transport::Ud && size > device.port().mtu.bytes() {
        return Err(softrnic::Error::DatagramTooLong {
            length: size.into(),
            mtu: device.port().mtu,
        }
        .into());
    }
    meet(arguments, &mut player, exchange)?;
    terminal::catch_interrupts();

    let start = Instant::now();
    let (iters, outcome) = rally(arguments, &mut player, size);
    let elapsed = start.elapsed();

    // A client's last message is proven by its answer. A server's is proven only by an ACK, which
    // nobody is left to repeat if it is lost.
    if iters == arguments.iters
        && arguments.server.is_none()
        && let Err(failure) = player.finish()
    {
        terminal::warn([format!(
            "the client left without acknowledging the last answer: {failure}"
        )]);
    }
    let report = Report::new(arguments, size, iters, elapsed, device, &outcome);
    if arguments.json {
        terminal::print_json_so_far(&report)?;
    } else if iters > 0 {
        terminal::print(&report)?;
    }
    if outcome.is_ok() && arguments.transport == Transport::Rc {
        linger(device);
    }
    outcome
}

/// Returns how many round trips were made, and any failure that ended them.
fn rally(arguments: &Arguments, player: &mut Player, size: u32) -> (u64, Outcome) {
    let mut progress = Progress::start();
    for round in 0..arguments.iters {
        let played = match arguments.server {
            None => player.echo(),
            Some(_) => player.round_trip(arguments.verify.then(|| pattern(round, size)).as_deref()),
        };
        if played.is_err() {
            return (round, if terminal::interrupted() { Ok(()) } else { played });
        }
        progress.update(Instant::now(), || {
            (Some(round as f64 / arguments.iters as f64), format!("{round} round trips"))
        });
    }
    (arguments.iters, Ok(()))
}

/// Each end is ready to receive before the other can learn enough to send.
fn meet(arguments: &Arguments, player: &mut Player, mut exchange: Exchange) -> Outcome {
    let (local, is_client) = (player.endpoint(), arguments.server.is_some());
    if is_client {
        exchange.send(&local)?;
    }
    let remote = exchange.receive(arguments.device.mtu.unwrap_or(Mtu::B1024))?;
    player.connect(&remote)?;
    if is_client {
        exchange.send_done()?;
    } else {
        exchange.send(&local)?;
        exchange.receive_done()?;
    }
    if arguments.json {
        return Ok(());
    }
    let show =
        |end: Endpoint| format!("QPN {}, PSN {:#08x}, GID {}", end.qpn, end.psn.get(), end.gid);
    terminal::print(format_args!(
        "  local address:  {}\n  remote address: {}",
        show(local),
        show(remote)
    ))
}

fn pattern(round: u64, size: u32) -> Vec<u8> {
    (round..).take(size as usize).map(|index| (index % 251) as u8).collect()
}

/// If our last ACK was lost the peer will ask again, so stay until it has stopped asking.
fn linger(device: &Device) {
    /// Four of the stock programs' ACK timeouts.
    const QUIET: Duration = Duration::from_millis(270);
    let heard = || device.counters().packets_received;
    for _ in (0..8).take_while(|_| !terminal::interrupted()) {
        let before = heard();
        std::thread::sleep(QUIET);
        if heard() == before {
            return;
        }
    }
}
