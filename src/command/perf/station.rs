//! One end's queue pairs and buffers. Client and server are built alike.

use std::time::Duration;

use softrnic::{
    Access, AddressHandle, Completion, CompletionKind, CompletionQueue, Connection, Destination,
    Device, Endpoint, Listener, MemoryRegion, Mtu, ProtectionDomain, QpCapacity, QueuePair,
    RecvRequest, Remote, Rkey, Route, SendRequest, Status,
};

use super::connect;
use super::control::Card;
use super::pattern::Pattern;
use super::plan::{Operation, Plan};
use crate::failure::{Failure, Outcome};
use crate::values::Transport;

/// A server's replies wait for their ACKs, some of which may be lost.
const SPARE_SENDS: u32 = 32;

/// A completion, checked.
#[derive(Clone, Copy)]
pub enum Done {
    /// This end's message with this number.
    Sent(u64),
    /// The peer's.
    Received(u64),
}

pub struct Station {
    pub plan: Plan,
    pub device: Device,
    /// The path MTU, once connected.
    pub mtu: Mtu,
    rd_atomic: u8,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    qps: Vec<QueuePair>,
    listener: Option<Listener>,
    connections: Vec<Connection>,
    outbox: MemoryRegion,
    inbox: MemoryRegion,
    peer: Remote,
    datagrams: Option<(AddressHandle, Vec<Destination>)>,
    /// The highest number that the peer has sent. Immediate data holds only its low 32 bits.
    newest: u64,
    pattern: Pattern,
    requests: Vec<SendRequest<'static>>,
    completions: Vec<Completion>,
}

impl Station {
    pub fn new(device: &Device, plan: Plan) -> Outcome<Self> {
        let capacity = QpCapacity {
            max_send_wr: plan.depth + SPARE_SENDS,
            max_recv_wr: plan.receives(),
            ..QpCapacity::default()
        };
        let domain = device.alloc_pd()?;
        let cq = device.create_cq(plan.qps * (capacity.max_send_wr + capacity.max_recv_wr))?;
        let create = |_| domain.create_qp_with(plan.transport.qp_type(), &cq, &cq, capacity);
        Ok(Self {
            plan,
            device: device.clone(),
            mtu: device.port().mtu,
            rd_atomic: device.port().rd_atomic,
            qps: (0..plan.qps).map(create).collect::<Result<_, _>>()?,
            outbox: domain.register(plan.outbox().total() as usize, Access::LOCAL_WRITE)?,
            inbox: domain.register(plan.inbox().total() as usize, Access::all())?,
            domain,
            cq,
            peer: Remote::default(),
            datagrams: None,
            listener: None,
            connections: Vec::new(),
            newest: 0,
            pattern: Pattern::new(),
            requests: Vec::new(),
            completions: Vec::new(),
        })
    }

    pub fn card(&self) -> Card {
        let Remote { address, rkey } = self.inbox.remote();
        let endpoints = self.qps.iter().map(|qp| qp.endpoint().to_string()).collect();
        let port = self.device.port();
        Card {
            endpoints,
            address,
            rkey: rkey.0,
            window_bytes: port.window_bytes,
            rd_atomic: port.rd_atomic,
            roce_v1: port.roce_v1,
            cm_port: None,
        }
    }

    /// Takes in the peer's card and posts the receives. Returns the peer's queue pairs.
    pub fn meet(&mut self, card: &Card) -> Outcome<Vec<Endpoint>> {
        if card.roce_v1 != self.device.port().roce_v1 {
            return Err(Failure::Usage(
                "one end speaks RoCEv1 and the other RoCEv2: give both the same --roce".into(),
            ));
        }
        let peers: Vec<Endpoint> =
            card.endpoints.iter().map(|text| text.parse()).collect::<Result<_, _>>()?;
        if peers.len() != self.qps.len() {
            return Err(Failure::Found("the peer has another number of queue pairs".into()));
        }
        self.peer = Remote { address: card.address, rkey: Rkey(card.rkey) };
        (self.mtu, self.rd_atomic) =
            (self.mtu.min(peers[0].mtu), self.rd_atomic.min(card.rd_atomic));
        self.plan.check(self.mtu)?;
        self.qps.iter().try_for_each(QueuePair::prepare)?;
        if let Some(qkey) = self.qps[0].query()?.qkey {
            let handle = self.domain.create_ah(Route::to(peers[0].gid))?;
            let destinations =
                peers.iter().map(|peer| handle.destination(peer.qpn, qkey)).collect();
            self.datagrams = Some((handle, destinations));
        }
        (0..self.receives_in_all()).try_for_each(|id| self.post_recv(id)).map(|()| peers)
    }

    pub fn connect(&mut self, peers: &[Endpoint], cm_port: Option<u16>) -> Outcome {
        match cm_port {
            Some(port) => {
                self.connections =
                    connect::call(&self.plan, &self.qps, (peers[0].gid.ip(), port).into())?
            }
            None if self.plan.transport == Transport::Ud => {}
            None => connect::directly(&self.plan, self.rd_atomic, &self.qps, peers)?,
        }
        Ok(())
    }

    /// Returns the port, which stays open so that a repeated request is not rejected.
    pub fn listen(&mut self) -> Outcome<u16> {
        Ok(self.listener.insert(self.device.listen(self.plan.transport.qp_type(), 0, 16)?).port())
    }

    pub fn accept(&mut self, peers: &[Endpoint]) -> Outcome {
        if let Some(listener) = &self.listener {
            self.connections = connect::accept(&self.plan, &self.qps, listener, &peers[0])?;
        }
        Ok(())
    }

    /// Gives the memory that will be sent real contents. Untouched pages all map to one page of
    /// zeros, which would flatter the figures.
    pub fn fill_source(&mut self, is_client: bool) -> Outcome {
        let (region, slots) = match (self.plan.operation, is_client) {
            (Operation::Read, false) => (&self.inbox, self.plan.inbox()),
            (Operation::Send | Operation::Write, true) => (&self.outbox, self.plan.outbox()),
            _ => return Ok(()),
        };
        (0..slots.count).try_for_each(|slot| self.pattern.fill(region, slots.of(slot), slot))
    }

    fn receives_in_all(&self) -> u64 {
        u64::from(self.plan.receives()) * u64::from(self.plan.qps)
    }

    /// Receives are numbered as messages are, so on RC each gets the message of its own number.
    fn post_recv(&self, id: u64) -> Outcome {
        let request = RecvRequest::new(self.inbox.sge(self.plan.inbox().of(id))).id(id);
        Ok(self.qps[self.plan.lane(id)].post_recv(&request)?)
    }

    /// Posts `count` messages on one queue pair, from number `first`.
    pub fn post(&mut self, first: u64, count: u32) -> Outcome {
        self.requests.clear();
        for id in (first..).step_by(self.plan.qps as usize).take(count as usize) {
            if self.plan.verify && self.plan.is_received() {
                self.pattern.fill(&self.outbox, self.plan.outbox().of(id), id)?;
            }
            self.requests.push(self.request(id));
        }
        Ok(self.qps[self.plan.lane(first)].post_send_list(&self.requests)?)
    }

    fn request(&self, id: u64) -> SendRequest<'static> {
        let local = self.outbox.sge(self.plan.outbox().of(id));
        let remote = self.peer.offset(self.plan.inbox().of(id).start as u64);
        // Each queue pair counts its own word up, by the two atomics in turn.
        let count = id / u64::from(self.plan.qps);
        let mut request = match self.plan.operation {
            Operation::Send => SendRequest::send(local),
            Operation::Write => SendRequest::write(local, remote),
            Operation::Read => SendRequest::read(local, remote),
            Operation::Atomic if count.is_multiple_of(2) => {
                SendRequest::fetch_add(local, remote, 1)
            }
            Operation::Atomic => SendRequest::compare_swap(local, remote, count, count + 1),
        };
        request.immediate = self.plan.is_numbered().then(|| (id as u32).into());
        request.destination = self.datagrams.as_ref().map(|(_, to)| to[self.plan.lane(id)]);
        request.id(id)
    }

    /// Waits up to `timeout` for completions, checks them, and leaves them in `done`.
    pub fn wait(&mut self, timeout: Duration, done: &mut Vec<Done>) -> Outcome {
        done.clear();
        self.completions.clear();
        self.cq.wait(&mut self.completions, usize::MAX, timeout)?;
        for index in 0..self.completions.len() {
            let completion = self.completions[index];
            completion.ok().map_err(|status| {
                let hint = if status == Status::RetryExceeded {
                    "; on a slow path, raise --timeout"
                } else {
                    ""
                };
                Failure::Found(format!("message {} failed: {status}{hint}", completion.id))
            })?;
            done.push(match completion.kind {
                CompletionKind::Recv | CompletionKind::RecvWrite => {
                    Done::Received(self.take_message(&completion)?)
                }
                _ => Done::Sent(self.check_fetched(completion.id).map(|()| completion.id)?),
            });
        }
        Ok(())
    }

    /// Checks a message, posts a new receive in its place, and returns its number.
    fn take_message(&mut self, completion: &Completion) -> Outcome<u64> {
        let id = completion.immediate.map_or(completion.id, |low| {
            let ahead = u32::from(low).wrapping_sub(self.newest as u32).cast_signed();
            self.newest.saturating_add_signed(ahead.into())
        });
        self.newest = self.newest.max(id);
        if self.plan.verify {
            let slot = self.plan.inbox().of(if completion.kind == CompletionKind::Recv {
                completion.id
            } else {
                id
            });
            if self.plan.is_reliable() && id != completion.id {
                return Err(Failure::Found(format!(
                    "message {id} came in place of {}",
                    completion.id
                )));
            }
            if completion.length as usize != slot.len() {
                return Err(Failure::Found(format!(
                    "message {id} has {} bytes, not {}",
                    completion.length,
                    slot.len()
                )));
            }
            self.pattern.check(&self.inbox, slot.end - self.plan.size as usize..slot.end, id)?;
        }
        self.post_recv(completion.id + self.receives_in_all()).map(|()| id)
    }

    fn check_fetched(&mut self, id: u64) -> Outcome {
        let slot = self.plan.outbox().of(id);
        match self.plan.operation {
            Operation::Read if self.plan.verify => {
                self.pattern.check(&self.outbox, slot, id % self.plan.inbox().count)
            }
            Operation::Atomic if self.plan.verify => same(
                self.outbox.read_u64(slot.start)?,
                id / u64::from(self.plan.qps),
                "an atomic returned",
            ),
            _ => Ok(()),
        }
    }

    /// Checks that each of `sent` messages took effect here exactly once.
    pub fn check_total(&self, received: u64, sent: u64) -> Outcome {
        match self.plan.operation {
            Operation::Atomic => {
                let words = (0..self.qps.len()).map(|lane| self.inbox.read_u64(8 * lane));
                let words = words.collect::<Result<Vec<u64>, _>>()?;
                same(words.into_iter().fold(0, u64::wrapping_add), sent, "the atomics added up to")
            }
            _ if self.plan.is_reliable() && self.plan.is_received() => {
                same(received, sent, "the messages received were")
            }
            _ => Ok(()),
        }
    }
}

fn same(found: u64, expected: u64, what: &str) -> Outcome {
    (found == expected)
        .then_some(())
        .ok_or_else(|| Failure::Found(format!("wrong result: {what} {found}, not {expected}")))
}

/// How many UC or UD messages may be on their way. Those services have no flow control, and
/// without this the test would measure the size of the receiver's socket buffer.
pub fn credit(plan: &Plan, window_bytes: u32) -> u64 {
    let fit = window_bytes.min(1 << 20) / (plan.size + 1024);
    fit.clamp(1, plan.depth * plan.qps).into()
}
