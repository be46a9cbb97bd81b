//! Binding an identifier, and resolving its peer.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use libc::{EADDRINUSE, EADDRNOTAVAIL, sockaddr};
use nix::sys::socket::{SockaddrIn, SockaddrIn6, SockaddrLike, SockaddrStorage};
use softrnic_packet::cm::ServiceId;
use softrnic_qp::{EPHEMERAL_PORTS, service};
use softrnic_verbs::abi::*;
use softrnic_verbs::{Backend, Gid};

use super::events::{News, complete};
use super::id::{Id, State};
use super::registry::context_and_domain;
use crate::edge::{Failure, Outcome, given, invalid, or_minus_one, require, set};
use crate::remarks::tell;

/// Nothing, if it is null or has no family.
///
/// # Safety
/// The caller's word that it is as long as its family says.
pub(super) unsafe fn read_address(address: *const sockaddr) -> Outcome<Option<SocketAddr>> {
    // SAFETY: as above.
    unsafe {
        match address.as_ref().map(|address| c_int::from(address.sa_family)) {
            None | Some(libc::AF_UNSPEC) => Ok(None),
            Some(libc::AF_INET) => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Ok(Some(SockaddrIn::from(address).into()))
            }
            Some(libc::AF_INET6) => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Ok(Some(SockaddrIn6::from(address).into()))
            }
            _ => Err(Failure::Plain(libc::EAFNOSUPPORT, "an address is IPv4 or IPv6")),
        }
    }
}

/// With its length.
pub(super) fn storage(address: SocketAddr) -> ([u64; 16], u32) {
    let address = SockaddrStorage::from(address);
    let mut words = [0u64; 16];
    // SAFETY: both are a `sockaddr_storage` long.
    unsafe {
        words.as_mut_ptr().cast::<u8>().copy_from(address.as_ptr().cast(), address.len() as usize)
    };
    (words, address.len())
}

const PORT_TAKEN: Failure = Failure::Plain(EADDRINUSE, "that port is taken");

impl Id {
    /// Shows the program its addresses; and its device, unless it is bound to every address.
    pub(super) fn show(&self, state: &State) -> Outcome {
        let stored =
            |address: Option<SocketAddr>| address.map_or([0; 16], |address| storage(address).0);
        set!(self, route.addr.src_storage = stored(state.source));
        set!(self, route.addr.dst_storage = stored(state.destination));
        if state.source.is_some_and(|source| !source.ip().is_unspecified()) {
            let (context, pd) = context_and_domain(self.host)?;
            let [sgid, dgid] =
                [self.host.gid(), state.destination.map_or(Gid([0; 16]), |peer| peer.ip().into())]
                    .map(|Gid(raw)| ibv_gid { raw });
            let pkey = self.host.device.pkeys()[0].0.to_be();
            set!(self, route.addr.addr = rdma_ib_addr { sgid, dgid, pkey });
            set!(self, verbs = context.pointer());
            set!(self, pd = pd.pointer());
            set!(self, port_num = 1);
        }
        Ok(())
    }

    /// As in Linux, loopback stands for the device's own address.
    fn is_here(&self, address: IpAddr) -> bool {
        let own = self.host.gid().ip();
        let is_another_host = own.is_loopback() && own.is_ipv4() == address.is_ipv4();
        address.is_unspecified()
            || address.is_loopback() && !is_another_host
            || Gid::from(address) == self.host.gid()
    }

    /// The device has one IP version, so nothing comes to a listener that is only for the other.
    fn is_deaf(&self, state: &State, address: SocketAddr) -> bool {
        state.is_for_one_family && address.is_ipv4() != self.host.gid().is_ipv4()
    }

    /// A port that several may bind is taken by the one that listens.
    pub(super) fn claim_to_listen(&self, state: &mut State) -> Outcome<Option<ServiceId>> {
        if let Some(source) = state.source
            && state.claim.is_none()
            && !self.is_deaf(state, source)
        {
            let service = service(self.qp_type(), source.port());
            require(self.host.device.claim(service)?, PORT_TAKEN)?;
            state.claim = Some(service);
        }
        Ok(state.claim)
    }

    pub(super) fn bind(&self, state: &mut State, mut address: SocketAddr) -> Outcome {
        require(state.source.is_none(), invalid("the identifier is bound already"))?;
        require(
            self.is_here(address.ip()),
            Failure::Plain(EADDRNOTAVAIL, "that is not the device's address (see --addr)"),
        )?;
        if address.port() != 0 && (state.reuses_address || self.is_deaf(state, address)) {
            state.source = Some(address);
            return self.show(state);
        }
        let choices = match address.port() {
            0 => std::iter::repeat_with(|| fastrand::u16(EPHEMERAL_PORTS)).take(256).collect(),
            port => vec![port],
        };
        for port in choices {
            if self.host.device.claim(service(self.qp_type(), port))? {
                address.set_port(port);
                state.claim = Some(service(self.qp_type(), port));
                state.source = Some(address);
                return self.show(state);
            }
        }
        Err(PORT_TAKEN)
    }

    pub(super) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        mut peer: SocketAddr,
    ) -> Outcome {
        let _held = self.mailing.hold();
        let mut state = self.state.lock();
        let own = self.host.gid().ip();
        require(
            state.destination.is_none() && !state.is_listening,
            invalid("the identifier has a peer already, or listens"),
        )?;
        if let Some(source) = source
            && state.source.is_none()
            && (source.port() != 0 || !self.is_here(source.ip()))
        {
            self.bind(&mut state, source)?;
        }
        if peer.ip().is_unspecified()
            || peer.ip().is_loopback() && !(own.is_loopback() && own.is_ipv4() == peer.is_ipv4())
        {
            peer = (own, peer.port()).into();
        }
        let news = match self.find_way(peer.ip()) {
            Ok(()) => {
                let port = state
                    .source
                    .map_or_else(|| fastrand::u16(EPHEMERAL_PORTS), |source| source.port());
                state.source = Some((own, port).into());
                state.destination = Some(peer);
                self.show(&state)?;
                News::Plain(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
            }
            Err(failure) => News::Plain(RDMA_CM_EVENT_ADDR_ERROR, -failure.errno()),
        };
        drop(state);
        self.mailing.send(news);
        complete(self)
    }

    fn find_way(&self, peer: IpAddr) -> Outcome {
        let own = self.host.gid().ip();
        if own.is_ipv4() != peer.to_canonical().is_ipv4()
            || own.is_loopback() && !peer.is_loopback() && !peer.is_multicast()
        {
            tell(format_args!(
                "{peer} cannot be reached from {own}: give `softrnic run` an --addr that \
                 leads there"
            ));
            return Err(Failure::Plain(libc::ENETUNREACH, "there is no route"));
        }
        if !peer.is_multicast() {
            self.host.device.resolve(peer.into())?;
        }
        Ok(())
    }

    pub(super) fn show_path(&self, state: &mut State) -> Outcome {
        let peer = state.destination.ok_or(invalid("resolve the address first"))?;
        let path = state.path.insert(Box::new(ibv_sa_path_rec {
            sgid: ibv_gid { raw: self.host.gid().0 },
            dgid: ibv_gid { raw: Gid::from(peer.ip()).0 },
            hop_limit: 64,
            traffic_class: state.options.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: self.host.device.pkeys()[0].0.to_be(),
            mtu: self.host.device.port().mtu.code(),
            ..Default::default()
        }));
        set!(self, route.path_rec = &raw mut **path);
        set!(self, route.num_paths = 1);
        Ok(())
    }

    pub(super) fn resolve_route(&self) -> Outcome {
        let _held = self.mailing.hold();
        self.show_path(&mut self.state.lock())?;
        self.mailing.send(News::Plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
        complete(self)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: Option<&Id>, address: *const sockaddr) -> c_int {
    or_minus_one(|| {
        let id = Id::live(id)?;
        // SAFETY: the caller's word.
        let address = given(unsafe { read_address(address)? })?;
        id.bind(&mut id.state.lock(), address)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: Option<&Id>,
    source: *const sockaddr,
    peer: *const sockaddr,
    _timeout: c_int,
) -> c_int {
    // SAFETY: the caller's word.
    or_minus_one(|| unsafe {
        Id::live(id)?.resolve_address(read_address(source)?, given(read_address(peer)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: Option<&Id>, _timeout: c_int) -> c_int {
    or_minus_one(|| Id::live(id)?.resolve_route())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: &Id) -> u16 {
    id.state.lock().source.map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: &Id) -> u16 {
    id.state.lock().destination.map_or(0, |address| address.port().to_be())
}
