//! One engine. Every call to it goes through here, and past the oracles.

use softrnic_packet::{Gid, Kind, Mtu, Network, Packet, Psn, Qkey, Qpn, Rkey};
use softrnic_qp::{
    Access, AhId, Completion, CompletionKind, Config, CqId, DomainId, Engine, Error,
    MAX_PACKET_LEN, Outbox, QpAttributes, QpInit, QpState, QpType, RecvRequest, Route, SendOp,
    SendRequest, Sge, SrqAttributes, SrqId, Status, Time, WindowType,
};

use super::ledger::Ledger;
use super::memory_oracle::{Binding, Holder, MemoryOracle, Region, Responder};

pub(crate) const QKEY: Qkey = Qkey(0x1111);

/// What both ends of a connection are set up with. Each number is taken modulo its range.
#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
pub(crate) struct Terms {
    /// The bits of [`Access`] that the peer does not get.
    pub(crate) withheld: u8,
    pub(crate) rd_atomic: u8,
    pub(crate) timeout: u8,
    pub(crate) retry_cnt: u8,
    pub(crate) rnr_retry: u8,
}

struct Pair {
    qpn: Qpn,
    init: QpInit,
    domain: usize,
    access: Access,
    sends: Ledger,
    receives: Ledger,
}

pub(crate) struct Node {
    pub(crate) engine: Engine,
    pub(crate) gid: Gid,
    domains: [DomainId; 2],
    /// Those that the caller has not taken yet, each with its queue pair.
    pub(crate) completions: Vec<(usize, Completion)>,
    mtu: Mtu,
    cq: CqId,
    /// It is of the first domain.
    srq: SrqId,
    srq_receives: Ledger,
    pairs: Vec<Pair>,
    memory_oracle: MemoryOracle,
    /// Each local invalidate that is outstanding, with its key.
    invalidations: Vec<(u64, Rkey)>,
    of_type_two: Vec<Rkey>,
    /// Each reset of a queue pair on the shared queue may discard one of its receives.
    srq_resets: usize,
    last_id: u64,
}

impl Node {
    pub(super) fn new(config: Config) -> Self {
        let Config { gid, mtu, .. } = config;
        let mut engine = Engine::new(config);
        let domains = [(); 2].map(|()| engine.create_domain().unwrap());
        let cq = engine.create_cq(1 << 16).unwrap();
        let mut shared = SrqAttributes::new(128);
        shared.max_sge = 4;
        let srq = engine.create_srq(domains[0], shared).unwrap();
        Self {
            engine,
            gid,
            domains,
            completions: Vec::new(),
            mtu,
            cq,
            srq,
            srq_receives: Ledger::default(),
            pairs: Vec::new(),
            memory_oracle: MemoryOracle::default(),
            invalidations: Vec::new(),
            of_type_two: Vec::new(),
            srq_resets: 0,
            last_id: 0,
        }
    }

    pub(crate) fn create_pair(&mut self, qp_type: QpType, domain: usize, has_srq: bool) {
        let mut init = QpInit::new(qp_type, self.domains[domain], self.cq, self.cq);
        init.srq = has_srq.then_some(self.srq);
        let qpn = self.engine.create_qp(init).unwrap();
        self.pairs.push(Pair {
            qpn,
            init,
            domain,
            access: Access::default(),
            sends: Ledger::default(),
            receives: Ledger::default(),
        });
    }

    pub(crate) fn qpn(&self, pair: usize) -> Qpn {
        self.pairs[pair].qpn
    }

    pub(crate) fn qp_type(&self, pair: usize) -> QpType {
        self.pairs[pair].init.qp_type
    }

    pub(crate) fn state(&self, pair: usize) -> QpState {
        self.engine.query_qp(self.qpn(pair)).unwrap().state
    }

    pub(super) fn create_ah(&mut self, pair: usize, to: Gid) -> AhId {
        self.engine.create_ah(self.pairs[pair].init.domain, Route::to(to)).unwrap()
    }

    pub(crate) fn create_window(&mut self, kind: WindowType) -> Rkey {
        let rkey = self.engine.create_window(self.domains[0], kind).unwrap();
        if kind == WindowType::Two {
            self.of_type_two.push(rkey);
        }
        rkey
    }

    pub(crate) fn regions(&self) -> &[Region] {
        &self.memory_oracle.regions
    }

    /// Returns its index.
    pub(crate) fn register(
        &mut self,
        domain: usize,
        address: u64,
        contents: &[u8],
        access: Access,
    ) -> Result<usize, Error> {
        let ram = self.memory_oracle.ram(contents);
        let keys =
            self.engine.register(self.domains[domain], address, Box::new(ram.clone()), access)?;
        self.memory_oracle.regions.push(Region {
            keys,
            address,
            length: contents.len() as u64,
            domain,
            access,
            is_registered: true,
            ram,
        });
        Ok(self.memory_oracle.regions.len() - 1)
    }

    pub(crate) fn deregister(&mut self, region: usize) {
        let region = &mut self.memory_oracle.regions[region];
        self.engine.unbind_windows(region.keys.lkey);
        assert_eq!(
            self.engine.deregister(region.keys.lkey).is_ok(),
            std::mem::take(&mut region.is_registered)
        );
    }

    pub(crate) fn modify(&mut self, index: usize, change: &QpAttributes) -> Result<(), Error> {
        let pair = &mut self.pairs[index];
        let was_reset = self.engine.query_qp(pair.qpn)?.state == QpState::Reset;
        self.engine.modify_qp(pair.qpn, change)?;
        pair.access = change.access.unwrap_or(pair.access);
        if change.state == QpState::Reset {
            let discarded = [pair.sends.discard(), pair.receives.discard()].concat();
            discarded.into_iter().for_each(|id| self.memory_oracle.revoke(Holder::Work(id)));
            self.memory_oracle.forget(index);
            self.srq_resets += usize::from(pair.init.srq.is_some() && !was_reset);
        }
        self.settle(|_| false);
        Ok(())
    }

    pub(super) fn connect(&mut self, pair: usize, (peer, qpn): (Gid, Qpn), psn: Psn, terms: Terms) {
        let Terms { withheld, rd_atomic, timeout, retry_cnt, rnr_retry } = terms;
        let access = Access::from_bits_truncate((!withheld).into());
        let rd_atomic = 1 + rd_atomic % 8;
        let [reset, init, rtr, rts] =
            [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts].map(QpAttributes::new);
        let init = init.pkey_index(0);
        let rts = rts.sq_psn(psn);
        let connected = rtr.route(Route::to(peer)).path_mtu(self.mtu).dest_qpn(qpn).rq_psn(psn);
        let moves = match self.qp_type(pair) {
            QpType::Ud => [reset, init.qkey(QKEY), rtr, rts],
            QpType::Uc => [reset, init.access(access), connected, rts],
            _ => [
                reset,
                init.access(access),
                connected.max_dest_rd_atomic(rd_atomic).min_rnr_timer(12),
                rts.max_rd_atomic(rd_atomic)
                    .timeout(8 + timeout % 4)
                    .retry_cnt(retry_cnt % 8)
                    .rnr_retry(rnr_retry % 8),
            ],
        };
        for step in &moves {
            self.modify(pair, step).unwrap();
        }
    }

    /// Returns the request's ID.
    pub(crate) fn post_send(
        &mut self,
        index: usize,
        request: SendRequest<'_>,
    ) -> Result<u64, Error> {
        self.last_id += 1;
        let id = self.last_id;
        let pair = &mut self.pairs[index];
        self.engine.post_send(pair.qpn, &request.id(id))?;
        pair.sends.post(id, request.signaled);
        match request.op {
            SendOp::Bind(bind) => {
                let owner = self
                    .of_type_two
                    .iter()
                    .any(|&key| is_same_window(key, bind.rkey))
                    .then_some(index);
                self.memory_oracle.bindings.push(Binding {
                    bind,
                    domain: pair.domain,
                    work: id,
                    owner,
                });
            }
            SendOp::Invalidate(rkey) => self.invalidations.push((id, rkey)),
            op => self.memory_oracle.grant_buffers(
                id,
                request.data.sges(),
                pair.domain,
                !matches!(op, SendOp::Send | SendOp::Write(_)),
            ),
        }
        self.settle(|_| false);
        Ok(id)
    }

    /// To the shared queue, if the queue pair has that.
    pub(crate) fn post_recv(&mut self, index: usize, sges: &[Sge]) -> Result<u64, Error> {
        self.last_id += 1;
        let id = self.last_id;
        let pair = &mut self.pairs[index];
        let request = RecvRequest::new(sges).id(id);
        let (ledger, domain) = match pair.init.srq {
            Some(srq) => {
                self.engine.post_srq_recv(srq, &request)?;
                (&mut self.srq_receives, 0)
            }
            None => {
                self.engine.post_recv(pair.qpn, &request)?;
                (&mut pair.receives, pair.domain)
            }
        };
        ledger.post(id, true);
        self.memory_oracle.grant_buffers(id, sges, domain, true);
        self.settle(|_| false);
        Ok(id)
    }

    fn responder(&self, index: usize) -> Responder {
        let Pair { qpn, domain, access, .. } = self.pairs[index];
        let mtu = self.engine.query_qp(qpn).unwrap().path_mtu.unwrap_or(self.mtu).bytes();
        Responder { pair: index, domain, allowed: access, mtu }
    }

    /// A packet may use only its request's key, and its own queue pair's buffers.
    pub(super) fn receive(&mut self, now: Time, network: &Network, bytes: &[u8]) {
        let packet = Packet::parse(bytes).ok();
        let index = packet.and_then(|packet| {
            self.pairs.iter().position(|pair| pair.qpn == packet.headers.bth.dest_qp)
        });
        if let (Some(index), Some(packet)) = (index, packet)
            && !is_read_response(&packet)
        {
            self.memory_oracle.grant_packet(&packet, self.responder(index));
        }
        self.engine.handle_packet(now, network, bytes);
        let is_its = |holder, pair: &Pair| match holder {
            Holder::Packets => true,
            Holder::Work(id) => {
                pair.sends.has(id)
                    || pair.receives.has(id)
                    || pair.init.srq.is_some() && self.srq_receives.has(id)
            }
        };
        self.memory_oracle
            .audit(|holder| index.is_some_and(|index| is_its(holder, &self.pairs[index])));
        self.settle(|_| false);
    }

    pub(super) fn transmit(&mut self, now: Time, most: usize) -> Vec<(Route, Vec<u8>)> {
        let mut outbox = Collector { room: [0xdd; _], packets: Vec::new(), most };
        self.engine.poll_transmit(now, &mut outbox);
        let sent = outbox.packets;
        for packet in
            sent.iter().flat_map(|(_, bytes)| Packet::parse(bytes)).filter(is_read_response)
        {
            let has_sent = |&index: &usize| {
                self.engine.query_qp(self.qpn(index)).unwrap().dest_qpn
                    == Some(packet.headers.bth.dest_qp)
            };
            let senders = Vec::from_iter(
                (0..self.pairs.len()).filter(has_sent).map(|index| self.responder(index)),
            );
            senders.into_iter().for_each(|sender| self.memory_oracle.grant_packet(&packet, sender));
        }
        self.settle(|_| true);
        sent
    }

    pub(super) fn run_timers(&mut self, now: Time) {
        self.engine.handle_timeout(now);
        assert!(self.engine.next_deadline().is_none_or(|due| due > now), "a timer stays due");
        self.settle(|_| false);
    }

    fn settle(&mut self, may: impl Fn(Holder) -> bool) {
        self.memory_oracle.audit(may);
        while self.engine.poll_event().is_some() {}
        let mut completions = Vec::new();
        self.engine.poll_cq(self.cq, &mut completions, usize::MAX).unwrap();
        completions.into_iter().for_each(|done| self.book(done));
    }

    fn book(&mut self, done: Completion) {
        let index = self.pairs.iter().position(|pair| pair.qpn == done.qpn).unwrap();
        let pair = &mut self.pairs[index];
        let ended = match done.kind {
            CompletionKind::Recv | CompletionKind::RecvWrite if pair.init.srq.is_some() => {
                self.srq_receives.complete_any(&done)
            }
            CompletionKind::Recv | CompletionKind::RecvWrite => pair.receives.complete(&done),
            _ => pair.sends.complete(&done),
        };
        ended.into_iter().for_each(|id| self.memory_oracle.revoke(Holder::Work(id)));
        self.follow_windows(&done);
        self.completions.push((index, done));
    }

    /// A window's bindings end when it is invalidated, from either side, or bound again.
    fn follow_windows(&mut self, done: &Completion) {
        let invalidated =
            self.invalidations.iter().find(|&&(id, _)| id == done.id).map(|&(_, key)| key);
        let bound = self
            .memory_oracle
            .bindings
            .iter()
            .find(|binding| binding.work == done.id)
            .map(|binding| binding.bind.rkey);
        let has_succeeded = done.status == Status::Success;
        let changed = if has_succeeded { invalidated.or(bound).or(done.invalidated) } else { None };
        // One that is still posted may have run since, in the same call.
        let is_posted = |id| self.pairs.iter().any(|pair| pair.sends.has(id));
        self.memory_oracle.bindings.retain(|&Binding { bind, work, .. }| {
            if work == done.id {
                has_succeeded
            } else {
                is_posted(work) || changed.is_none_or(|key| !is_same_window(key, bind.rkey))
            }
        });
    }

    /// Flushes every queue pair, after which nothing may be outstanding.
    pub(super) fn finish(&mut self) {
        for index in 0..self.pairs.len() {
            self.modify(index, &QpAttributes::new(QpState::Error)).unwrap();
            self.pairs[index].sends.assert_flushed();
            self.pairs[index].receives.assert_flushed();
        }
        assert!(
            self.srq_receives.passed_over() <= self.srq_resets,
            "a receive of the shared queue is lost"
        );
        self.memory_oracle.check_guards();
    }
}

fn is_same_window(one: Rkey, other: Rkey) -> bool {
    one.0 >> 8 == other.0 >> 8
}

fn is_read_response(packet: &Packet<'_>) -> bool {
    packet
        .headers
        .bth
        .opcode
        .split()
        .is_some_and(|(_, operation)| operation.kind() == Kind::ReadResponse)
}

struct Collector {
    room: [u8; MAX_PACKET_LEN],
    packets: Vec<(Route, Vec<u8>)>,
    most: usize,
}

impl Outbox for Collector {
    fn room(&mut self) -> Option<&mut [u8; MAX_PACKET_LEN]> {
        (self.packets.len() < self.most).then_some(&mut self.room)
    }

    fn commit(&mut self, route: &Route, length: usize) {
        self.packets.push((*route, self.room[..length].into()));
    }
}
