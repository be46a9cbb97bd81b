//! The soft backend: the transport engine on a link.

mod buffer;
mod nic;
mod progress;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};
use softrnic_link::Neighbours;
use softrnic_qp::{AhId, Config, CqId, DomainId, Engine, QpInit};

use self::buffer::Buffer;
use self::nic::Nic;
use self::progress::Progress;
use crate::backend::{Backend, Polled, Registered};
use crate::{
    Access, Completion, Counters, DeviceOptions, Error, Event, LinkError, Lkey, Notify, Port,
    PostError, QpAttributes, Qpn, RecvRequest, Refusal, Route, SendRequest, Tcp,
};

const PAGE: u64 = 4096;
const WAITING_EVENTS: usize = 4096;

pub(crate) struct Soft {
    port: Port,
    progress: Progress,
    neighbours: Option<Neighbours>,
    tcp: Option<Tcp>,
    events: Receiver<Event>,
    /// Regions get addresses of their own, which tell a peer nothing of this process's.
    next_address: AtomicU64,
}

impl Soft {
    pub(crate) fn open(options: &DeviceOptions) -> Result<Self, Error> {
        let link = softrnic_link::open(&options.link)?;
        let descriptor = link
            .descriptor()
            .try_clone_to_owned()
            .map_err(LinkError::during("duplicate a socket"))?;
        let (port, neighbours, tcp) = (link.port().clone(), link.neighbours(), link.tcp());
        let mut config = Config::new(port.gid, random()?);
        (config.mtu, config.window_bytes) = (port.mtu, port.window_bytes);
        (config.pkeys, config.resumed_read) = (options.pkeys.clone(), options.resumed_read);
        let (announcer, events) = bounded(WAITING_EVENTS);
        let progress = Progress::start(Nic::new(config, link, announcer), descriptor)?;
        Ok(Self { port, progress, neighbours, tcp, events, next_address: AtomicU64::new(1 << 40) })
    }

    /// As on an RNIC, the next hop is found when a route is given, and not at its first packet.
    fn resolve(&self, route: Option<Route>) -> Result<(), Error> {
        let way = self.neighbours.as_ref().zip(route);
        Ok(way.map_or(Ok(()), |(neighbours, route)| neighbours.wait_for(route.gid))?)
    }

    fn call<T>(&self, verb: impl FnOnce(&mut Engine) -> Result<T, Refusal>) -> Result<T, Error> {
        Ok(self.progress.with(|nic| verb(&mut nic.engine))?)
    }
}

pub(crate) fn random() -> Result<u64, LinkError> {
    getrandom::u64().map_err(LinkError::during("get random numbers"))
}

fn post_each<R>(
    requests: &[R],
    mut post: impl FnMut(&R) -> Result<(), Refusal>,
) -> Result<(), PostError> {
    requests.iter().enumerate().try_for_each(|(posted, request)| {
        post(request).map_err(|refusal| PostError { posted, cause: refusal.into() })
    })
}

impl Backend for Soft {
    fn port(&self) -> &Port {
        &self.port
    }

    fn tcp(&self) -> Option<&Tcp> {
        self.tcp.as_ref()
    }

    fn counters(&self) -> Counters {
        self.progress.with(|nic| {
            let mut counters = nic.engine.counters().clone();
            counters.drops += &nic.report().drops;
            counters
        })
    }

    fn warnings(&self) -> Vec<String> {
        self.progress.with(|nic| nic.report().warnings)
    }

    fn wait_event(&self, timeout: Duration) -> Option<Event> {
        self.events.recv_timeout(timeout).ok()
    }

    fn create_domain(&self) -> Result<DomainId, Error> {
        self.call(Engine::create_domain)
    }

    fn destroy_domain(&self, domain: DomainId) -> Result<(), Error> {
        self.call(|engine| engine.destroy_domain(domain))
    }

    fn register(
        &self,
        domain: DomainId,
        length: usize,
        access: Access,
    ) -> Result<Registered, Error> {
        let buffer = Buffer::zeroed(length)?;
        let address =
            self.next_address.fetch_add((length as u64 + 1).next_multiple_of(PAGE), Relaxed);
        let keys =
            self.call(|engine| engine.register(domain, address, Box::new(buffer.clone()), access))?;
        Ok(Registered { address, keys, memory: Box::new(buffer) })
    }

    fn deregister(&self, lkey: Lkey) -> Result<(), Error> {
        self.call(|engine| engine.deregister(lkey))
    }

    fn create_ah(&self, domain: DomainId, route: Route) -> Result<AhId, Error> {
        self.resolve(Some(route))?;
        self.call(|engine| engine.create_ah(domain, route))
    }

    fn destroy_ah(&self, ah: AhId) -> Result<(), Error> {
        self.call(|engine| engine.destroy_ah(ah))
    }

    fn create_cq(&self, depth: u32) -> Result<CqId, Error> {
        self.progress.with(|nic| {
            let cq = nic.engine.create_cq(depth)?;
            nic.bells.insert(cq, bounded(1));
            Ok(cq)
        })
    }

    fn destroy_cq(&self, cq: CqId) -> Result<(), Error> {
        self.progress.with(|nic| {
            nic.engine.destroy_cq(cq)?;
            nic.bells.remove(&cq);
            Ok(())
        })
    }

    /// Completions that are waiting go first. They free the receives that new packets will need.
    fn poll_cq(&self, cq: CqId, into: &mut Vec<Completion>, most: usize) -> Result<Polled, Error> {
        self.progress.with(|nic| {
            let completions = nic.engine.poll_cq(cq, into, most)?;
            if completions > 0 {
                return Ok(Polled { completions, moved_packets: false });
            }
            self.progress.take_over();
            let moved_packets = nic.turn();
            Ok(Polled { completions: nic.engine.poll_cq(cq, into, most)?, moved_packets })
        })
    }

    fn await_completions(&self, cq: CqId, timeout: Duration) {
        self.progress.block_while(timeout, |nic| nic.engine.cq_is_idle(cq));
    }

    fn arm_cq(&self, cq: CqId, notify: Notify) -> Result<(), Error> {
        self.call(|engine| engine.arm_cq(cq, notify))
    }

    fn wait_cq(&self, cq: CqId, timeout: Duration) -> bool {
        let bell = self.progress.with(|nic| nic.bells.get(&cq).map(|(_, bell)| bell.clone()));
        self.progress.hand_back();
        bell.is_some_and(|bell| bell.recv_timeout(timeout).is_ok())
    }

    fn create_qp(&self, init: QpInit) -> Result<Qpn, Error> {
        self.call(|engine| engine.create_qp(init))
    }

    fn destroy_qp(&self, qpn: Qpn) -> Result<(), Error> {
        self.call(|engine| engine.destroy_qp(qpn))
    }

    fn modify_qp(&self, qpn: Qpn, change: &QpAttributes) -> Result<(), Error> {
        self.resolve(change.route)?;
        self.call(|engine| engine.modify_qp(qpn, change))
    }

    fn query_qp(&self, qpn: Qpn) -> Result<QpAttributes, Error> {
        self.call(|engine| engine.query_qp(qpn))
    }

    fn post_send(&self, qpn: Qpn, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        self.progress.with(|nic| {
            let posted = post_each(requests, |request| nic.engine.post_send(qpn, request));
            nic.transmit();
            posted
        })
    }

    fn post_recv(&self, qpn: Qpn, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        self.progress.with(|nic| post_each(requests, |request| nic.engine.post_recv(qpn, request)))
    }
}
