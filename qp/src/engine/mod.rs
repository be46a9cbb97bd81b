//! The engine: one device's objects, and the verbs that make and use them.

mod numbers;
mod schedule;
mod table;
mod traffic;

use std::collections::VecDeque;

use softrnic_packet::{Gid, Qpn};

use self::numbers::QueuePairs;
use self::schedule::Schedule;
use self::table::Table;
use crate::cq::CompletionQueue;
use crate::error::{require, within};
use crate::memory::Regions;
use crate::pair::QueuePair;
use crate::window::Windows;
use crate::{
    Access, AhId, Completion, Config, Counters, CqId, DomainId, Error, Event, Keys, Lkey, Memory,
    Notify, QpAttributes, QpInit, RecvRequest, Route, SendRequest, limits,
};

/// One RoCE device's transport.
pub struct Engine {
    shared: Shared,
    pairs: QueuePairs,
    schedule: Schedule,
    domains: Table<()>,
    address_handles: Table<(DomainId, Route)>,
    random: fastrand::Rng,
}

/// What every queue pair of a device works with.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) regions: Regions,
    pub(crate) counters: Counters,
    pub(crate) events: VecDeque<Event>,
    pub(crate) windows: Windows,
    cqs: Table<CompletionQueue>,
    completions: u64,
}

impl Shared {
    /// Returns whether the completion found room.
    pub(crate) fn complete(&mut self, id: CqId, completion: Completion, solicited: bool) -> bool {
        let cq = self.cqs.get_mut(id.0).expect("a queue pair holds its completion queues");
        self.events.extend(cq.push(id, completion, solicited));
        self.completions += 1;
        !cq.has_overrun()
    }
}

impl Engine {
    /// A device with no objects yet.
    pub fn new(config: Config) -> Self {
        let mut random = fastrand::Rng::with_seed(config.seed);
        Self {
            pairs: QueuePairs::new(&mut random),
            schedule: Schedule::default(),
            domains: Table::new("protection domain", "protection domains", &mut random),
            address_handles: Table::new("address handle", "address handles", &mut random),
            shared: Shared {
                windows: Windows::new(config.window_bytes),
                config,
                regions: Regions::default(),
                counters: Counters::default(),
                events: VecDeque::new(),
                completions: 0,
                cqs: Table::new("completion queue", "completion queues", &mut random),
            },
            random,
        }
    }

    /// The totals so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The oldest event not yet taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    /// `ibv_alloc_pd`.
    pub fn create_domain(&mut self) -> Result<DomainId, Error> {
        self.domains.insert(()).map(DomainId)
    }

    /// `ibv_dealloc_pd`.
    pub fn destroy_domain(&mut self, domain: DomainId) -> Result<(), Error> {
        self.domains.remove(domain.0)
    }

    /// `ibv_reg_mr`: work requests and peers will know the first byte of `memory` as `address`.
    pub fn register(
        &mut self,
        domain: DomainId,
        address: u64,
        memory: Box<dyn Memory>,
        access: Access,
    ) -> Result<Keys, Error> {
        self.domains.get_mut(domain.0)?;
        let keys =
            self.shared.regions.register(domain, address, memory, access, &mut self.random)?;
        self.domains.hold(domain.0);
        Ok(keys)
    }

    /// `ibv_dereg_mr`. Work that still needs the region fails when it next touches it.
    pub fn deregister(&mut self, lkey: Lkey) -> Result<(), Error> {
        let domain = self.shared.regions.deregister(lkey)?;
        self.domains.release(domain.0);
        Ok(())
    }

    /// `ibv_create_ah`.
    pub fn create_ah(&mut self, domain: DomainId, route: Route) -> Result<AhId, Error> {
        self.domains.get_mut(domain.0)?;
        route.check(self.shared.config.gid)?;
        let id = self.address_handles.insert((domain, route))?;
        self.domains.hold(domain.0);
        Ok(AhId(id))
    }

    /// `ibv_destroy_ah`. Datagrams already posted keep their route.
    pub fn destroy_ah(&mut self, ah: AhId) -> Result<(), Error> {
        let (domain, _) = self.address_handles.remove(ah.0)?;
        self.domains.release(domain.0);
        Ok(())
    }

    /// `ibv_create_cq`.
    pub fn create_cq(&mut self, depth: u32) -> Result<CqId, Error> {
        within("the completion queue's depth", depth, 1..=limits::CQ_DEPTH)?;
        self.shared.cqs.insert(CompletionQueue::new(depth)).map(CqId)
    }

    /// `ibv_destroy_cq`.
    pub fn destroy_cq(&mut self, cq: CqId) -> Result<(), Error> {
        self.shared.cqs.remove(cq.0).map(drop)
    }

    /// `ibv_poll_cq`: appends up to `most` completions, and returns how many.
    pub fn poll_cq(
        &mut self,
        cq: CqId,
        into: &mut Vec<Completion>,
        most: usize,
    ) -> Result<usize, Error> {
        self.shared.cqs.get_mut(cq.0)?.poll(into, most)
    }

    /// Whether [`Engine::poll_cq`] would return nothing, and no error either.
    pub fn cq_is_idle(&mut self, cq: CqId) -> bool {
        self.shared.cqs.get_mut(cq.0).is_ok_and(|cq| cq.is_idle())
    }

    /// How many completions there have been, on all queues.
    pub fn completions(&self) -> u64 {
        self.shared.completions
    }

    /// `ibv_req_notify_cq`: the next such completion raises [`Event::Notified`], once.
    pub fn arm_cq(&mut self, cq: CqId, notify: Notify) -> Result<(), Error> {
        self.shared.cqs.get_mut(cq.0).map(|cq| cq.arm(notify))
    }

    /// `ibv_create_qp`.
    pub fn create_qp(&mut self, init: QpInit) -> Result<Qpn, Error> {
        init.capacity.check()?;
        self.domains.get_mut(init.domain.0)?;
        self.shared.cqs.get_mut(init.send_cq.0)?;
        self.shared.cqs.get_mut(init.recv_cq.0)?;
        let qpn = self.pairs.insert(|qpn| QueuePair::new(qpn, init))?;
        self.domains.hold(init.domain.0);
        self.shared.cqs.hold(init.send_cq.0);
        self.shared.cqs.hold(init.recv_cq.0);
        Ok(qpn)
    }

    /// `ibv_destroy_qp`. Outstanding work is discarded without completions.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        self.modify_qp(qpn, &QpAttributes::new(crate::QpState::Reset))?;
        let mut slot = self.pairs.remove(qpn).ok_or(NO_SUCH_QP)?;
        self.schedule.forget(qpn, &mut slot.booking);
        let init = slot.pair.init();
        self.domains.release(init.domain.0);
        self.shared.cqs.release(init.send_cq.0);
        self.shared.cqs.release(init.recv_cq.0);
        Ok(())
    }

    /// `ibv_modify_qp`.
    pub fn modify_qp(&mut self, qpn: Qpn, change: &QpAttributes) -> Result<(), Error> {
        self.with_pair(qpn, |pair, shared| pair.modify(change, shared)).ok_or(NO_SUCH_QP)?
    }

    /// `ibv_query_qp`: the state, and the attributes as they were last set.
    pub fn query_qp(&self, qpn: Qpn) -> Result<QpAttributes, Error> {
        self.pairs.get(qpn).map(|slot| slot.pair.attributes()).ok_or(NO_SUCH_QP)
    }

    /// `ibv_post_send`. The packets come from [`Engine::poll_transmit`].
    pub fn post_send(&mut self, qpn: Qpn, request: &SendRequest<'_>) -> Result<(), Error> {
        let handle = request.destination.map(|to| self.address_handles.get_mut(to.ah.0).copied());
        let handle = handle.transpose()?;
        let post = |pair: &mut QueuePair, _: &mut Shared| {
            require(
                handle.is_none_or(|(domain, _)| domain == pair.init().domain),
                Error::Invalid("the address handle is of another protection domain than the QP"),
            )?;
            pair.post_send(request, handle.map(|(_, route)| route))
        };
        self.with_pair(qpn, post).ok_or(NO_SUCH_QP)?
    }

    /// `ibv_post_recv`.
    pub fn post_recv(&mut self, qpn: Qpn, request: &RecvRequest<'_>) -> Result<(), Error> {
        self.with_pair(qpn, |pair, _| pair.post_recv(request)).ok_or(NO_SUCH_QP)?
    }

    /// Every change to a queue pair goes through here, so that the schedule always follows it.
    fn with_pair<T>(
        &mut self,
        qpn: Qpn,
        act: impl FnOnce(&mut QueuePair, &mut Shared) -> T,
    ) -> Option<T> {
        let slot = self.pairs.get_mut(qpn)?;
        let before = slot.pair.load();
        let result = act(&mut slot.pair, &mut self.shared);
        slot.pair.flush(&mut self.shared);
        let after = slot.pair.load();
        if before != after {
            self.shared.windows.update(before, after);
            // The line goes ahead of the queue pair that has just made room.
            if let Some(load) = before {
                self.call_next_in_line(load.peer);
            }
        }
        self.book(qpn);
        Some(result)
    }

    /// One that can send is enough: its sending is a change in load too, and calls the next.
    fn call_next_in_line(&mut self, peer: Gid) {
        while let Some(qpn) = self.shared.windows.next_in_line(peer) {
            let Some(slot) = self.pairs.get_mut(qpn) else { continue };
            let can_send = slot.pair.leave_line(peer, &self.shared);
            self.book(qpn);
            if can_send {
                return;
            }
        }
    }

    fn book(&mut self, qpn: Qpn) {
        if let Some(slot) = self.pairs.get_mut(qpn) {
            let (ready, deadline) = (slot.pair.has_packets(&self.shared), slot.pair.deadline());
            self.schedule.book(qpn, &mut slot.booking, ready, deadline);
        }
    }
}

const NO_SUCH_QP: Error = Error::NoSuch("queue pair");
