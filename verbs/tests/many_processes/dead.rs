//! Peers that die, and queue pairs whose other end is gone.

use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use softrnic_verbs::*;

use crate::host::{HangGuard, Host, connect, patience};
use crate::node::{Flow, Node, Op, Plan};
use crate::peer::{Order, Peer};

on_links!(a_receiver_that_dies_at_once_has_acknowledged, [default: Default, udp: Udp], last_send);
on_links!(dead_qps_do_not_hold_up_a_healthy_one, [default: Default, udp: Udp], healthy_qp);
on_links!(all_qps_to_a_killed_peer_fail, [default: Default, udp: Udp], killed_peer);

const PING: Data<'_> = Data::Inline(b"ping");

/// Gives the last queue pair a receive for a ping, and waits for that after `then`.
fn receive_ping(node: &Node, inbox: &MemoryRegion, then: impl FnOnce(&QueuePair)) {
    let qp = &node.flows.last().unwrap().qp;
    qp.post_recv(&RecvRequest::new(inbox.sge(..))).unwrap();
    then(qp);
    assert_eq!(node.cq.wait_one(patience()).unwrap().kind, CompletionKind::Recv);
}

fn send_ping(qp: &QueuePair) {
    qp.post_send(&SendRequest::send(PING).unsignaled()).unwrap();
}

/// The child's side. Its quick replies tempt a device to hold back each ACK for the next.
pub fn pong_and_die(node: &Node, rounds: u32, say_ready: impl FnOnce()) {
    let inbox = node.domain.register(4, Access::LOCAL_WRITE).unwrap();
    receive_ping(node, &inbox, |_| say_ready());
    (1..rounds).for_each(|_| receive_ping(node, &inbox, send_ping));
    kill(Pid::this(), Signal::SIGKILL).unwrap();
}

fn last_send(host: &Host) {
    // Fewer than a send queue holds, since only the last is signalled.
    const ROUNDS: u32 = 12;
    let mut node = Node::open(host.settings);
    let inbox = node.domain.register(4, Access::LOCAL_WRITE).unwrap();
    for game in 0..40 {
        let mut peer = Peer::start(host.settings);
        let flows = connect(&mut node, &mut peer, &[Plan::one_way(Op::Send, 0..0)]);
        peer.ask::<()>(&Order::PongAndDie(ROUNDS));
        (1..ROUNDS).for_each(|_| receive_ping(&node, &inbox, send_ping));
        node.flows[0].qp.post_send(&SendRequest::send(PING)).unwrap();
        let last = node.cq.wait_one(patience());
        assert!(last.is_ok(), "the last SEND of game {game}: {last:?}; {}", node.report());
        node.destroy(flows);
    }
    println!("A receiver that dies, {:?}: {}", host.settings.link, node.report());
}

fn writes(host: &Host, qps: usize, messages: u64) -> Vec<Plan> {
    Vec::from_iter((0..qps).map(|_| Plan::one_way(Op::Write, host.messages(messages))))
}

fn healthy_qp(host: &Host) {
    let (mut node, mut peer) = (Node::open(host.settings), Peer::start(host.settings));
    let dead = connect(&mut node, &mut peer, &writes(host, 2000, 2));
    let healthy = connect(&mut node, &mut peer, &writes(host, 1, 2));
    peer.ask::<()>(&Order::Destroy(dead.clone()));
    let start = Instant::now();
    node.start(dead);
    node.start(healthy.clone());
    // One at a time, so that their order shows.
    while !node.flows[healthy.start].is_done() {
        node.await_completion();
        let report = node.report();
        assert!(report.failures.is_empty(), "a dead queue pair has failed first: {report}");
    }
    let (link, took) = (host.settings.link, start.elapsed());
    println!("A healthy QP behind 2,000 dead, {link:?}: {took:.0?}, {}", node.report());
    peer.ask::<()>(&Order::Verify);
}

fn killed_peer(host: &Host) {
    let (mut node, mut peer) = (Node::open(host.settings), Peer::start(host.settings));
    let flows = connect(&mut node, &mut peer, &writes(host, 20_000, 1));
    // The device has known the peer alive.
    let greeting = connect(&mut node, &mut peer, &writes(host, 1, 1));
    node.run(greeting.clone());
    node.destroy(greeting);
    drop(peer);

    let (start, guard, mut ended) = (Instant::now(), HangGuard::new(), 0);
    node.start(flows.clone());
    while ended < flows.len() {
        ended += node.progress(usize::MAX);
        assert!(!guard.has_expired(), "it hangs: {}", node.report());
    }
    let (link, took) = (host.settings.link, start.elapsed());
    println!(
        "20,000 QPs to a killed peer, {link:?}: {took:.0?} (twice their retry time is 1074ms), {}",
        node.report()
    );
    assert!(node.flows.iter().all(|flow| flow.failure == Some(Status::RetryExceeded)));
    let timeouts = |flow: &Flow| flow.qp.status().unwrap().counters.timeouts;
    let (most, tries) = (node.flows.iter().map(timeouts).max(), node.settings.retry_cnt + 1);
    assert!(most <= Some(2 * u64::from(tries)), "one has counted {most:?} timeouts");
}
