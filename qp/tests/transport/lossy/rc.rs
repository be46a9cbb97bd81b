//! RC delivers exactly once and in order, or fails with the right status, and never stalls.
//!
//! Both nodes run a script of their own at once. Every request has its own ranges of memory, apart
//! from the atomics, which share one word: one that ran twice would show in all that follow.

use std::collections::VecDeque;

use fastrand::Rng;
use softrnic_packet::Immediate;
use softrnic_qp::*;

use super::network::{Weather, Wire};
use super::{for_many_seeds, random_bytes, random_length, random_setup};
use crate::node::{Node, RC, Setup};

const REQUESTS: u64 = 24;
const RECEIVE: u64 = 1 << 32;

/// One request, and what it must bring about.
struct Step {
    op: SendOp,
    /// Its range has this offset at both ends.
    offset: u64,
    immediate: Option<Immediate>,
    /// What the range that is written must hold afterwards.
    bytes: Vec<u8>,
}

impl Step {
    fn takes_receive(&self) -> bool {
        self.op == SendOp::Send || self.immediate.is_some()
    }
}

/// One direction's work, and how far it has come.
struct Script {
    from: usize,
    steps: Vec<Step>,
    final_word: u64,
    posted: usize,
    statuses: Vec<Status>,
    receives_to_post: VecDeque<usize>,
    receives_to_complete: VecDeque<usize>,
}

fn stride(setup: Setup) -> u64 {
    6 * u64::from(setup.mtu.bytes())
}

impl Script {
    fn random(random: &mut Rng, nodes: &[Node; 2], from: usize) -> Self {
        let (near, far) = (&nodes[from], &nodes[1 - from]);
        let mut word = far.ram.word(0);
        let step = |index| {
            let offset = 8 + (from as u64 * REQUESTS + index) * stride(near.setup);
            let (length, old) =
                (random_length(random, near.setup.mtu), word.to_ne_bytes().to_vec());
            let (remote, operand) = (far.remote(0), random.u64(..));
            let (op, bytes) = match random.u8(..8) {
                0 | 1 => (SendOp::Send, near.ram.get(offset, length)),
                2 | 3 => (SendOp::Write(far.remote(offset)), near.ram.get(offset, length)),
                4 | 5 => (SendOp::Read(far.remote(offset)), far.ram.get(offset, length)),
                6 => {
                    word = word.wrapping_add(operand);
                    (SendOp::FetchAdd { remote, add: operand }, old)
                }
                _ => {
                    let compare =
                        if random.bool() { std::mem::replace(&mut word, operand) } else { !word };
                    (SendOp::CompareSwap { remote, compare, swap: operand }, old)
                }
            };
            let with_immediate = matches!(op, SendOp::Send | SendOp::Write(_)) && random.bool();
            Step { op, offset, immediate: with_immediate.then(|| random.u32(..).into()), bytes }
        };
        let steps: Vec<Step> = (0..REQUESTS).map(step).collect();
        let receives: VecDeque<usize> =
            (0..steps.len()).filter(|&index| steps[index].takes_receive()).collect();
        Self {
            from,
            steps,
            final_word: word,
            posted: 0,
            statuses: Vec::new(),
            receives_to_post: receives.clone(),
            receives_to_complete: receives,
        }
    }

    /// Posts a little of what is left. Receives are sometimes late, which brings RNR NAKs.
    fn post_some(&mut self, random: &mut Rng, nodes: &mut [Node; 2]) {
        while let Some(step) = self.steps.get(self.posted).filter(|_| random.bool()) {
            let (near, length) = (&mut nodes[self.from], step.bytes.len() as u32);
            let cut = random.u32(..=length);
            let sges =
                [near.sge(step.offset, cut), near.sge(step.offset + u64::from(cut), length - cut)];
            let mut request = SendRequest::new(step.op, &sges).id(self.posted as u64);
            (request.immediate, request.fence) = (step.immediate, random.u8(..8) == 0);
            near.post(request);
            self.posted += 1;
        }
        if let Some(index) = self.receives_to_post.pop_front_if(|_| random.u8(..6) == 0) {
            let step = &self.steps[index];
            nodes[1 - self.from].post_recv(
                RECEIVE + index as u64,
                step.offset,
                step.bytes.len() as u32,
            );
        }
    }

    fn check_sent(&mut self, done: Completion, nodes: &[Node; 2]) {
        assert_eq!(done.id, self.statuses.len() as u64, "sends complete once each, in order");
        self.statuses.push(done.status);
        let step = &self.steps[done.id as usize];
        if done.status == Status::Success {
            let written = if matches!(step.op, SendOp::Send | SendOp::Write(_)) {
                1 - self.from
            } else {
                self.from
            };
            assert!(
                nodes[written].ram.get(step.offset, step.bytes.len() as u32) == step.bytes,
                "wrong data for {:?}",
                step.op
            );
        }
    }

    fn check_received(&mut self, done: Completion, far: &Node) {
        let index = self.receives_to_complete.pop_front().expect("more messages than were sent");
        assert_eq!(done.id, RECEIVE + index as u64, "receives complete once each, in order");
        if done.status == Status::Flushed {
            return assert_eq!(far.state(), QpState::Error);
        }
        let step = &self.steps[index];
        assert_eq!((done.status, done.immediate), (Status::Success, step.immediate));
        assert!(far.ram.get(step.offset, done.length) == step.bytes, "wrong message");
    }

    fn is_posted(&self) -> bool {
        self.posted == self.steps.len() && self.receives_to_post.is_empty()
    }

    /// Successes, then at most one cause, then only flushes. Returns the cause.
    fn verdict(&self, nodes: &[Node; 2]) -> Option<Status> {
        assert_eq!(self.statuses.len(), self.steps.len(), "stalled with work outstanding");
        let Some(failed) = self.statuses.iter().position(|&status| status != Status::Success)
        else {
            assert!(
                self.receives_to_complete.is_empty(),
                "a message was acknowledged and not delivered"
            );
            assert_eq!(nodes[1 - self.from].ram.word(0), self.final_word);
            return None;
        };
        assert!(self.statuses[failed + 1..].iter().all(|&status| status == Status::Flushed));
        Some(self.statuses[failed])
    }
}

struct Run {
    wire: Wire,
    scripts: [Script; 2],
    random: Rng,
}

impl Run {
    fn new(mut random: Rng, base: Setup, worst: f64) -> Self {
        let setup = random_setup(&mut random, base);
        let contents =
            [(); 2].map(|()| random_bytes(&mut random, 8 + 2 * REQUESTS * stride(setup)));
        let nodes = Node::pair(setup, contents);
        let scripts = [0, 1].map(|from| Script::random(&mut random, &nodes, from));
        Self {
            wire: Wire::new(nodes, Weather::random(&mut random, worst), random.fork()),
            scripts,
            random,
        }
    }

    /// Runs for at most `steps`, and returns whether everything came to rest.
    fn advance(&mut self, steps: usize) -> bool {
        (0..steps).any(|_| {
            self.scripts
                .iter_mut()
                .for_each(|script| script.post_some(&mut self.random, &mut self.wire.nodes));
            let busy = self.wire.step();
            for at in 0..2 {
                for done in self.wire.nodes[at].completions() {
                    match done.id {
                        RECEIVE.. => {
                            self.scripts[1 - at].check_received(done, &self.wire.nodes[at])
                        }
                        _ => self.scripts[at].check_sent(done, &self.wire.nodes),
                    }
                }
            }
            !busy && self.scripts.iter().all(Script::is_posted)
        })
    }

    fn finish(&mut self) -> [Option<Status>; 2] {
        assert!(self.advance(100_000), "never came to rest");
        self.scripts.each_ref().map(|script| script.verdict(&self.wire.nodes))
    }
}

#[test]
fn under_mild_faults_everything_arrives_exactly_once_and_in_order() {
    for_many_seeds(|random| assert_eq!(Run::new(random, RC, 0.04).finish(), [None, None]));
}

#[test]
fn under_harsh_faults_it_arrives_or_the_retries_run_out() {
    for_many_seeds(|mut random| {
        let base = Setup { retry_cnt: random.u8(..=7), rnr_retry: random.u8(5..=7), ..RC };
        let mut run = Run::new(random, base, 0.3);
        for (cause, node) in run.finish().into_iter().zip(&run.wire.nodes) {
            let counters = node.engine.counters();
            let retries =
                counters.timeouts + counters.sequence_naks_received + counters.implied_naks;
            match cause {
                None => {}
                Some(Status::RetryExceeded) => assert!(retries > base.retry_cnt.into()),
                Some(Status::RnrRetryExceeded) => assert!(
                    base.rnr_retry < 7 && counters.rnr_naks_received > base.rnr_retry.into()
                ),
                Some(other) => panic!("faults on the wire cannot cause {other}"),
            }
        }
    });
}

#[test]
fn once_the_network_heals_nothing_stalls() {
    for_many_seeds(|mut random| {
        let (storm, blackout) = (random.usize(..150), random.usize(..4));
        let mut run = Run::new(random, RC, 0.3);
        // Stop the storm while retries are surely left, so that only a stall can fail the run.
        let retries = |node: &Node| {
            let counters = node.engine.counters();
            counters.timeouts + counters.sequence_naks_received + counters.implied_naks
        };
        for _ in 0..storm {
            if run.wire.nodes.iter().all(|node| retries(node) < 3) {
                run.advance(1);
            }
        }
        run.wire.weather = Weather { loss: 1.0, ..Weather::default() };
        run.advance(blackout);
        run.wire.weather = Weather::default();
        assert_eq!(run.finish(), [None, None]);
    });
}

#[test]
fn a_dead_peer_ends_in_retry_exceeded() {
    for_many_seeds(|random| {
        let mut run = Run::new(random, RC, 0.0);
        run.wire.weather.loss = 1.0;
        assert_eq!(run.finish(), [Some(Status::RetryExceeded); 2]);
    });
}
