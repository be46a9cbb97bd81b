//! The connection manager, on QP 1. It knows queue pairs only by number, and asks for what it needs
//! of them as [`Effect`]s.
//!
//! ```text
//!  connect ── REQ ──> Requested ── accept ── REP ──> Established ── RTU ──> Established
//!  disconnect ── DREQ ──> Ended ── DREP ──> Ended, and then time-wait at both ends
//!  connect on UD ── SIDR_REQ ──> Requested ── accept ── SIDR_REP ──> Established
//! ```

mod calls;
mod connection;
mod handshake;
mod messages;
mod user_managed;

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;
use softrnic_packet::cm::{CommId, Mad, ServiceId};
use softrnic_packet::{Gid, Qpn};

pub use self::calls::EPHEMERAL_PORTS;
pub use self::connection::{CmOptions, CmPeer, CmState, Ending};
use self::connection::{Connection, Retry};
pub(crate) use self::handshake::Local;
pub use self::handshake::service;
pub use self::user_managed::{Terms, UserManagedQp};
use crate::config::Partition;
use crate::{Config, Error, QpAttributes, Route, Time};

/// Beyond this, messages are lost, and their timers send them again.
const MOST_UNSENT: usize = 4096;

/// What is to be done to a queue pair.
pub(crate) enum Effect {
    Connect(Qpn, Box<[QpAttributes; 2]>),
    Stop(Qpn),
}

/// Where a message goes, and in which partition.
#[derive(Clone, Copy)]
pub(crate) struct Way {
    pub(crate) route: Route,
    pub(crate) partition: Partition,
}

struct Listener {
    backlog: usize,
    waiting: VecDeque<CommId>,
}

pub(crate) struct Manager {
    port: Config,
    random: fastrand::Rng,
    listeners: FxHashMap<ServiceId, Listener>,
    connections: FxHashMap<CommId, Box<Connection>>,
    /// The connections that peers asked for, by the peer's name for them.
    by_request: FxHashMap<(Gid, CommId), CommId>,
    /// Those that have not ended, by the queue pair at each end.
    by_qp: FxHashMap<Qpn, CommId>,
    by_peer_qp: FxHashMap<(Gid, Qpn), CommId>,
    timers: BTreeSet<(Time, u32)>,
    pub(crate) unsent: VecDeque<(Way, Mad)>,
    pub(crate) effects: VecDeque<Effect>,
    /// How often a state has changed.
    pub(crate) changes: u64,
    /// Each of those changes, if the program wants to hear of them.
    pub(crate) news: Option<VecDeque<(CommId, CmState)>>,
}

impl Manager {
    pub(crate) fn new(port: Config, random: fastrand::Rng) -> Self {
        Self {
            port,
            random,
            listeners: FxHashMap::default(),
            connections: FxHashMap::default(),
            by_request: FxHashMap::default(),
            by_qp: FxHashMap::default(),
            by_peer_qp: FxHashMap::default(),
            timers: BTreeSet::new(),
            unsent: VecDeque::new(),
            effects: VecDeque::new(),
            changes: 0,
            news: None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.connections.len()
    }

    /// True also before anyone has asked for news, which is what starts it.
    pub(crate) fn has_news(&self) -> bool {
        self.news.as_ref().is_none_or(|news| !news.is_empty())
    }

    pub(crate) fn get(&self, id: CommId) -> Result<&Connection, Error> {
        self.connections.get(&id).map(Box::as_ref).ok_or(Error::NoSuch("connection"))
    }

    fn at(&mut self, id: CommId) -> &mut Connection {
        self.connections.get_mut(&id).expect("the indexes follow the connections")
    }

    /// Random, so that a stranger cannot name a connection.
    fn insert(&mut self, connection: Connection) -> Result<CommId, Error> {
        let limit = crate::limits::CONNECTIONS;
        crate::error::require(self.len() < limit, Error::TooMany { what: "connections", limit })?;
        let mut ids = std::iter::repeat_with(|| self.port.qpn_prefix.comm_id(self.random.u32(..)));
        let id = ids.find(|id| !self.connections.contains_key(id)).unwrap_or_default();
        self.note(id, connection.state);
        self.connections.insert(id, Box::new(connection));
        Ok(id)
    }

    fn note(&mut self, id: CommId, state: CmState) {
        self.changes += 1;
        tracing::info!(id = format_args!("{:#x}", id.0), ?state, "connection state change");
        if let Some(news) = &mut self.news {
            news.push_back((id, state));
        }
    }

    fn send(&mut self, way: Way, mad: Mad) {
        if self.unsent.len() < MOST_UNSENT {
            self.unsent.push_back((way, mad));
        }
    }

    /// Sends what is also the answer if the peer repeats itself.
    fn say(&mut self, id: CommId, mad: Mad) {
        self.at(id).last = Some(mad);
        self.repeat(id);
    }

    fn repeat(&mut self, id: CommId) {
        let &mut Connection { way, last, .. } = self.at(id);
        if let Some(mad) = last {
            self.send(way, mad);
        }
    }

    /// Sends a message again and again, until the state moves on.
    fn ask(&mut self, now: Time, id: CommId, mad: Mad, retry: Retry) {
        self.say(id, mad);
        self.at(id).retry = Some(retry);
        self.set_timer(id, Some(now + retry.interval));
    }

    fn set_timer(&mut self, id: CommId, due: Option<Time>) {
        if let Some(old) = std::mem::replace(&mut self.at(id).due, due) {
            self.timers.remove(&(old, id.0));
        }
        self.timers.extend(due.map(|due| (due, id.0)));
    }

    fn enter(&mut self, id: CommId, state: CmState) {
        let connection = self.at(id);
        connection.state = state;
        connection.retry = None;
        self.set_timer(id, None);
        self.note(id, state);
    }

    /// Stops the queue pair, which is then free for another connection.
    fn release_qp(&mut self, id: CommId) {
        let connection = self.at(id);
        let (qpn, theirs) =
            (connection.qpn.take(), (connection.way.route.gid, connection.peer.qpn));
        if self.by_peer_qp.get(&theirs) == Some(&id) {
            self.by_peer_qp.remove(&theirs);
        }
        if let Some(qpn) = qpn {
            self.by_qp.remove(&qpn);
            self.effects.push_back(Effect::Stop(qpn));
        }
    }

    /// The connection stays for a time-wait, so that late duplicates are known for what they are.
    fn end(&mut self, now: Time, id: CommId, ending: Ending) {
        self.release_qp(id);
        self.enter(id, CmState::Ended(ending));
        self.set_timer(id, Some(now + connection::TIME_WAIT));
    }

    fn forget_if_done(&mut self, id: CommId) {
        let connection = self.at(id);
        if !connection.is_held && connection.due.is_none() {
            let request = (connection.way.route.gid, connection.remote_id);
            self.connections.remove(&id);
            if self.by_request.get(&request) == Some(&id) {
                self.by_request.remove(&request);
            }
            // A burst of connections does not cost its memory for ever.
            if self.len() < self.connections.capacity() / 8 {
                self.connections.shrink_to_fit();
                self.by_request.shrink_to_fit();
            }
        }
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(due, _)| due)
    }

    pub(crate) fn handle_timeout(&mut self, now: Time) {
        while let Some(&(_, id)) = self.timers.first().filter(|(due, _)| *due <= now) {
            let id = CommId(id);
            self.set_timer(id, None);
            match self.at(id).retry {
                Some(retry) if now < retry.until => {
                    self.repeat(id);
                    self.set_timer(id, Some(now + retry.interval));
                }
                Some(_) => self.give_up(now, id, Ending::Unreachable),
                None => self.forget_if_done(id),
            }
        }
    }
}
