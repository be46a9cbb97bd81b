//! What memory and messages should be, worked out with no knowledge of packets.
//!
//! Each request has a slot of its own at both ends, so what a slot may hold never depends on order.
//! The atomics of one direction share a word, where one that ran twice shows in all that follow.

use std::collections::HashMap;

use fastrand::Rng;
use softrnic_packet::{Grh, Immediate, Mtu};
use softrnic_qp::{
    Access, Completion, CompletionKind, Destination, QpType, SendOp, SendRequest, Status,
};

use crate::rig::{QKEY, Rig};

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
        let (node, length) = (&mut rig.nodes[side], self.longest() + Grh::LEN as u32);
        let region =
            node.register(0, 0x1000, &vec![0; length as usize], Access::LOCAL_WRITE).unwrap();
        let halves = [(0, 100), (100, length - 100)]
            .map(|(offset, length)| node.regions()[region].sge(offset, length));
        self.receives.extend(node.post_recv(pair, &halves).map(|id| ((side, id), (region, pair))));
    }

    /// Enough that no message lacks one, even if all go through the shared queue.
    pub(super) fn keep_receives_posted(&mut self, rig: &mut Rig) {
        for (pair, side) in (0..self.lives.len()).flat_map(|pair| [(pair, 0), (pair, 1)]) {
            let posted = self
                .receives
                .iter()
                .filter(|&(&(at, _), &(_, own))| (at, own) == (side, pair))
                .count();
            if rig.nodes[side].state(pair) != softrnic_qp::QpState::Error {
                (posted..RECEIVES_AHEAD).for_each(|_| self.offer_receive(rig, pair, side));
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
        let (qp_type, must_succeed, stride) =
            (rig.nodes[side].qp_type(pair), self.demands_success, u64::from(self.longest()));
        let (length, [near, far]) = (
            self.length(qp_type, random) as usize,
            self.ends(pair).get_disjoint_mut([side, 1 - side]).unwrap(),
        );
        if near.sent.len() == SLOTS - if must_succeed { 0 } else { SPARE_SLOTS } {
            return;
        }
        let (offset, theirs) = (
            WORD + (side * SLOTS + near.sent.len()) as u64 * stride,
            &rig.nodes[1 - side].regions()[far.region],
        );
        let [(outward, own), (inward, fetched)] =
            [(1 - side, far.region, &*near), (side, near.region, &*far)].map(
                |(node, region, source)| {
                    (
                        Some((node, region, offset)),
                        source.first_contents[offset as usize..][..length].to_vec(),
                    )
                },
            );
        let (word, operand, remote) =
            (near.words[near.words.len() - 1], random.u64(..), theirs.remote(0));
        let (old, choices) = (
            word.to_ne_bytes().to_vec(),
            match qp_type {
                QpType::Rc => 10,
                QpType::Uc => 4,
                _ => 2,
            },
        );
        let (op, target, bytes, new) = match random.u8(..choices) {
            0 | 1 => (SendOp::Send, None, own, word),
            2 | 3 => (SendOp::Write(theirs.remote(offset)), outward, own, word),
            4 | 5 => (SendOp::Read(theirs.remote(offset)), inward, fetched, word),
            6 => {
                (SendOp::FetchAdd { remote, add: operand }, inward, old, word.wrapping_add(operand))
            }
            7 => {
                (SendOp::CompareSwap { remote, compare: word, swap: operand }, inward, old, operand)
            }
            8 => (SendOp::CompareSwap { remote, compare: !word, swap: operand }, inward, old, word),
            _ => (
                SendOp::AtomicWrite { remote, value: operand.to_ne_bytes() },
                None,
                Vec::new(),
                operand,
            ),
        };
        let (cut, ours) =
            (random.u32(..=bytes.len() as u32), &rig.nodes[side].regions()[near.region]);
        let sges =
            [ours.sge(offset, cut), ours.sge(offset + u64::from(cut), bytes.len() as u32 - cut)];
        let mut request = SendRequest::new(op, &sges);
        // Without ACKs, only its immediate data tells that a WRITE has arrived.
        let has_immediate = matches!(op, SendOp::Send | SendOp::Write(_))
            && (qp_type != QpType::Rc || random.bool());
        (request.immediate, request.fence) =
            (has_immediate.then(|| random.u32(..).into()), random.u8(..8) == 0);
        if qp_type == QpType::Ud {
            let (gid, qpn) = (rig.nodes[1 - side].gid, rig.nodes[1 - side].qpn(pair));
            request.destination =
                Some(Destination { ah: rig.nodes[side].create_ah(pair, gid), qpn, qkey: QKEY });
        }
        let id = rig.nodes[side].post_send(pair, request).unwrap();
        near.words.push(new);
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
        let (is_reliable, ends) = (rig.nodes[side].qp_type(pair) == QpType::Rc, self.ends(pair));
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
        let ((region, _), qp_type) =
            (self.receives.remove(&(side, done.id)).unwrap(), rig.nodes[side].qp_type(pair));
        if done.status == Status::Flushed {
            return assert_eq!(rig.nodes[side].state(pair), softrnic_qp::QpState::Error);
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
                    let places = (offset as usize..).zip(&message.bytes);
                    places.for_each(|(at, &byte)| {
                        found[at] =
                            if found[at] == byte { end.first_contents[at] } else { found[at] }
                    });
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
