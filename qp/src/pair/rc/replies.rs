//! The RC responder: what it owes the requester, and sending that in PSN order.
//!
//! An ACK is only a flag until it is sent, so however many requests come in one batch, they draw
//! one ACK. READ data is not copied until it is sent either.

use std::collections::VecDeque;
use std::ops::Range;

use softrnic_packet::{
    Aeth, Credits, Extension, Headers, Msn, Mtu, Nak, Operation, Position, Reth, Syndrome,
};

use crate::engine::Shared;
use crate::error::require;
use crate::outbox::Quantum;
use crate::pair::core::Core;
use crate::pair::queues::Seq;
use crate::{Access, Counters, DropReason, ResumedRead};

#[derive(Default)]
pub(super) struct Replies {
    /// The newest READs and atomics, oldest first. They are kept for duplicates.
    rd_atomics: VecDeque<RdAtomic>,
    /// The index of the oldest READ or atomic with responses to send.
    unsent: usize,
    nak: Option<(Seq, Aeth)>,
    ack: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Read(Reth),
    Atomic { original: u64 },
}

struct RdAtomic {
    seqs: Range<Seq>,
    msn: Msn,
    answer: Answer,
    pending: Option<Pending>,
    /// Its last response has left at least once, so the requester may be done with it.
    answered: bool,
}

/// What is left of one pass over the responses to a READ or atomic.
#[derive(Clone, Copy)]
struct Pending {
    start: Seq,
    next: Seq,
    rest: Answer,
}

/// Where the responder stands at the moment of sending.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    pub(super) newest: Seq,
    pub(super) msn: Msn,
    /// A shared queue gives no credits, since others may take its receives.
    pub(super) receives: Option<usize>,
}

impl Standing {
    fn ack(self, msn: Msn) -> Option<Aeth> {
        let credits =
            self.receives.map_or(Credits::UNKNOWN, |count| Credits::at_most(count as u32));
        Some(Aeth { syndrome: Syndrome::Ack(credits), msn })
    }
}

impl Pending {
    fn new(start: Seq, rest: Answer) -> Option<Self> {
        Some(Self { start, next: start, rest })
    }
}

impl Replies {
    pub(super) fn has_packets(&self) -> bool {
        self.ack || self.nak.is_some() || self.has_answers()
    }

    pub(super) fn has_answers(&self) -> bool {
        self.unsent < self.rd_atomics.len()
    }

    pub(super) fn owe_ack(&mut self) {
        self.ack = true;
    }

    /// A NAK acknowledges all before it, so it stands in for an ACK that is owed.
    pub(super) fn owe_nak(&mut self, seq: Seq, syndrome: Syndrome, msn: Msn) {
        self.nak = Some((seq, Aeth { syndrome, msn }));
        self.ack = false;
    }

    /// Whether one more READ or atomic fits, if need be in the place of one that has been answered.
    pub(super) fn has_room(&self, depth: usize) -> bool {
        // In SQD the depth may have been lowered, so several may have to go.
        let to_forget = (self.rd_atomics.len() + 1).saturating_sub(depth);
        depth > 0 && self.rd_atomics.iter().take(to_forget).all(|oldest| oldest.answered)
    }

    /// A response also stands in for an ACK that is owed.
    pub(super) fn owe_answer(&mut self, seqs: Range<Seq>, msn: Msn, answer: Answer, depth: usize) {
        while self.rd_atomics.len() >= depth.max(1) {
            self.rd_atomics.pop_front();
            self.unsent = self.unsent.saturating_sub(1);
        }
        let pending = Pending::new(seqs.start, answer);
        self.rd_atomics.push_back(RdAtomic { seqs, msn, answer, pending, answered: false });
        self.skip_sent();
        self.ack = false;
    }

    /// A repeated READ reads memory again, and must lie within a READ that is remembered.
    pub(super) fn repeat_read(
        &mut self,
        seq: Seq,
        asked: Reth,
        mtu: Mtu,
    ) -> Result<(), DropReason> {
        self.repeat(seq, |rd_atomic| {
            let Answer::Read(whole) = rd_atomic.answer else { return None };
            let offset = seq.since(rd_atomic.seqs.start) * mtu.bytes();
            let within = asked.rkey == whole.rkey
                && asked.address == whole.address.wrapping_add(offset.into())
                && asked.length <= whole.length - offset;
            within.then_some(Answer::Read(asked))
        })
    }

    /// A repeated atomic gets the saved answer.
    pub(super) fn repeat_atomic(&mut self, seq: Seq) -> Result<(), DropReason> {
        self.repeat(seq, |rd_atomic| {
            matches!(rd_atomic.answer, Answer::Atomic { .. }).then_some(rd_atomic.answer)
        })
    }

    fn repeat(
        &mut self,
        seq: Seq,
        answer: impl FnOnce(&RdAtomic) -> Option<Answer>,
    ) -> Result<(), DropReason> {
        let index = self.rd_atomics.partition_point(|rd_atomic| rd_atomic.seqs.end <= seq);
        let rd_atomic = self.rd_atomics.get_mut(index).ok_or(DropReason::UnmatchedDuplicate)?;
        require(rd_atomic.seqs.start <= seq, DropReason::UnmatchedDuplicate)?;
        rd_atomic.pending =
            Pending::new(seq, answer(rd_atomic).ok_or(DropReason::UnmatchedDuplicate)?);
        self.unsent = self.unsent.min(index);
        Ok(())
    }

    fn skip_sent(&mut self) {
        while self.rd_atomics.get(self.unsent).is_some_and(|rd_atomic| rd_atomic.pending.is_none())
        {
            self.unsent += 1;
        }
    }

    /// Sends the reply with the lowest PSN. It fails if a READ's region has gone.
    pub(super) fn send_next(
        &mut self,
        standing: Standing,
        quantum: &mut Quantum<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), (Seq, DropReason)> {
        let before_nak =
            |rd_atomic: &&mut RdAtomic| self.nak.is_none_or(|(seq, _)| rd_atomic.seqs.start < seq);
        if let Some(rd_atomic) = self.rd_atomics.get_mut(self.unsent).filter(before_nak) {
            let sent = rd_atomic.send_next(standing, quantum, core, shared);
            match sent {
                Ok(()) => core.charge(quantum, shared),
                Err(_) => self.rd_atomics.truncate(self.unsent),
            }
            self.skip_sent();
            return sent;
        }
        let (seq, aeth) = match self.nak.take() {
            Some((seq, aeth)) => {
                tracing::debug!(qp = %core.qpn, psn = %seq.psn(), code = ?aeth.syndrome, "NAK sent");
                core.count(shared, nak_counter(aeth.syndrome));
                (seq, Some(aeth))
            }
            None => {
                self.ack = false;
                (standing.newest, standing.ack(standing.msn))
            }
        };
        let mut headers = core.headers(Operation::Acknowledge, seq);
        headers.aeth = aeth;
        quantum.send_headers(&core.path.route, &mut headers);
        Ok(())
    }
}

impl RdAtomic {
    fn send_next(
        &mut self,
        standing: Standing,
        quantum: &mut Quantum<'_>,
        core: &Core,
        shared: &Shared,
    ) -> Result<(), (Seq, DropReason)> {
        let Some(Pending { start, next, rest }) = self.pending.take() else { return Ok(()) };
        let headers = |operation| {
            let mut headers = core.headers(operation, next);
            headers.aeth =
                standing.ack(self.msn).filter(|_| headers.bth.opcode.carries(Extension::Aeth));
            headers
        };
        match rest {
            Answer::Atomic { original } => {
                let mut headers = headers(Operation::AtomicAcknowledge);
                headers.original = Some(original);
                quantum.send_headers(&core.path.route, &mut headers);
            }
            Answer::Read(rest) => {
                let opens = match shared.config.resumed_read {
                    ResumedRead::Restart => start,
                    ResumedRead::Continue => self.seqs.start,
                };
                let position = Position::new(next == opens, rest.length <= core.path.mtu.bytes());
                let rest = send_data(headers(read_response(position)), rest, quantum, core, shared)
                    .map_err(|refusal| (next, refusal))?;
                self.pending =
                    rest.map(|rest| Pending { start, next: next + 1, rest: Answer::Read(rest) });
            }
        }
        self.answered |= self.pending.is_none();
        Ok(())
    }
}

/// Sends the first packet's worth of `range`, and returns what is left of it.
fn send_data(
    mut headers: Headers,
    range: Reth,
    quantum: &mut Quantum<'_>,
    core: &Core,
    shared: &Shared,
) -> Result<Option<Reth>, DropReason> {
    let length = range.length.min(core.path.mtu.bytes());
    quantum.send(&core.path.route, &mut headers, length as usize, |payload| {
        if payload.is_empty() {
            return Ok(None);
        }
        let access_check = core.access_check(&shared.regions);
        Ok(access_check
            .remote(range.rkey, range.address, payload.len(), Access::REMOTE_READ)?
            .provide(payload, 0))
    })?;
    let address = range.address.wrapping_add(length.into());
    Ok((length < range.length).then(|| Reth { address, length: range.length - length, ..range }))
}

fn read_response(position: Position) -> Operation {
    match position {
        Position::First => Operation::ReadResponseFirst,
        Position::Middle => Operation::ReadResponseMiddle,
        Position::Last => Operation::ReadResponseLast,
        Position::Only => Operation::ReadResponseOnly,
    }
}

fn nak_counter(syndrome: Syndrome) -> fn(&mut Counters) -> &mut u64 {
    match syndrome {
        Syndrome::Rnr(_) => |all| &mut all.rnr_naks_sent,
        Syndrome::Nak(Nak::Sequence) => |all| &mut all.sequence_naks_sent,
        _ => |all| &mut all.error_naks_sent,
    }
}
