//! What memory and messages should be, worked out with no knowledge of packets.
//!
//! Each request has a slot of its own at both ends, so what a slot may hold never depends on order.
//! The atomics of one direction share a word, where one that ran twice shows in all that follow.

use std::collections::HashMap;

use fastrand::Rng;
use softrnic_packet::{Grh, Immediate, Mtu};
use softrnic_qp::{
    Access, Completion, CompletionKind, QpState, QpType, SendOp, SendRequest, Status,
};

use crate::rig::{Region, Rig};

/// For each direction of a connection.
const SLOTS: usize = 12;
/// Those that are kept for when the network has healed.
const SPARE_SLOTS: usize = 2;
const WORD: u64 = 8;
const RECEIVES_AHEAD: usize = 4;

struct Message {
    id: u64,
    op: SendOp,
    immediate: Option<Immediate>,
    /// The node, the region and the offset that its bytes go to, unless that is a receive.
    target: Option<(usize, usize, u64)>,
    bytes: Vec<u8>,
    status: Option<Status>,
    is_received: bool,
    must_succeed: bool,
}

impl Message {
    fn takes_receive(&self) -> bool {
        self.op == SendOp::Send || self.immediate.is_some()
    }

    fn has_landed(&self, rig: &Rig) -> bool {
        self.target.is_none_or(|(side, region, offset)| {
            rig.nodes[side].regions()[region].bytes(offset, self.bytes.len()) == self.bytes
        })
    }
}

/// One end of a connection, from one reset to the next.
struct End {
    region: usize,
    first_contents: Vec<u8>,
    is_deregistered: bool,
    sent: Vec<Message>,
    /// What this end's atomics have made of the peer's word, step by step.
    words: Vec<u64>,
}

impl End {
    /// The peer's word, once all that has been posted here has run.
    fn word(&self) -> u64 {
        *self.words.last().unwrap()
    }
}

/// An operation on the peer's slot at `offset`, or on its `word`. Returns what the word becomes.
fn choose_operation(
    qp_type: QpType,
    theirs: &Region,
    offset: u64,
    word: u64,
    random: &mut Rng,
) -> (SendOp, u64) {
    let operand = random.u64(..);
    let remote = theirs.remote(0);
    let choices = match qp_type {
        QpType::Rc => 10,
        QpType::Uc => 4,
        _ => 2,
    };
    match random.u8(..choices) {
        0 | 1 => (SendOp::Send, word),
        2 | 3 => (SendOp::Write(theirs.remote(offset)), word),
        4 | 5 => (SendOp::Read(theirs.remote(offset)), word),
        6 => (SendOp::FetchAdd { remote, add: operand }, word.wrapping_add(operand)),
        7 => (SendOp::CompareSwap { remote, compare: word, swap: operand }, operand),
        8 => (SendOp::CompareSwap { remote, compare: !word, swap: operand }, word),
        _ => (SendOp::AtomicWrite { remote, value: operand.to_ne_bytes() }, operand),
    }
}

pub(super) struct Model {
    mtu: u32,
    /// For each queue pair, its lives.
    lives: Vec<Vec<[End; 2]>>,
    /// By node and ID: its region, and the queue pair that it was posted for.
    receives: HashMap<(usize, u64), (usize, usize)>,
    demands_success: bool,
}

impl Model {
    pub(super) fn new(mtu: Mtu, pairs: usize) -> Self {
        Self {
            mtu: mtu.bytes(),
            lives: (0..pairs).map(|_| Vec::new()).collect(),
            receives: HashMap::new(),
            demands_success: false,
        }
    }

    fn longest(&self) -> u32 {
        4 * self.mtu + 1
    }

    fn ends(&mut self, pair: usize) -> &mut [End; 2] {
        self.lives[pair].last_mut().unwrap()
    }

    /// Both queue pairs have just been reset.
    pub(super) fn start_afresh(&mut self, rig: &mut Rig, pair: usize, random: &mut Rng) {
        let mut ends = rig.nodes.each_mut().map(|node| {
            let mut first_contents = vec![0; WORD as usize + 2 * SLOTS * self.longest() as usize];
            random.fill(&mut first_contents);
            let region = node.register(0, 0x1000, &first_contents, Access::all()).unwrap();
            End {
                region,
                first_contents,
                is_deregistered: false,
                sent: Vec::new(),
                words: Vec::new(),
            }
        });
        for side in 0..2 {
            ends[side].words =
                vec![u64::from_ne_bytes(*ends[1 - side].first_contents.first_chunk().unwrap())];
        }
        self.lives[pair].push(ends);
        // Those of the shared queue stay posted, and may still complete.
        self.receives
            .values_mut()
            .filter(|(_, own)| *own == pair)
            .for_each(|(_, own)| *own = usize::MAX);
    }

    pub(super) fn deregister(&mut self, rig: &mut Rig, pair: usize, side: usize) {
        let end = &mut self.ends(pair)[side];
        end.is_deregistered = true;
        rig.nodes[side].deregister(end.region);
    }

    pub(super) fn has_its_regions(&self, pair: usize) -> bool {
        self.lives[pair].last().unwrap().iter().all(|end| !end.is_deregistered)
    }

    pub(super) fn demand_success(&mut self) {
        self.demands_success = true;
    }

    pub(super) fn offer_receive(&mut self, rig: &mut Rig, pair: usize, side: usize) {
        let node = &mut rig.nodes[side];
        let length = self.longest() + Grh::LEN as u32;
        let region =
            node.register(0, 0x1000, &vec![0; length as usize], Access::LOCAL_WRITE).unwrap();
        let halves = [(0, 100), (100, length - 100)]
            .map(|(offset, length)| node.regions()[region].sge(offset, length));
        if let Ok(id) = node.post_recv(pair, &halves) {
            self.receives.insert((side, id), (region, pair));
        }
    }

    /// Enough that no message lacks one, even if all go through the shared queue.
    pub(super) fn keep_receives_posted(&mut self, rig: &mut Rig) {
        for (pair, side) in (0..self.lives.len()).flat_map(|pair| [(pair, 0), (pair, 1)]) {
            let posted = self
                .receives
                .iter()
                .filter(|&(&(at, _), &(_, own))| (at, own) == (side, pair))
                .count();
            if rig.nodes[side].state(pair) != QpState::Error {
                for _ in posted..RECEIVES_AHEAD {
                    self.offer_receive(rig, pair, side);
                }
            }
        }
    }

    fn length(&self, qp_type: QpType, random: &mut Rng) -> u32 {
        let length = match random.u8(..3) {
            0 => (random.u32(..=4) * self.mtu + random.u32(..3)).saturating_sub(1),
            1 => random.u32(..64),
            _ => random.u32(..=self.longest()),
        };
        if qp_type == QpType::Ud { length.min(self.mtu) } else { length }
    }

    pub(super) fn post(&mut self, rig: &mut Rig, pair: usize, side: usize, random: &mut Rng) {
        let qp_type = rig.nodes[side].qp_type(pair);
        let must_succeed = self.demands_success;
        let stride = u64::from(self.longest());
        let length = self.length(qp_type, random) as usize;
        let [near, far] = self.ends(pair).get_disjoint_mut([side, 1 - side]).unwrap();
        if near.sent.len() == SLOTS - if must_succeed { 0 } else { SPARE_SLOTS } {
            return;
        }
        let offset = WORD + (side * SLOTS + near.sent.len()) as u64 * stride;
        let theirs = &rig.nodes[1 - side].regions()[far.region];
        let (op, new_word) = choose_operation(qp_type, theirs, offset, near.word(), random);
        let slot_of = |end: &End| end.first_contents[offset as usize..][..length].to_vec();
        let outward = Some((1 - side, far.region, offset));
        let inward = Some((side, near.region, offset));
        let (target, bytes) = match op {
            SendOp::Send => (None, slot_of(near)),
            SendOp::Write(_) => (outward, slot_of(near)),
            SendOp::Read(_) => (inward, slot_of(far)),
            SendOp::AtomicWrite { .. } => (None, Vec::new()),
            _ => (inward, near.word().to_ne_bytes().to_vec()),
        };
        let cut = random.u32(..=bytes.len() as u32);
        let ours = &rig.nodes[side].regions()[near.region];
        let sges =
            [ours.sge(offset, cut), ours.sge(offset + u64::from(cut), bytes.len() as u32 - cut)];
        let mut request = SendRequest::new(op, &sges);
        // Without ACKs, only its immediate data tells that a WRITE has arrived.
        let has_immediate = matches!(op, SendOp::Send | SendOp::Write(_))
            && (qp_type != QpType::Rc || random.bool());
        request.immediate = has_immediate.then(|| random.u32(..).into());
        request.fence = random.u8(..8) == 0;
        if qp_type == QpType::Ud {
            request.destination = Some(rig.destination(side, pair));
        }
        let id = rig.nodes[side].post_send(pair, request).unwrap();
        near.words.push(new_word);
        near.sent.push(Message {
            id,
            op,
            immediate: request.immediate,
            target,
            bytes,
            status: None,
            is_received: false,
            must_succeed,
        });
        self.hear(rig);
    }

    /// Judges the completions that have come.
    pub(super) fn hear(&mut self, rig: &mut Rig) {
        for side in 0..2 {
            for (pair, done) in std::mem::take(&mut rig.nodes[side].completions) {
                match done.kind {
                    CompletionKind::Recv | CompletionKind::RecvWrite => {
                        self.judge_received(rig, pair, side, &done)
                    }
                    _ => self.judge_sent(rig, pair, side, &done),
                }
            }
        }
    }

    fn judge_sent(&mut self, rig: &Rig, pair: usize, side: usize, done: &Completion) {
        let is_reliable = rig.nodes[side].qp_type(pair) == QpType::Rc;
        let ends = self.ends(pair);
        let [lacks_own, lacks_peer_s] = [side, 1 - side].map(|side| ends[side].is_deregistered);
        let has_failed = ends[side]
            .sent
            .iter()
            .any(|earlier| earlier.status.is_some_and(|status| status != Status::Success));
        let message = ends[side].sent.iter_mut().find(|message| message.id == done.id).unwrap();
        let is_possible = match done.status {
            Status::Success => {
                !has_failed
                    && (!is_reliable
                        || message.has_landed(rig)
                            && (message.is_received || !message.takes_receive()))
            }
            _ if message.must_succeed => false,
            // A responder that refuses a request takes its own sends with it.
            Status::Flushed => has_failed || lacks_own,
            Status::RetryExceeded => is_reliable && !has_failed,
            Status::LocalProtection => lacks_own && !has_failed,
            Status::RemoteAccess => lacks_peer_s && !has_failed,
            _ => false,
        };
        assert!(is_possible, "{:?} cannot end as {done:?}", message.op);
        message.status = Some(done.status);
    }

    fn judge_received(&mut self, rig: &Rig, pair: usize, side: usize, done: &Completion) {
        let (region, _) = self.receives.remove(&(side, done.id)).unwrap();
        let qp_type = rig.nodes[side].qp_type(pair);
        if done.status == Status::Flushed {
            return assert_eq!(rig.nodes[side].state(pair), QpState::Error);
        }
        let message = if qp_type == QpType::Rc {
            let sent = &mut self.ends(pair)[1 - side].sent;
            let next = sent
                .iter()
                .position(|message| message.takes_receive() && !message.is_received)
                .expect("a message that nobody sent");
            let mut writes =
                sent[..next].iter().filter(|earlier| matches!(earlier.op, SendOp::Write(_)));
            assert!(writes.all(|write| write.has_landed(rig)), "a message overtakes a WRITE");
            &mut sent[next]
        } else {
            // One of an earlier life may still have been on its way.
            let mut sent = self.lives[pair].iter_mut().flat_map(|ends| &mut ends[1 - side].sent);
            sent.find(|message| message.immediate == done.immediate)
                .expect("a message that nobody sent")
        };
        let header = if qp_type == QpType::Ud { Grh::LEN } else { 0 };
        assert_eq!(
            (done.status, done.immediate, done.length as usize),
            (Status::Success, message.immediate, header + message.bytes.len())
        );
        let in_receive =
            || rig.nodes[side].regions()[region].bytes(header as u64, message.bytes.len());
        assert!(
            if message.op == SendOp::Send {
                in_receive() == message.bytes
            } else {
                message.has_landed(rig)
            },
            "wrong data in {done:?}"
        );
        message.is_received = true;
    }

    pub(super) fn assert_nothing_is_outstanding(&self) {
        let mut messages =
            self.lives.iter().flat_map(|lives| lives.last().unwrap()).flat_map(|end| &end.sent);
        assert!(
            messages.all(|message| message.status.is_some()),
            "it has stalled with work outstanding"
        );
    }

    /// Compares all memory. Returns how many messages have arrived.
    pub(super) fn finish(&self, rig: &Rig) -> usize {
        let lives = self.lives.iter().flatten();
        for (ends, side) in lives.clone().flat_map(|ends| [(ends, 0), (ends, 1)]) {
            let (end, peer) = (&ends[side], &ends[1 - side]);
            let mut found =
                rig.nodes[side].regions()[end.region].bytes(0, end.first_contents.len());
            let succeeded = peer
                .sent
                .iter()
                .take_while(|message| message.status == Some(Status::Success))
                .count();
            assert!(
                peer.words[succeeded..]
                    .contains(&u64::from_ne_bytes(*found.first_chunk().unwrap())),
                "an atomic has run twice, or not at all"
            );
            // A message that has failed may have landed in part. What is as it says is put back.
            for message in end.sent.iter().chain(&peer.sent) {
                if let Some((_, _, offset)) = message.target.filter(|&(node, ..)| node == side) {
                    for (at, &byte) in (offset as usize..).zip(&message.bytes) {
                        if found[at] == byte {
                            found[at] = end.first_contents[at];
                        }
                    }
                }
            }
            assert!(
                found[WORD as usize..] == end.first_contents[WORD as usize..],
                "bytes are out of place"
            );
        }
        let messages = lives.flatten().flat_map(|end| &end.sent);
        assert!(
            messages
                .clone()
                .all(|message| !message.must_succeed
                    || message.is_received == message.takes_receive()),
            "a message is lost in fair weather"
        );
        messages
            .filter(|message| {
                message.is_received
                    || !message.takes_receive() && message.status == Some(Status::Success)
            })
            .count()
    }
}
