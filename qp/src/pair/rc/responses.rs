//! The RC requester: what each ACK, NAK, READ response and atomic response means.

use std::ops::Range;

use softrnic_packet::{Credits, Kind, Nak, Syndrome};

use super::requester::Requester;
use crate::engine::Shared;
use crate::error::require;
use crate::pair::Arrival;
use crate::pair::core::Core;
use crate::pair::queues::Seq;
use crate::{DropReason, SendOp, Status};

impl Requester {
    pub(super) fn receive(
        &mut self,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let packet = arrival.packet;
        require(
            arrival.operation.has_payload() || packet.payload.is_empty(),
            DropReason::Malformed,
        )?;
        let seq = self.unacked.nearest(packet.headers.bth.psn);
        let syndrome = packet.headers.aeth.map(|aeth| aeth.syndrome);
        let is_acknowledge = arrival.operation.kind() == Kind::Acknowledge;
        // An ACK that repeats the last one acknowledges nothing, but may bring credits.
        let repeats =
            is_acknowledge && matches!(syndrome, Some(Syndrome::Ack(_))) && seq + 1 == self.unacked;
        require(
            repeats || (self.unacked..self.frontier).contains(&seq),
            DropReason::StaleResponse,
        )?;

        match (is_acknowledge, syndrome) {
            (true, Some(Syndrome::Ack(_))) => self.acknowledge(seq + 1, core, shared)?,
            (false, None | Some(Syndrome::Ack(_))) => {
                self.take_result(seq, arrival, core, shared)?
            }
            (true, Some(Syndrome::Rnr(wait))) => {
                tracing::debug!(qp = %core.qpn, psn = %seq.psn(), wait = ?wait.duration(), "RNR NAK received");
                core.count(shared, |all| &mut all.rnr_naks_received);
                self.acknowledge(seq, core, shared)?;
                if self.has_packets_in_flight() {
                    self.wait_for_receiver(wait, core, shared);
                }
            }
            (true, Some(Syndrome::Nak(nak))) => self.take_nak(seq, nak, core, shared)?,
            _ => return Err(DropReason::Malformed),
        }
        if let Some(Syndrome::Ack(credits)) = syndrome {
            self.take_credits(credits, core);
        }
        Ok(())
    }

    /// Acknowledges everything before `end`.
    ///
    /// If that passes over a READ or atomic whose response has not come, the response was lost.
    /// That is an implied NAK: go back once, and ignore the rest until it comes.
    fn acknowledge(
        &mut self,
        end: Seq,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        while self.unacked < end
            && let Some(oldest) = core.sends.oldest().filter(|wqe| !wqe.op.is_rd_atomic())
        {
            self.progress(end.min(oldest.seqs.end), core, shared);
        }
        if self.unacked >= end {
            return Ok(());
        }
        if !self.recovering && self.has_packets_in_flight() {
            tracing::debug!(qp = %core.qpn, psn = %self.unacked.psn(), "implied NAK");
            core.count(shared, |all| &mut all.implied_naks);
            self.recovering = true;
            self.retry_after_nak(core, shared);
        }
        Err(DropReason::OutOfSequence)
    }

    fn take_nak(
        &mut self,
        seq: Seq,
        nak: Nak,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        tracing::debug!(qp = %core.qpn, psn = %seq.psn(), code = ?nak, "NAK received");
        let status = match nak {
            Nak::Sequence => {
                core.count(shared, |all| &mut all.sequence_naks_received);
                self.acknowledge(seq, core, shared)?;
                // With nothing in flight we have gone back already, and this NAK is a duplicate.
                if self.has_packets_in_flight() {
                    self.retry_after_nak(core, shared);
                }
                return Ok(());
            }
            Nak::InvalidRequest => Status::RemoteInvalidRequest,
            Nak::RemoteAccess => Status::RemoteAccess,
            _ => Status::RemoteOperation,
        };
        core.count(shared, |all| &mut all.error_naks_received);
        // Only earlier requests need acknowledging: a hole in the one that failed is no matter.
        while let Some(end) = core.sends.oldest().map(|wqe| wqe.seqs.end).filter(|&end| end <= seq)
        {
            self.acknowledge(end, core, shared)?;
        }
        core.fail_send(status, shared);
        Ok(())
    }

    /// Stores one packet of READ data, or the old value from an atomic.
    fn take_result(
        &mut self,
        seq: Seq,
        arrival: &Arrival<'_>,
        core: &mut Core,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        self.acknowledge(seq, core, shared)?;
        let wqe = core.sends.oldest().ok_or(DropReason::StaleResponse)?;
        let (offset, length) = wqe.slice(&(seq..seq + 1), core.path.mtu);
        let original = arrival.packet.headers.original.map(u64::to_ne_bytes);
        let bytes = original.as_ref().map_or(arrival.packet.payload, |word| word);

        if !answers(wqe.op, &self.rd_atomic_around(wqe, seq), seq, arrival)
            || bytes.len() != length as usize
        {
            core.fail_send(Status::BadResponse, shared);
            return Err(DropReason::BadResponse);
        }
        if core.access_check(&shared.regions).scatter(core.sends.sges(wqe), offset, bytes).is_err()
        {
            core.fail_send(Status::LocalProtection, shared);
            return Err(DropReason::BadLocalBuffer);
        }
        self.progress(seq + 1, core, shared);
        Ok(())
    }

    /// Credits count from the message that the MSN names. The PSN has just told us which that is,
    /// and a peer that gets its MSN wrong then cannot stall us.
    fn take_credits(&mut self, credits: Credits, core: &Core) {
        let limit = credits.count().map(|count| core.sends.receives_completed() + u64::from(count));
        // The scale rounds down, so a smaller figure takes nothing back.
        self.receive_limit = limit.map(|limit| limit.max(self.receive_limit.unwrap_or(0)));
    }
}

/// Whether the packet has an opcode that can stand at `seq` in the answer to `request`.
fn answers(op: SendOp, request: &Range<Seq>, seq: Seq, arrival: &Arrival<'_>) -> bool {
    let position = arrival.operation.position();
    match (op, arrival.operation.kind()) {
        // After the first packet either form is right: a resumed READ may or may not start afresh.
        (SendOp::Read(_) | SendOp::AtomicWrite { .. }, Kind::ReadResponse) => {
            position.ends() == (seq + 1 == request.end)
                && (position.starts() || seq > request.start)
        }
        (SendOp::FetchAdd { .. } | SendOp::CompareSwap { .. }, Kind::AtomicAcknowledge) => true,
        _ => false,
    }
}
