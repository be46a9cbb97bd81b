//! The soft backend: the transport engine on a link.

mod buffer;
mod cm;
mod echo;
mod nic;
mod progress;
mod raw;
mod simulated;
mod stats;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use softrnic_link::{Link, Neighbours, Worker};
use softrnic_qp::{AhId, Config, CqId, DomainId, Engine, QpInit};

use self::buffer::Buffer;
use self::nic::{Clock, Nic};
use self::progress::Progress;
pub use self::raw::Raw;
pub use self::simulated::Simulated;
use crate::backend::{Backend, Polled, Registered};
use crate::notices::Notices;
use crate::{
    Access, Completion, Counters, DeviceOptions, Error, Gid, LinkError, Lkey, Notify, Pkey, Port,
    PostError, QpAttributes, QpStatus, Qpn, Recovery, RecvRequest, Refusal, Rkey, Route,
    SendRequest, SrqAttributes, SrqId, Tcp, WindowType, limits,
};

const PAGE: u64 = 4096;

pub(crate) struct Soft {
    port: Port,
    pkeys: Vec<Pkey>,
    _stats: Option<Worker>,
    progress: Arc<Progress>,
    neighbours: Option<Neighbours>,
    tcp: Option<Tcp>,
    notices: Arc<Notices>,
    /// Regions get addresses of their own, which tell a peer nothing of this process's.
    next_address: AtomicU64,
}

impl Soft {
    pub(crate) fn open(options: &DeviceOptions) -> Result<Self, Error> {
        if options.pkeys.is_empty() || options.pkeys.len() > limits::PKEYS {
            return Err(Refusal::Invalid("the partition table needs from 1 to 128 entries").into());
        } else if options.device.is_some() {
            return Err(LinkError::Options("--device needs --backend system".into()).into());
        }
        let link = softrnic_link::open(&options.link)?;
        let soft = Self::on(link, options, Clock::Real(Instant::now()), random()?)?;
        Ok(Self {
            _stats: Some(stats::serve(Arc::clone(&soft.progress), soft.port.clone())?),
            ..soft
        })
    }

    fn on(
        mut link: Box<dyn Link>,
        options: &DeviceOptions,
        clock: Clock,
        seed: u64,
    ) -> Result<Self, Error> {
        let (port, pkeys, base) = (link.port().clone(), options.pkeys.clone(), link.base());
        let (neighbours, tcp) = (base.neighbours(), base.tcp());
        let mut config = Config::new(port.gid, seed);
        config.mtu = port.mtu;
        config.window_bytes = port.window_bytes;
        config.block = base.block();
        config.pkeys = pkeys.clone();
        config.resumed_read = options.resumed_read;
        // RoCEv1 has no IP header, and so no ECN.
        config.congestion =
            if port.roce_v1 { options.congestion.none() } else { options.congestion };
        config.line_rate =
            options.congestion.line_rate().or(base.line_rate()).unwrap_or(config.line_rate);
        config.priorities = base.priorities();
        config.adapts_to_loss = options.recovery == Recovery::Quick;
        let notices = Arc::new(Notices::new()?);
        let progress =
            Arc::new(Progress::start(Nic::new(config, link, clock, Arc::clone(&notices)))?);
        let next_address = AtomicU64::new(1 << 40);
        Ok(Self { port, pkeys, _stats: None, progress, neighbours, tcp, notices, next_address })
    }

    /// As on an RNIC, the next hop is found when a route is given, and not at its first packet.
    fn resolve(&self, route: Option<Route>) -> Result<(), Error> {
        let way = self.neighbours.as_ref().zip(route);
        Ok(way.map_or(Ok(()), |(neighbours, route)| neighbours.wait_for(route.gid))?)
    }

    /// What the connection manager has to say leaves at once, in case the device is about to close.
    /// As in [`Self::call`], what was held back leaves first.
    fn manage<T>(&self, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.progress.with(|nic| {
            nic.transmit();
            let result = verb(nic.engine_now());
            nic.transmit();
            result
        })
    }

    /// What was held back leaves first, since the verb may end its queue pair or its region.
    fn call<T>(&self, verb: impl FnOnce(&mut Engine) -> Result<T, Refusal>) -> Result<T, Error> {
        Ok(self.progress.with(|nic| {
            nic.transmit();
            verb(nic.engine_now())
        })?)
    }

    /// Posts that follow each other wait for a full turn or the next poll, and share a system call.
    fn post<T>(&self, qpn: Qpn, verb: impl FnOnce(&mut Engine) -> T) -> T {
        self.progress.with(|nic| {
            let now = nic.now();
            nic.engine.set_time(now);
            nic.echo.note_post(now);
            let result = verb(&mut nic.engine);
            if !(self.progress.is_polled() && nic.engine.is_streaming(qpn)) {
                nic.transmit_at(now);
            }
            result
        })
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
        self.progress.with(|nic| nic.counters())
    }

    fn warnings(&self) -> Vec<String> {
        self.progress.with(|nic| nic.report().warnings)
    }

    fn notices(&self) -> &Notices {
        &self.notices
    }

    fn clock(&self) -> Duration {
        self.progress.with(|nic| nic.now().since_start())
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
        self.progress
            .with(|nic| post_each(requests, |request| nic.engine.post_srq_recv(srq, request)))
    }

    fn create_ah(&self, domain: DomainId, route: Route) -> Result<AhId, Error> {
        self.resolve(Some(route))?;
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

    /// Completions that are waiting go first. They free the receives that new packets will need.
    /// But a long backlog of them must not stop the device.
    fn poll_cq(&self, cq: CqId, into: &mut Vec<Completion>, most: usize) -> Result<Polled, Error> {
        self.progress.with(|nic| {
            // Once an armed queue is empty, the program is going to sleep.
            if !nic.engine.cq_is_armed(cq) {
                self.progress.take_over();
            }
            let completions = nic.engine.poll_cq(cq, into, most)?;
            if completions > 0 {
                return Ok(Polled { completions, moved_packets: nic.is_overdue() && nic.turn() });
            }
            let (now, before) = (nic.now(), nic.engine.messages());
            let may_hold = self.progress.is_polled() && !nic.engine.has_packets();
            nic.echo.note_poll();
            let received = nic.receive(now);
            let completions = nic.engine.poll_cq(cq, into, most)?;
            let has_message = nic.engine.messages() > before;
            if has_message && nic.echo.note_message(now) && may_hold {
                return Ok(Polled { completions, moved_packets: true });
            }
            if !nic.transmit() {
                return Ok(Polled { completions, moved_packets: received });
            }
            // A datagram completes as it is sent. An overrun is reported by the next poll.
            let more = nic.engine.poll_cq(cq, into, most - completions).unwrap_or(0);
            Ok(Polled { completions: completions + more, moved_packets: true })
        })
    }

    fn await_completions(&self, cq: CqId, timeout: Duration) {
        self.progress.block_while(timeout, |nic| nic.engine.cq_is_idle(cq));
    }

    fn arm_cq(&self, cq: CqId, notify: Notify) -> Result<(), Error> {
        self.progress.hand_back();
        self.call(|engine| engine.arm_cq(cq, notify))
    }

    fn hand_back(&self) {
        self.progress.hand_back();
    }

    fn create_qp(&self, init: QpInit) -> Result<Qpn, Error> {
        self.call(|engine| engine.create_qp(init))
    }

    fn destroy_qp(&self, qpn: Qpn) -> Result<(), Error> {
        self.progress.with(|nic| {
            nic.engine.groups_of(qpn).into_iter().try_for_each(|group| nic.detach(qpn, group))
        })?;
        Ok(self.manage(|engine| engine.destroy_qp(qpn))?)
    }

    fn modify_qp(&self, qpn: Qpn, change: &QpAttributes) -> Result<(), Error> {
        self.resolve(change.route)?;
        self.call(|engine| engine.modify_qp(qpn, change))
    }

    fn query_qp(&self, qpn: Qpn) -> Result<QpAttributes, Error> {
        self.call(|engine| engine.query_qp(qpn))
    }

    fn qp_status(&self, qpn: Qpn) -> Result<QpStatus, Error> {
        self.call(|engine| engine.queue_pair(qpn))
    }

    fn attach(&self, qpn: Qpn, group: Gid) -> Result<(), Error> {
        self.progress.with(|nic| nic.attach(qpn, group))
    }

    fn detach(&self, qpn: Qpn, group: Gid) -> Result<(), Error> {
        self.progress.with(|nic| nic.detach(qpn, group))
    }

    fn post_send(&self, qpn: Qpn, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        let posted = self.post(qpn, |engine| engine.post_list(qpn, requests));
        posted.map_err(|(posted, refusal)| PostError { posted, cause: refusal.into() })
    }

    fn post_recv(&self, qpn: Qpn, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        self.progress.with(|nic| {
            let engine = nic.engine_now();
            post_each(requests, |request| engine.post_recv(qpn, request))
        })
    }
}
