//! The RC responder: which requests are executed, and which are refused with which NAK.
//!
//! What it then owes the requester is in `replies.rs`.

use std::cmp::Ordering;

use softrnic_packet::{AtomicEth, Kind, Msn, Nak, Operation, Psn, Reth, Rkey, RnrTimer, Syndrome};

use super::replies::{Answer, Replies, Standing};
use crate::engine::Shared;
use crate::error::require;
use crate::memory::CheckedRange;
use crate::outbox::Quantum;
use crate::pair::Arrival;
use crate::pair::assemble::{Assembly, check_target, receive_status};
use crate::pair::core::Core;
use crate::pair::queues::Seq;
use crate::{Access, DropReason, Event, QpState, Status};

#[derive(Default)]
pub(in crate::pair) struct Responder {
    expected: Seq,
    msn: Msn,
    assembly: Assembly,
    /// `expected` has had its one NAK, so packets ahead of it get none.
    silent: bool,
    /// The queue pair is in error by this responder's own NAK, which still has to go out.
    failed: bool,
    replies: Replies,
}

impl Responder {
    pub(super) fn new(expected: Psn) -> Self {
        Self { expected: expected.into(), ..Self::default() }
    }

    pub(super) fn receive(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let seq = self.expected.nearest(arrival.packet.headers.bth.psn);
        match seq.cmp(&self.expected) {
            Ordering::Less => self.repeat(seq, arrival, core, shared),
            Ordering::Equal => {
                self.silent = false;
                self.execute(arrival, core, shared)
                    .inspect_err(|&refusal| self.refuse(seq, refusal, core, shared))
            }
            Ordering::Greater => {
                if !self.silent {
                    self.nak(self.expected, Syndrome::Nak(Nak::Sequence));
                }
                Err(DropReason::OutOfSequence)
            }
        }
    }

    /// A duplicate is answered and never executed, and it does not move the MSN.
    fn repeat(
        &mut self,
        seq: Seq,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        match (arrival.operation.kind(), arrival.packet.headers.reth) {
            (Kind::Send | Kind::Write, _) => self.replies.owe_ack(),
            (Kind::Read, Some(reth)) => self.replies.repeat_read(seq, reth, core.path.mtu)?,
            (Kind::AtomicWrite, Some(reth)) => {
                self.replies.repeat_read(seq, Reth { length: 0, ..reth }, core.path.mtu)?
            }
            (Kind::Atomic, _) => self.replies.repeat_atomic(seq)?,
            _ => return Err(DropReason::UnmatchedDuplicate),
        }
        core.count(shared, |all| &mut all.duplicate_requests);
        Ok(())
    }

    fn execute(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let headers = &arrival.packet.headers;
        match (arrival.operation.kind(), headers.reth, headers.atomic) {
            (Kind::Send | Kind::Write, ..) => {
                self.assembly.accept(arrival, core, shared)?;
                self.expected = self.expected + 1;
                if arrival.operation.position().ends() {
                    self.msn = self.msn.next();
                }
                if headers.bth.ack_request {
                    self.replies.owe_ack();
                }
                Ok(())
            }
            (Kind::Read, Some(reth), _) => self.read(reth, arrival, core, shared),
            (Kind::Atomic, _, Some(atomic)) => self.atomic(atomic, arrival, core, shared),
            (Kind::AtomicWrite, Some(reth), _) => self.atomic_write(reth, arrival, core, shared),
            _ => Err(DropReason::NotAllowed),
        }
    }

    fn read(
        &mut self,
        reth: Reth,
        arrival: &Arrival<'_>,
        core: &Core,
        shared: &Shared,
    ) -> Result<(), DropReason> {
        self.check_fetch(arrival, core)?;
        check_target(&reth, Access::REMOTE_READ, core, shared)?;
        self.accept_fetch(Answer::Read(reth), core.path.mtu.packets(reth.length), core);
        Ok(())
    }

    fn atomic(
        &mut self,
        atomic: AtomicEth,
        arrival: &Arrival<'_>,
        core: &Core,
        shared: &Shared,
    ) -> Result<(), DropReason> {
        self.check_fetch(arrival, core)?;
        let word = word(atomic.rkey, atomic.address, Access::REMOTE_ATOMIC, core, shared)?;
        let original = word.update(&|old| match arrival.operation {
            Operation::FetchAdd => old.wrapping_add(atomic.swap_or_add),
            _ if old == atomic.compare => atomic.swap_or_add,
            _ => old,
        });
        self.accept_fetch(Answer::Atomic { original }, 1, core);
        Ok(())
    }

    /// It is answered as a READ of no bytes is.
    fn atomic_write(
        &mut self,
        reth: Reth,
        arrival: &Arrival<'_>,
        core: &Core,
        shared: &Shared,
    ) -> Result<(), DropReason> {
        self.check_fetch(arrival, core)?;
        let value = arrival.packet.payload.try_into().ok().filter(|_| reth.length == 8);
        let value = u64::from_ne_bytes(value.ok_or(DropReason::BadLength)?);
        word(reth.rkey, reth.address, Access::REMOTE_WRITE, core, shared)?.update(&|_| value);
        self.accept_fetch(Answer::Read(Reth { length: 0, ..reth }), 1, core);
        Ok(())
    }

    /// What a READ and an atomic both need.
    fn check_fetch(&self, arrival: &Arrival<'_>, core: &Core) -> Result<(), DropReason> {
        require(matches!(self.assembly, Assembly::Idle), DropReason::OpcodeOrder)?;
        require(
            arrival.packet.payload.is_empty() || arrival.operation.has_payload(),
            DropReason::BadLength,
        )?;
        require(self.replies.has_room(fetch_depth(core)), DropReason::TooManyReads)
    }

    /// It counts as a message now, not when its last response leaves (C9-148).
    fn accept_fetch(&mut self, answer: Answer, packets: u32, core: &Core) {
        let seqs = self.expected..self.expected + packets;
        (self.expected, self.msn) = (seqs.end, self.msn.next());
        self.replies.owe_answer(seqs, self.msn, answer, fetch_depth(core));
    }

    /// Sends the NAK that `refusal` earns, and tells the local program if that ends the connection.
    fn refuse(&mut self, seq: Seq, refusal: DropReason, core: &mut Core, shared: &mut Shared) {
        use DropReason::{BadKey, Misaligned, NoRights, OutOfRange, TooManyReads, WrongDomain};
        let (nak, event) = match refusal {
            DropReason::NoReceive => {
                let wait = core.attributes.min_rnr_timer.and_then(RnrTimer::from_code);
                return self.nak(seq, Syndrome::Rnr(wait.unwrap_or_default()));
            }
            BadKey | WrongDomain | NoRights | OutOfRange => {
                (Nak::RemoteAccess, Event::AccessError(core.qpn))
            }
            Misaligned | TooManyReads => (Nak::InvalidRequest, Event::AccessError(core.qpn)),
            DropReason::BadLocalBuffer => (Nak::RemoteOperation, Event::RequestError(core.qpn)),
            _ => (Nak::InvalidRequest, Event::RequestError(core.qpn)),
        };
        self.nak(seq, Syndrome::Nak(nak));
        self.failed = true;

        // A receive that is involved carries the news. Without one, it takes an event.
        let interrupted = nak == Nak::InvalidRequest && self.assembly.holds_receive();
        match receive_status(refusal).or(interrupted.then_some(Status::RemoteInvalidRequest)) {
            Some(status) => core.fail_recv(status, shared),
            None => {
                shared.events.push_back(event);
                core.enter_error(shared);
            }
        }
    }

    fn nak(&mut self, seq: Seq, syndrome: Syndrome) {
        self.silent = true;
        self.replies.owe_nak(seq, syndrome, self.msn);
    }

    /// READ data keeps to the queue pair's rate, and what is behind it waits too.
    pub(super) fn has_packets(&self, core: &Core, shared: &Shared) -> bool {
        self.owes_packets(core)
            && (core.throttle.is_open(shared.now) || !self.replies.has_answers())
    }

    /// Whether an ACK or NAK is owed, with no READ or atomic response before it.
    pub(in crate::pair) fn owes_only_ack(&self, core: &Core) -> bool {
        self.owes_packets(core) && !self.replies.has_answers()
    }

    pub(super) fn owes_packets(&self, core: &Core) -> bool {
        self.replies.has_packets() && (self.failed || core.state() != QpState::Error)
    }

    pub(in crate::pair) fn transmit(
        &mut self,
        quantum: &mut Quantum<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) {
        while self.has_packets(core, shared) && quantum.has_room() {
            let standing = Standing {
                newest: self.expected.previous(),
                msn: self.msn,
                receives: core.init.srq.is_none().then(|| {
                    core.receives.len().saturating_sub(self.assembly.holds_receive().into())
                }),
            };
            if let Err((seq, refusal)) = self.replies.send_next(standing, quantum, core, shared) {
                core.count_drop(refusal, shared);
                self.refuse(seq, refusal, core, shared);
            }
        }
    }
}

/// The eight aligned bytes that an atomic acts on.
fn word<'a>(
    rkey: Rkey,
    address: u64,
    right: Access,
    core: &Core,
    shared: &'a Shared,
) -> Result<CheckedRange<'a>, DropReason> {
    core.allow(right)?;
    require(address.is_multiple_of(8), DropReason::Misaligned)?;
    core.access_check(&shared.regions).remote(rkey, address, 8, right)
}

fn fetch_depth(core: &Core) -> usize {
    core.attributes.max_dest_rd_atomic.unwrap_or_default().into()
}
