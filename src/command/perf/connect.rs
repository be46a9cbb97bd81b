//! Joining the two ends' queue pairs: from the endpoints on their cards, or by the connection manager.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use softrnic::{
    CmOptions, ConnectOptions, Connection, ConnectionRequest, Endpoint, Listener, QueuePair, limits,
};

use super::plan::Plan;
use crate::failure::{Failure, Outcome};
use crate::terminal;

/// Longer than a client asks for.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);

pub fn directly(plan: &Plan, rd_atomic: u8, qps: &[QueuePair], peers: &[Endpoint]) -> Outcome {
    let mut options = ConnectOptions::default();
    (options.timeout, options.rd_atomic) = (plan.timeout, rd_atomic);
    Ok(qps.iter().zip(peers).try_for_each(|(qp, peer)| qp.connect_with(peer, &options))?)
}

/// One after another, so that the nth request is for the server's nth queue pair.
pub fn call(plan: &Plan, qps: &[QueuePair], server: SocketAddr) -> Outcome<Vec<Connection>> {
    qps.iter().map(|qp| Ok(go_on().map(|()| qp.connect_to(server, &options(plan)))??)).collect()
}

pub fn accept(
    plan: &Plan,
    qps: &[QueuePair],
    listener: &Listener,
    client: &Endpoint,
) -> Outcome<Vec<Connection>> {
    qps.iter().map(|qp| Ok(next_request(listener, client)?.accept(qp, &options(plan))?)).collect()
}

fn next_request(listener: &Listener, client: &Endpoint) -> Outcome<ConnectionRequest> {
    let start = Instant::now();
    while start.elapsed() < CONNECT_TIMEOUT {
        go_on()?;
        let request = listener.next_request(CONNECT_TIMEOUT / 50);
        if let Some(request) = request.filter(|one| one.peer().address.ip() == client.gid.ip()) {
            return Ok(request);
        }
    }
    Err(Failure::Found("the client's request for a connection has not come".into()))
}

fn go_on() -> Outcome {
    if terminal::interrupted() {
        Err(Failure::Found("interrupted while connecting".into()))
    } else {
        Ok(())
    }
}

fn options(plan: &Plan) -> CmOptions<'static> {
    let mut options = CmOptions::default();
    (options.initiator_depth, options.responder_resources) = (limits::RD_ATOMIC, limits::RD_ATOMIC);
    options.timeout = plan.timeout;
    options
}
