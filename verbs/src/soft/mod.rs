//! The soft backend: the transport engine on a link.

mod buffer;
mod cm;
mod nic;
mod reactor;
mod simulated;
mod stats;
mod tx_queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use softrnic_link::{Link, Neighbours, Role, Worker};
use softrnic_packet::cm::ServiceId;
use softrnic_qp::{AhId, Config, CqId, DomainId, Engine, QpInit};

use self::buffer::Buffer;
use self::nic::{Clock, Nic};
use self::reactor::{EventHandler, Reactor};
pub use self::simulated::Simulated;
use crate::backend::{Backend, Polled, Registered};
use crate::notifications::Notifications;
use crate::{
    Access, Completion, Counters, DeviceOptions, Error, Gid, LinkError, Lkey, Notify, Pkey, Port,
    PostError, QpAttributes, QpStatus, Qpn, Recovery, RecvRequest, Refusal, Rkey, Route,
    SendRequest, SrqAttributes, SrqId, Tcp, WindowType, limits,
};

const PAGE: u64 = 4096;
/// One message of 64 KiB, with what its packets cost beyond that.
const INITIAL_WINDOW_BYTES: u32 = 80 << 10;

/// A device, on plain handles. The Rust API and the C library both keep their objects above it.
pub struct Soft {
    port: Port,
    pkeys: Vec<Pkey>,
    _stats: Option<Worker>,
    reactor: Arc<Reactor>,
    neighbours: Option<Neighbours>,
    tcp: Option<Tcp>,
    notifications: Arc<Notifications>,
    /// Regions get addresses of their own, which tell a peer nothing of this process's.
    next_address: AtomicU64,
}

impl Soft {
    /// Without `on_events`, they go to the Rust API's queues. It is called with the device locked,
    /// and has to take them all.
    pub fn open(options: &DeviceOptions, on_events: Option<EventHandler>) -> Result<Self, Error> {
        if options.pkeys.is_empty() || options.pkeys.len() > limits::PKEYS {
            return Err(Refusal::Invalid("the partition table needs from 1 to 128 entries").into());
        } else if options.device.is_some() {
            return Err(LinkError::Options("--device needs --backend system".into()).into());
        }
        let link = softrnic_link::open(&options.link, Role::Device)?;
        let soft = Self::on(link, options, Clock::Real(Instant::now()), random()?, on_events)?;
        let Port { gid, kind, .. } = soft.port;
        tracing::info!(address = %gid, link = %kind, "device opened");
        Ok(Self {
            _stats: Some(stats::serve(Arc::clone(&soft.reactor), soft.port.clone())?),
            ..soft
        })
    }

    fn on(
        mut link: Box<dyn Link>,
        options: &DeviceOptions,
        clock: Clock,
        seed: u64,
        on_events: Option<EventHandler>,
    ) -> Result<Self, Error> {
        let (port, pkeys, base) = (link.port().clone(), options.pkeys.clone(), link.base());
        let (neighbours, tcp) = (base.neighbours(), base.tcp());
        let mut config = Config::new(port.gid, seed);
        config.mtu = port.mtu;
        config.window_bytes = port.window_bytes;
        config.initial_window_bytes = INITIAL_WINDOW_BYTES;
        config.qpn_prefix = base.qpn_prefix();
        config.pkeys = pkeys.clone();
        config.resumed_read = options.resumed_read;
        // RoCEv1 has no IP header, and so no ECN.
        config.congestion =
            if port.roce_v1 { options.congestion.none() } else { options.congestion };
        config.line_rate =
            options.congestion.line_rate().or(base.line_rate()).unwrap_or(config.line_rate);
        config.priorities = base.priorities();
        config.adapts_to_loss = options.recovery == Recovery::Quick;
        config.expects_loss = options.link.faults.loses_packets();
        let notifications = Arc::new(Notifications::new()?);
        let on_events = on_events.unwrap_or_else(|| post_to(Arc::clone(&notifications)));
        let reactor = Arc::new(Reactor::start(Nic::new(config, link, clock), on_events)?);
        let next_address = AtomicU64::new(1 << 40);
        Ok(Self {
            port,
            pkeys,
            _stats: None,
            reactor,
            neighbours,
            tcp,
            notifications,
            next_address,
        })
    }

    /// As on an RNIC, the next hop is found when a route is given, and not at its first packet.
    pub fn resolve(&self, peer: Gid) -> Result<(), Error> {
        Ok(self.neighbours.as_ref().map_or(Ok(()), |neighbours| neighbours.wait_for(peer))?)
    }

    /// Posts that were waiting leave first, since the verb may end their queue pair or region. What
    /// the verb has to say leaves at once, in case the device is about to close.
    pub fn with_engine<T>(&self, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.reactor.with(|nic| {
            let now = nic.now();
            nic.transmit(now);
            nic.engine.set_time(now);
            let result = verb(&mut nic.engine);
            nic.transmit(now);
            result
        })
    }

    fn call<T>(&self, verb: impl FnOnce(&mut Engine) -> Result<T, Refusal>) -> Result<T, Error> {
        Ok(self.with_engine(verb)?)
    }

    /// Uses the engine to post to the send queue of `qpn`.
    pub fn post<T>(&self, qpn: Qpn, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.reactor.post(qpn, verb)
    }

    /// The same for receives, which leaves nothing to send.
    pub fn post_receives<T>(&self, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.reactor.with(|nic| verb(nic.engine_now()))
    }

    /// Takes a port of the connection manager, if no other process on the address has it.
    pub fn claim(&self, service: ServiceId) -> Result<bool, Error> {
        Ok(self.reactor.with(|nic| nic.base().claim(service))?)
    }

    /// Gives it back.
    pub fn release(&self, service: ServiceId) {
        self.reactor.with(|nic| nic.base().release(service));
    }

    /// Sends what waits, also behind a fault, but takes no longer than `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let end = self.reactor.with(|nic| nic.now()) + timeout;
        while let Some(wait) = self.reactor.with(|nic| {
            let now = nic.now();
            nic.poll(now);
            let due = if nic.can_send() { Some(now) } else { nic.link_deadline() };
            due.filter(|&due| due.max(now) < end).map(|due| due.since(now))
        }) {
            // A full ring may have room much sooner.
            std::thread::sleep(wait.min(Duration::from_millis(1)));
        }
    }
}

fn post_to(notifications: Arc<Notifications>) -> EventHandler {
    Box::new(move |engine| {
        while let Some(event) = engine.poll_event() {
            notifications.post(event);
        }
        while engine.poll_first_drop().is_some() || engine.poll_connection_news().is_some() {}
    })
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

#[expect(private_interfaces, reason = "only the C library sees it, and makes no use of those")]
impl Backend for Soft {
    fn port(&self) -> &Port {
        &self.port
    }

    fn gids(&self) -> Vec<Gid> {
        vec![self.port.gid; 2]
    }

    fn pkeys(&self) -> &[Pkey] {
        &self.pkeys
    }

    fn tcp(&self) -> Option<&Tcp> {
        self.tcp.as_ref()
    }

    fn counters(&self) -> Counters {
        self.reactor.with(|nic| nic.counters())
    }

    fn warnings(&self) -> Vec<String> {
        self.reactor.with(|nic| nic.report().warnings)
    }

    fn notifications(&self) -> &Notifications {
        &self.notifications
    }

    fn clock(&self) -> Duration {
        self.reactor.with(|nic| nic.now().since_start())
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
        address: Option<u64>,
        length: usize,
        access: Access,
    ) -> Result<Registered, Error> {
        let buffer = Buffer::zeroed(length)?;
        let address = address.unwrap_or_else(|| {
            self.next_address.fetch_add((length as u64 + 1).next_multiple_of(PAGE), Relaxed)
        });
        let keys =
            self.call(|engine| engine.register(domain, address, Box::new(buffer.clone()), access))?;
        Ok(Registered { address, keys, memory: Box::new(buffer) })
    }

    fn reregister(
        &self,
        lkey: Lkey,
        domain: DomainId,
        address: u64,
        access: Access,
    ) -> Result<(), Error> {
        self.call(|engine| engine.reregister(lkey, domain, address, None, access))
    }

    fn deregister(&self, lkey: Lkey) -> Result<(), Error> {
        self.call(|engine| {
            engine.unbind_windows(lkey);
            engine.deregister(lkey)
        })
    }

    fn create_window(&self, domain: DomainId, kind: WindowType) -> Result<Rkey, Error> {
        self.call(|engine| engine.create_window(domain, kind))
    }

    fn destroy_window(&self, rkey: Rkey) -> Result<(), Error> {
        self.call(|engine| engine.destroy_window(rkey))
    }

    fn create_srq(&self, domain: DomainId, attributes: SrqAttributes) -> Result<SrqId, Error> {
        self.call(|engine| engine.create_srq(domain, attributes))
    }

    fn destroy_srq(&self, srq: SrqId) -> Result<(), Error> {
        self.call(|engine| engine.destroy_srq(srq))
    }

    fn modify_srq(&self, srq: SrqId, attributes: SrqAttributes) -> Result<(), Error> {
        self.call(|engine| engine.modify_srq(srq, attributes))
    }

    fn query_srq(&self, srq: SrqId) -> Result<SrqAttributes, Error> {
        self.call(|engine| engine.query_srq(srq))
    }

    fn post_srq_recv(&self, srq: SrqId, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        self.post_receives(|engine| {
            post_each(requests, |request| engine.post_srq_recv(srq, request))
        })
    }

    fn create_ah(&self, domain: DomainId, route: Route) -> Result<AhId, Error> {
        self.resolve(route.gid)?;
        self.call(|engine| engine.create_ah(domain, route))
    }

    fn destroy_ah(&self, ah: AhId) -> Result<(), Error> {
        self.call(|engine| engine.destroy_ah(ah))
    }

    fn create_cq(&self, depth: u32) -> Result<CqId, Error> {
        self.call(|engine| engine.create_cq(depth))
    }

    fn resize_cq(&self, cq: CqId, depth: u32) -> Result<(), Error> {
        self.call(|engine| engine.resize_cq(cq, depth))
    }

    fn destroy_cq(&self, cq: CqId) -> Result<(), Error> {
        self.call(|engine| engine.destroy_cq(cq))
    }

    fn poll_cq(&self, cq: CqId, into: &mut Vec<Completion>, most: usize) -> Result<Polled, Error> {
        self.reactor.poll_cq(cq, into, most)
    }

    fn await_completions(&self, cq: CqId, timeout: Duration) {
        self.reactor.block_while(timeout, |nic| nic.engine.cq_is_idle(cq));
    }

    fn arm_cq(&self, cq: CqId, notify: Notify) -> Result<(), Error> {
        self.call(|engine| engine.arm_cq(cq, notify))?;
        self.reactor.stop_polling();
        Ok(())
    }

    fn stop_polling(&self) {
        self.reactor.stop_polling();
    }

    fn create_qp(&self, init: QpInit) -> Result<Qpn, Error> {
        self.call(|engine| engine.create_qp(init))
    }

    fn destroy_qp(&self, qpn: Qpn) -> Result<(), Error> {
        self.reactor.with(|nic| {
            nic.engine.groups_of(qpn).into_iter().try_for_each(|group| nic.detach(qpn, group))
        })?;
        Ok(self.with_engine(|engine| engine.destroy_qp(qpn))?)
    }

    fn modify_qp(&self, qpn: Qpn, change: &QpAttributes) -> Result<(), Error> {
        change.route.map(|route| self.resolve(route.gid)).transpose()?;
        self.call(|engine| engine.modify_qp(qpn, change))
    }

    fn query_qp(&self, qpn: Qpn) -> Result<QpAttributes, Error> {
        self.call(|engine| engine.query_qp(qpn))
    }

    fn qp_status(&self, qpn: Qpn) -> Result<QpStatus, Error> {
        self.call(|engine| engine.queue_pair(qpn))
    }

    fn attach(&self, qpn: Qpn, group: Gid) -> Result<(), Error> {
        self.reactor.with(|nic| nic.attach(qpn, group))
    }

    fn detach(&self, qpn: Qpn, group: Gid) -> Result<(), Error> {
        self.reactor.with(|nic| nic.detach(qpn, group))
    }

    fn post_send(&self, qpn: Qpn, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        let posted = self.post(qpn, |engine| engine.post_list(qpn, requests));
        posted.map_err(|(posted, refusal)| PostError { posted, cause: refusal.into() })
    }

    fn post_recv(&self, qpn: Qpn, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        self.post_receives(|engine| post_each(requests, |request| engine.post_recv(qpn, request)))
    }
}
