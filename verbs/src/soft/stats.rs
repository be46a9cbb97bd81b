//! Answering `softrnic stats`: one JSON message for the device, and then one for each queue pair.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use softrnic_link::Worker;
use softrnic_link::unix_socket::{self, AllowedUsers, UnixConnection, UnixListener};

use super::reactor::Reactor;
use crate::{Counters, LinkError, Port, QpStatus};

/// For a caller that has stopped reading.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn serve(reactor: Arc<Reactor>, port: Port) -> Result<Worker, LinkError> {
    let name = format!("{}{}/{:016x}", unix_socket::STATS, std::process::id(), super::random()?);
    let listener = UnixListener::open(&name)
        .and_then(|listener| listener.ok_or(io::ErrorKind::AddrInUse.into()));
    let listener = listener.map_err(LinkError::during("open a socket for `softrnic stats`"))?;
    Worker::start("softrnic-stats", move |shift| {
        match listener.accept(AllowedUsers::SameUserOrRoot) {
            // A caller may hang up when it has heard enough.
            Ok(Some(call)) => _ = answer(&call, &reactor, &port),
            Ok(None) => shift.sleep(&[listener.as_fd()], None),
            Err(_) => shift.sleep(&[], Some(SEND_TIMEOUT)),
        }
    })
}

fn answer(call: &UnixConnection, reactor: &Reactor, port: &Port) -> io::Result<()> {
    let (counters, warnings, age, qps) = reactor.with(|nic| {
        (nic.counters(), nic.report().warnings, nic.now(), Vec::from_iter(nic.engine.queue_pairs()))
    });
    let program = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
    let device = json!({
        "pid": std::process::id(),
        "program": program.trim_end(),
        "address": port.gid.to_string(),
        "interface": port.interface,
        "link": port.kind,
        "mtu": port.mtu.bytes(),
        "seconds": age.since_start().as_secs_f64(),
        "warnings": warnings,
        "qp_count": qps.len(),
    });
    let mut messages =
        [with_counters(device, &counters)].into_iter().chain(qps.iter().map(describe));
    messages.try_for_each(|message| call.send_within(message.to_string().as_bytes(), SEND_TIMEOUT))
}

fn describe(qp: &QpStatus) -> Value {
    let description = json!({
        "qpn": qp.qpn.get(),
        "transport": qp.qp_type.to_string().to_lowercase(),
        "state": qp.attributes.state.to_string(),
        "peer": qp.attributes.route.map(|route| route.gid.to_string()),
        "peer_qpn": qp.attributes.dest_qpn.map(|qpn| qpn.get()),
        "sends": qp.sends,
        "receives": qp.receives,
    });
    with_counters(description, &qp.counters)
}

fn with_counters(mut object: Value, counters: &Counters) -> Value {
    let entry = |name: &str, count: u64| (name.to_owned(), count.into());
    object["counters"] =
        Map::from_iter(counters.iter().map(|(name, count)| entry(name, count))).into();
    object["drops"] =
        Map::from_iter(counters.drops.iter().map(|(why, count)| entry(why.name(), count))).into();
    object
}
