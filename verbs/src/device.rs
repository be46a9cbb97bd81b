//! The device.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use softrnic_link::EventQueue;

use crate::backend::Backend;
use crate::soft::Soft;
use crate::system::System;
use crate::{
    BackendKind, CompletionChannel, CompletionQueue, Counters, DeviceOptions, Error, Event, Gid,
    Listener, Pkey, Port, ProtectionDomain, QpType, Tcp,
};

/// An open RDMA device with one port: `ibv_context`.
///
/// ```
/// # use softrnic_verbs::*;
/// let device = Device::open(&DeviceOptions::default())?;
/// assert!(device.port().gid.ip().is_loopback());
/// assert_eq!(device.counters().packets_sent, 0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Backend>);

impl Device {
    /// `ibv_open_device`. It stays open until the last object made from it is dropped.
    pub fn open(options: &DeviceOptions) -> Result<Self, Error> {
        Ok(Self(match options.backend {
            BackendKind::Soft => Arc::new(Soft::open(options, None)?),
            BackendKind::System => Arc::new(System::open(options)?),
        }))
    }

    /// `ibv_query_port`.
    pub fn port(&self) -> &Port {
        self.0.port()
    }

    /// `ibv_query_gid`: the GID table. A soft device has one address. That is at index 1, where rxe
    /// has its IPv4 address, and at index 0, which programs take by default.
    pub fn gids(&self) -> Vec<Gid> {
        self.0.gids()
    }

    /// `ibv_query_pkey`: the partition table, which `pkey_index` points into.
    pub fn pkeys(&self) -> &[Pkey] {
        self.0.pkeys()
    }

    /// TCP from and to the port's address, if the link owns it and so the kernel cannot.
    pub fn tcp(&self) -> Option<&Tcp> {
        self.0.tcp()
    }

    /// `ibv_alloc_pd`.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain, Error> {
        ProtectionDomain::new(&self.0)
    }

    /// `ibv_create_cq`, with room for `depth` completions.
    pub fn create_cq(&self, depth: u32) -> Result<CompletionQueue, Error> {
        CompletionQueue::new(&self.0, depth, None)
    }

    /// `ibv_create_comp_channel`.
    pub fn create_channel(&self) -> Result<CompletionChannel, Error> {
        Ok(CompletionChannel(Arc::new(
            EventQueue::new().map_err(crate::LinkError::during("create an event queue"))?,
        )))
    }

    /// `ibv_create_cq`, for a queue that notifies on `channel`.
    pub fn create_cq_on(
        &self,
        channel: &CompletionChannel,
        depth: u32,
    ) -> Result<CompletionQueue, Error> {
        CompletionQueue::new(&self.0, depth, Some(channel))
    }

    /// `rdma_listen`. RC and UC share their ports, and UD has its own. Port 0 picks one.
    pub fn listen(&self, qp_type: QpType, port: u16, backlog: u32) -> Result<Listener, Error> {
        Listener::new(&self.0, qp_type, port, backlog)
    }

    /// `ibv_get_async_event`. Up to 4,096 events wait to be taken; later ones are dropped.
    pub fn wait_event(&self, timeout: Duration) -> Option<Event> {
        self.0.notifications().wait_for_event(timeout)
    }

    /// `async_fd`: readable while [`wait_event`](Self::wait_event) has an event. Do not read from
    /// it.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.0.notifications().event_descriptor()
    }

    /// The time on the clock that stamps completions. It starts when the device is opened.
    pub fn clock(&self) -> Duration {
        self.0.clock()
    }

    /// Packets, retransmissions, NAKs and drops so far. The system backend has only those that
    /// the driver counts, for the whole port.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// Trouble below the transport that a person should hear of, such as a full disk under a
    /// capture or a peer with no route.
    pub fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(self.port()).finish()
    }
}
