//! The engine: one device's objects, and the verbs for its queue pairs.

mod cm;
mod domains;
mod multicast;
mod numbers;
mod queues;
mod schedule;
mod table;
mod timers;
mod traffic;
mod waiters;

use std::collections::VecDeque;

use softrnic_packet::{Bth, Headers, Qpn};

use self::multicast::Groups;
use self::numbers::QueuePairs;
use self::schedule::Schedule;
use self::table::Table;
pub use self::timers::{Backlog, BacklogOf};
use crate::cm::Manager;
use crate::congestion::PendingCnp;
use crate::cq::CompletionQueue;
use crate::error::require;
use crate::memory::Regions;
use crate::pair::QueuePair;
use crate::path::Paths;
use crate::pause::Pauses;
use crate::srq::SharedReceives;
use crate::{
    Completion, Config, Counters, CqId, DomainId, DropReason, Error, Event, QpAttributes, QpInit,
    QpState, QpStatus, RecvRequest, Route, SendRequest, SrqId, Time,
};

/// One RoCE device's transport.
pub struct Engine {
    shared: Shared,
    pairs: QueuePairs,
    schedule: Schedule,
    manager: Manager,
    groups: Groups,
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
    pub(crate) paths: Paths,
    pub(crate) pauses: Pauses,
    /// The CNPs to send. They wait behind nothing else.
    pub(crate) pending_cnps: VecDeque<PendingCnp>,
    /// The first packet that each reason has dropped, until it is taken.
    first_drops: VecDeque<(DropReason, Headers)>,
    cqs: Table<CompletionQueue>,
    srqs: Table<SharedReceives>,
    /// The latest time that the driver has told.
    pub(crate) now: Time,
    completions: u64,
    /// The completions from this number on are hidden.
    shown: u64,
    /// The WRITEs of peers that have been executed to their end.
    pub(crate) remote_writes: u64,
}

impl Shared {
    /// Takes a packet that has been dropped, before that is counted.
    #[cold]
    pub(crate) fn note_drop(&mut self, reason: DropReason, headers: &Headers) {
        let Bth { dest_qp, opcode, psn, .. } = headers.bth;
        if reason == DropReason::OutOfSequence {
            // A whole window of them follows each loss, which its NAK has told of.
            tracing::trace!(qp = %dest_qp, %opcode, %psn, %reason, "packet dropped");
        } else {
            tracing::debug!(qp = %dest_qp, %opcode, %psn, %reason, "packet dropped");
        }
        if self.counters.drops.get(reason) == 0 {
            self.first_drops.push_back((reason, *headers));
        }
    }

    pub(crate) fn srq(&mut self, id: SrqId) -> &mut SharedReceives {
        self.srqs.get_mut(id.0).expect("a queue pair holds its shared receive queue")
    }

    /// Returns whether the completion found room.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        id: CqId,
        mut completion: Completion,
        solicited: bool,
    ) -> bool {
        completion.timestamp = self.now.since_start();
        let cq = self.cqs.get_mut(id.0).expect("a queue pair holds its completion queues");
        self.events.extend(cq.push(id, self.completions, completion, solicited));
        self.completions += 1;
        !cq.has_overrun()
    }
}

impl Engine {
    /// A device with no objects yet.
    pub fn new(config: Config) -> Self {
        let mut random = fastrand::Rng::with_seed(config.seed);
        Self {
            pairs: QueuePairs::new(config.qpn_prefix, &mut random),
            groups: Groups::default(),
            schedule: Schedule::default(),
            manager: Manager::new(config.clone(), fastrand::Rng::with_seed(!config.seed)),
            domains: Table::new("protection domain", "protection domains", &mut random),
            address_handles: Table::new("address handle", "address handles", &mut random),
            shared: Shared {
                paths: Paths::new(&config),
                pauses: Pauses::new(config.priorities),
                pending_cnps: VecDeque::new(),
                first_drops: VecDeque::new(),
                config,
                regions: Regions::default(),
                counters: Counters::default(),
                events: VecDeque::new(),
                completions: 0,
                shown: u64::MAX,
                remote_writes: 0,
                now: Time::ZERO,
                srqs: Table::new("shared receive queue", "shared receive queues", &mut random),
                cqs: Table::new("completion queue", "completion queues", &mut random),
            },
            random,
        }
    }

    /// The totals so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// One queue pair.
    pub fn queue_pair(&self, qpn: Qpn) -> Result<QpStatus, Error> {
        self.pairs.get(qpn).map(|slot| slot.pair.status()).ok_or(NO_SUCH_QP)
    }

    /// Every queue pair.
    pub fn queue_pairs(&self) -> impl Iterator<Item = QpStatus> {
        self.pairs.iter().map(|slot| slot.pair.status())
    }

    /// Whether there is an event, a first drop or news of a connection to take.
    pub fn has_events(&self) -> bool {
        !self.shared.events.is_empty()
            || !self.shared.first_drops.is_empty()
            || self.manager.has_news()
    }

    /// The oldest event not yet taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    /// An example of why packets are dropped. Each reason gives one at most.
    pub fn poll_first_drop(&mut self) -> Option<(DropReason, Headers)> {
        self.shared.first_drops.pop_front()
    }

    /// `ibv_create_qp`.
    pub fn create_qp(&mut self, init: QpInit) -> Result<Qpn, Error> {
        init.capacity.check()?;
        self.domains.get_mut(init.domain.0)?;
        self.shared.cqs.get_mut(init.send_cq.0)?;
        self.shared.cqs.get_mut(init.recv_cq.0)?;
        init.srq.map(|srq| self.shared.srqs.get_mut(srq.0)).transpose()?;
        let qpn = self.pairs.insert(|qpn| QueuePair::new(qpn, init))?;
        self.domains.hold(init.domain.0);
        self.shared.cqs.hold(init.send_cq.0);
        self.shared.cqs.hold(init.recv_cq.0);
        init.srq.inspect(|srq| self.shared.srqs.hold(srq.0));
        Ok(qpn)
    }

    /// `ibv_destroy_qp`. Outstanding work is discarded without completions.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        require(
            !self.groups.has(qpn),
            Error::Invalid("the QP is attached to a multicast group: detach it first"),
        )?;
        self.modify_qp(qpn, &QpAttributes::new(QpState::Reset))?;
        let mut slot = self.pairs.remove(qpn).ok_or(NO_SUCH_QP)?;
        self.manager.disconnect_qp(self.shared.now, qpn);
        self.obey_manager();
        self.schedule.forget(qpn, &mut slot.scheduled);
        let init = slot.pair.init();
        self.domains.release(init.domain.0);
        self.shared.cqs.release(init.send_cq.0);
        self.shared.cqs.release(init.recv_cq.0);
        init.srq.inspect(|srq| self.shared.srqs.release(srq.0));
        Ok(())
    }

    /// `ibv_modify_qp`.
    pub fn modify_qp(&mut self, qpn: Qpn, change: &QpAttributes) -> Result<(), Error> {
        self.with_pair(qpn, |pair, shared| pair.modify(change, shared)).ok_or(NO_SUCH_QP)??;
        let has_stopped = matches!(change.state, QpState::Reset | QpState::Error);
        if has_stopped || change.route.is_some() {
            self.schedule.unpark_one(qpn);
        }
        if has_stopped {
            self.manager.withdraw(self.shared.now, qpn);
        }
        Ok(())
    }

    /// `ibv_query_qp`: the state, and the attributes as they were last set.
    pub fn query_qp(&self, qpn: Qpn) -> Result<QpAttributes, Error> {
        self.pairs.get(qpn).map(|slot| slot.pair.attributes()).ok_or(NO_SUCH_QP)
    }

    /// `ibv_post_send`. The packets come from [`Engine::poll_transmit`].
    pub fn post_send(&mut self, qpn: Qpn, request: &SendRequest<'_>) -> Result<(), Error> {
        let route = if request.destination.is_some() { self.route_of(qpn, request)? } else { None };
        // Passing the result back through the closure would copy it, which shows in the profile.
        let mut refusal = None;
        let posted = self.with_pair(qpn, |pair, _| {
            if let Err(why) = pair.post_send(request, route) {
                refusal = Some(why);
            }
        });
        posted.ok_or(NO_SUCH_QP)?;
        refusal.map_or(Ok(()), Err)
    }

    /// `ibv_post_send` of a list. A refusal comes with the number of requests before it, which are
    /// posted.
    pub fn post_list(
        &mut self,
        qpn: Qpn,
        requests: &[SendRequest<'_>],
    ) -> Result<(), (usize, Error)> {
        let mut numbered = requests.iter().enumerate();
        if requests.iter().any(|request| request.destination.is_some()) {
            return numbered.try_for_each(|(posted, request)| {
                self.post_send(qpn, request).map_err(|why| (posted, why))
            });
        }
        // These need nothing but their queue pair, and so share one change of the schedule.
        let post = |pair: &mut QueuePair, _: &mut Shared| {
            numbered.try_for_each(|(posted, request)| {
                pair.post_send(request, None).map_err(|why| (posted, why))
            })
        };
        self.with_pair(qpn, post).ok_or((0, NO_SUCH_QP))?
    }

    /// Posts all of the requests, or none: `ibv_wr_complete`.
    pub fn post_all<'a>(
        &mut self,
        qpn: Qpn,
        mut requests: impl Iterator<Item = SendRequest<'a>> + Clone,
    ) -> Result<(), Error> {
        for (earlier, request) in requests.clone().enumerate().skip(1) {
            let route = self.route_of(qpn, &request)?;
            self.pairs.get(qpn).ok_or(NO_SUCH_QP)?.pair.check_send(&request, route, earlier)?;
        }
        requests.try_for_each(|request| self.post_send(qpn, &request))
    }

    /// Where a datagram's address handle leads.
    fn route_of(&mut self, qpn: Qpn, request: &SendRequest<'_>) -> Result<Option<Route>, Error> {
        let Some(to) = request.destination else { return Ok(None) };
        let &mut (domain, route) = self.address_handles.get_mut(to.ah.0)?;
        require(
            domain == self.pairs.get(qpn).ok_or(NO_SUCH_QP)?.pair.init().domain,
            Error::Invalid("the address handle is of another protection domain than the QP"),
        )?;
        Ok(Some(self.shared.config.congestion.with_ecn(route)))
    }

    /// How many requests are in a send queue.
    pub fn outstanding_sends(&self, qpn: Qpn) -> Result<usize, Error> {
        self.pairs.get(qpn).map(|slot| slot.pair.outstanding_sends()).ok_or(NO_SUCH_QP)
    }

    /// How many WRITEs of peers have been executed.
    pub fn remote_writes(&self) -> u64 {
        self.shared.remote_writes
    }

    /// Whether any RC queue pair has requests in its send queue.
    pub fn has_outstanding_sends(&self) -> bool {
        self.shared.paths.has_outstanding_sends()
    }

    /// Whether what has just been posted may as well wait for company, since several requests
    /// before it are still on their way.
    pub fn is_streaming(&self, qpn: Qpn) -> bool {
        self.pairs.get(qpn).is_some_and(|slot| slot.pair.is_streaming())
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
        let (state, before) = (slot.pair.state(), slot.pair.load());
        let result = act(&mut slot.pair, &mut self.shared);
        slot.pair.settle(&mut self.shared);
        if slot.pair.state() != state {
            log_transition(qpn, state, slot.pair.state());
        }
        let after = slot.pair.load();
        if before != after {
            self.shared.paths.update(self.shared.now, before, after);
        }
        match before.filter(|load| self.shared.paths.has_waiters(load.path)) {
            // Those that wait go ahead of the queue pair that has just made room.
            Some(load) => {
                self.wake_waiters(load.path);
                self.book(qpn);
            }
            None => self.schedule.follow(qpn, slot, &self.shared),
        }
        Some(result)
    }

    fn book(&mut self, qpn: Qpn) {
        if let Some(slot) = self.pairs.get_mut(qpn) {
            self.schedule.follow(qpn, slot, &self.shared);
        }
    }
}

#[cold]
fn log_transition(qpn: Qpn, from: QpState, to: QpState) {
    tracing::info!(qp = %qpn, %from, %to, "state change");
}

const NO_SUCH_QP: Error = Error::NoSuch("queue pair");
