//! Being a host, for an address that the kernel lacks.
//!
//! smoltcp answers ARP, NDP and ping, and runs TCP, on a thread of its own. It keeps its neighbours
//! to itself, so `discover.rs` finds the next hops for RoCE.

mod discover;
mod membership;
mod tcp;
mod wire;

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use smoltcp::iface::{Config, Interface};
use smoltcp::time::Instant as Tick;
use smoltcp::wire::{EthernetAddress, IpCidr};
use softrnic_packet::{Gid, Mac};

use self::membership::Memberships;
use self::tcp::Connections;
pub use self::tcp::{Tcp, TcpListener};
use self::wire::Device;
pub(crate) use self::wire::Wire;
use crate::frame::Identity;
use crate::neighbour::{Keeper, hairpin, silence};
use crate::{Error, Neighbours, interface};

const RETRY: Duration = Duration::from_millis(200);
/// How long closing waits for TCP to deliver what was written.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) struct Network {
    pub(crate) name: String,
    pub(crate) prefix: u8,
    pub(crate) gateway: Option<IpAddr>,
    /// The kernel's addresses at our own end of the wire.
    pub(crate) beside: Vec<IpAddr>,
    pub(crate) mtu: u32,
}

/// Hands the host a frame that came in through a tap.
pub(crate) struct Forwarder(Sender<Vec<u8>>, Neighbours);

impl Forwarder {
    pub(crate) fn forward(&self, frame: &[u8]) {
        // In a flood, frames are lost.
        let _ = self.0.try_send(frame.into());
        self.1.wake();
    }
}

/// Has the host tell the network which groups it is in.
pub(crate) struct Announcer(Sender<(Gid, bool)>, Neighbours);

impl Announcer {
    pub(crate) fn set(&self, group: Gid, is_member: bool) {
        // The host ends only with its link.
        let _ = self.0.send((group, is_member));
        self.1.wake();
    }
}

/// A link's ways into its host.
pub(crate) struct Handles {
    pub(crate) tcp: Tcp,
    pub(crate) forwarder: Option<Forwarder>,
    pub(crate) announcer: Announcer,
}

struct Host {
    identity: Identity,
    network: Network,
    /// The addresses that are reached without the gateway.
    local: IpCidr,
    device: Device,
    interface: Interface,
    connections: Connections,
    neighbours: Neighbours,
    memberships: Memberships,
    announcements: Receiver<(Gid, bool)>,
}

pub(crate) fn start(
    identity: Identity,
    network: Network,
    wire: Wire,
) -> Result<(Keeper, Handles), Error> {
    let neighbours = Neighbours::new(identity.gid, RETRY)?;
    let (forward, forwarded) = bounded(1024);
    let forwarder = matches!(wire, Wire::Tap(_)).then(|| Forwarder(forward, neighbours.clone()));
    let (announce, announcements) = unbounded();
    let mut device = Device::new(identity, wire, forwarded, network.mtu);
    // Without a gateway, every address is a neighbour.
    let prefix = if network.gateway.is_some() { network.prefix } else { 0 };
    let local = IpCidr::new(identity.gid.ip().into(), prefix);
    let interface = configure(&mut device, identity.mac, local, network.gateway)?;
    let (connections, tcp) = Connections::new(neighbours.clone());
    let host = Host {
        identity,
        network,
        local,
        device,
        interface,
        connections,
        neighbours: neighbours.clone(),
        memberships: memberships(identity),
        announcements,
    };
    let handles = Handles { tcp, forwarder, announcer: Announcer(announce, neighbours.clone()) };
    Ok((Keeper::start(neighbours, || host.run())?, handles))
}

fn configure(
    device: &mut Device,
    mac: Mac,
    local: IpCidr,
    gateway: Option<IpAddr>,
) -> Result<Interface, Error> {
    let mut config = Config::new(EthernetAddress(mac.0).into());
    config.random_seed = fastrand::u64(..);
    let mut interface = Interface::new(config, device, Tick::now());
    // Without a link-local address, answers to link-local neighbours would go to the gateway.
    let is_global_ipv6 =
        matches!(local, IpCidr::Ipv6(cidr) if !cidr.address().is_unicast_link_local());
    let link_local = is_global_ipv6.then(|| IpCidr::new(link_local(mac).into(), 64));
    // Both tables are empty, so there is room.
    interface.update_ip_addrs(|addresses| addresses.extend([local].into_iter().chain(link_local)));
    let _ = match gateway {
        Some(IpAddr::V4(ip)) if local.contains_addr(&ip.into()) => {
            interface.routes_mut().add_default_ipv4_route(ip)
        }
        Some(IpAddr::V6(ip)) if local.contains_addr(&ip.into()) || ip.is_unicast_link_local() => {
            interface.routes_mut().add_default_ipv6_route(ip)
        }
        Some(ip) => {
            return Err(Error::Options(format!(
                "the gateway {ip} is not in {local}: give the address its prefix, as in \
                 --addr {}/16",
                local.address()
            )));
        }
        None => Ok(None),
    };
    Ok(interface)
}

/// A switch that snoops has to pass on the NDP questions for an IPv6 address.
fn memberships(identity: Identity) -> Memberships {
    let IpAddr::V6(own) = identity.gid.ip() else {
        return Memberships::new(identity.gid.ip(), identity.mac);
    };
    let source = if own.is_unicast_link_local() { own } else { link_local(identity.mac) };
    let mut memberships = Memberships::new(source.into(), identity.mac);
    for ip in [own, source] {
        memberships.set(Gid(discover::solicited(ip).octets()), true);
    }
    memberships
}

/// By modified EUI-64.
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

impl Host {
    fn run(mut self) {
        self.device.send(&discover::announcement(self.station()));
        let mut deadline = None;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let is_closing = self.neighbours.is_closing();
            self.poll(is_closing);
            if is_closing && self.connections.are_flushed() {
                return;
            }
            deadline = deadline.or(is_closing.then(|| Instant::now() + LINGER));
            self.sleep(is_closing);
        }
    }

    fn sleep(&mut self, is_closing: bool) {
        let tcp = self.interface.poll_delay(Tick::now(), &self.connections.sockets);
        let delays =
            [tcp.map(Duration::from), self.memberships.delay(), is_closing.then_some(RETRY)];
        let waker = self.neighbours.waker();
        let mut watched = vec![waker.watch()];
        watched.extend(self.device.watch());
        watched.extend(self.connections.watch());
        waker.sleep_among(&mut watched, delays.into_iter().flatten().min());
    }

    fn poll(&mut self, is_closing: bool) {
        self.connections.open(&mut self.interface);
        for peer in self.neighbours.take_questions() {
            self.ask(peer);
        }
        for frame in self.device.fetch() {
            if !self.memberships.hear_query(&frame) {
                self.overhear(&frame);
                self.device.arrived.push_back(frame);
            }
        }
        self.interface.poll(Tick::now(), &mut self.device, &mut self.connections.sockets);
        self.connections.pump(is_closing);
        self.interface.poll(Tick::now(), &mut self.device, &mut self.connections.sockets);
        for (group, is_member) in self.announcements.try_iter() {
            self.memberships.set(group, is_member);
        }
        for report in self.memberships.reports() {
            self.device.send(&report);
        }
    }

    fn station(&self) -> discover::Station {
        (self.identity.gid.ip(), self.identity.mac)
    }

    fn overhear(&mut self, frame: &[u8]) {
        if let Some((ip, mac)) = discover::claim(frame) {
            self.learn(ip, mac);
        } else if let Some((ip, mac)) = discover::caller(frame, self.station()) {
            // smoltcp drops an answer whose next hop it does not know yet, so it is told first.
            let introduction = discover::answer((self.next_hop(ip.into()), mac), self.station());
            self.device.arrived.push_back(introduction);
        }
    }

    fn next_hop(&self, peer: Gid) -> IpAddr {
        let is_local =
            self.local.contains_addr(&peer.ip().into()) || interface::is_link_local(peer.ip());
        match self.network.gateway {
            Some(gateway) if !is_local => gateway,
            _ => peer.ip(),
        }
    }

    fn ask(&mut self, peer: Gid) {
        let hop = self.next_hop(peer);
        let advice = if self.network.gateway.is_none() {
            "; behind a router, it needs --gateway"
        } else {
            ""
        };
        let reason = match self.network.beside.contains(&hop) {
            true => hairpin(&self.network.name),
            false => silence(hop, &self.network.name) + advice,
        };
        self.neighbours.answer(peer, Err(reason));
        self.device.send(&discover::question(self.station(), hop));
    }

    fn learn(&mut self, ip: IpAddr, mac: Mac) {
        if ip == self.identity.gid.ip() && mac != self.identity.mac {
            self.neighbours
                .warn(format!("{mac} also answers for {ip}: choose a free address (--addr)"));
        } else if Some(ip) == self.network.gateway {
            let behind =
                self.neighbours.peers().into_iter().filter(|&peer| self.next_hop(peer) == ip);
            behind.for_each(|peer| self.neighbours.answer(peer, Ok(mac)));
        } else if self.next_hop(ip.into()) == ip {
            self.neighbours.answer(ip.into(), Ok(mac));
        }
        // A router asks for us from its link-local address, which may be our only sign that it
        // has moved. Link-local hosts keep quiet, or two of them would prompt each other for ever.
        if let Some(gateway) = self.network.gateway.filter(|&gateway| gateway != ip)
            && interface::is_link_local(ip)
            && !interface::is_link_local(self.identity.gid.ip())
        {
            self.device.send(&discover::question(self.station(), gateway));
        }
    }
}
