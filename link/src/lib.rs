//! Links move batches of packets between an engine and the wire, and own the ICRC.
//!
//! Faults and capture are links that wrap another. The capture is outermost, so it shows what a
//! sniffer at this port would see, with the faults in the network beyond it:
//!
//! ```text
//! engine <-> capture <-> faults <-> auto, udp, shm, or frames on raw, xdp or tap
//! ```

mod auto;
mod batch;
mod cable;
mod capture;
mod error;
mod event_queue;
mod fault;
mod frame;
mod host;
mod interface;
mod neighbour;
mod options;
mod outer;
mod pauses;
mod poller;
mod recipient;
mod shm;
pub mod survey;
mod sys;
mod udp;
pub mod unix_socket;
mod wake;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use softrnic_packet::cm::ServiceId;
use softrnic_packet::{Gid, Mac, Mtu, Network, Pause};
use softrnic_qp::units::Rate;
use softrnic_qp::{Drops, Peer, Priorities, QpnPrefix, Room, Time};

pub use batch::Batch;
pub use cable::cable;
pub use error::Error;
pub use event_queue::{EventQueue, Readiness};
pub use fault::{Faults, FaultsError};
pub use host::{Tcp, TcpListener};
pub use neighbour::Neighbours;
pub use options::{Kind, Options, XdpMode};
pub use outer::Outer;
pub use poller::{Poller, Woken};
pub use sys::ask_for_short_slice;
pub use wake::Waker;
pub use worker::{Shift, Worker};

/// How soon to offer a batch again after [`Transmitted::Blocked`].
pub const TRANSMIT_RETRY: Duration = Duration::from_micros(100);
/// If the kernel takes none of a batch for this long, its sender should give it up.
pub const TRANSMIT_TIMEOUT: Duration = Duration::from_millis(100);
/// A GSO batch, or a TCP segment from this machine, can be as long as any IP datagram.
const LONGEST_FRAME: usize = (1 << 16) + 128;

/// A whole PAUSE or PFC frame.
pub type PauseFrame = [u8; Pause::FRAME_LEN];

/// What has become of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Transmitted {
    /// Each packet is sent, or counted as lost.
    All,
    /// The kernel's transmit queue is full. The link keeps nothing: offer the same batch again.
    Blocked,
}

/// Who uses a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// An engine, which answers all that it reads.
    Device,
    /// A test of a device. It sees every ICRC, and its silence lets the device time out.
    Tester,
}

/// A way to the wire. It never blocks, and is told the time.
///
/// As with a NIC's interrupts, its driver either polls it, or [arms](Link::arm) it and sleeps.
pub trait Link: Send {
    /// What the link is attached to.
    fn port(&self) -> &Port;

    /// An empty batch for [`Link::transmit`].
    fn new_batch(&self) -> Batch;

    /// What it can take for `peer`. While that is nothing, an armed link wakes its driver when
    /// there is room again.
    fn room_for(&mut self, _now: Time, _peer: Peer, _is_datagram: bool) -> Room {
        Room::UNLIMITED
    }

    /// Gives each packet its ICRC and sends it.
    fn transmit(&mut self, now: Time, batch: &mut Batch) -> Transmitted;

    /// Hands over a bounded batch of what has arrived. Returns whether there was anything.
    fn receive(&mut self, now: Time, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool;

    /// Says that the responses to all that has been received are sent.
    fn mark_answered(&mut self) {}

    /// Whether `peer` is known to be alive, and yet to answer what was sent to it by `sent`.
    fn has_unanswered(&self, _peer: Peer, _sent: Time) -> bool {
        false
    }

    /// Whether it can see, without reading them, that packets have arrived.
    fn has_unread(&self) -> bool {
        false
    }

    /// The oldest PAUSE or PFC frame that [`Link::receive`] has come across.
    fn take_pause(&mut self) -> Option<PauseFrame> {
        None
    }

    /// What to sleep on.
    fn poller(&self) -> &Arc<Poller>;

    /// Has the next packet end a wait on the poller. Returns false if there is work already. Call
    /// it before each wait.
    fn arm(&mut self) -> bool;

    /// Spares senders the wake-ups, for as long as the link is polled.
    fn disarm(&mut self);

    /// When to call [`Link::receive`] even if nothing arrives.
    fn deadline(&self) -> Option<Time> {
        None
    }

    /// The link under any faults and capture.
    fn base(&mut self) -> &mut dyn Base;

    /// Adds what has gone wrong so far to `report`.
    fn report(&self, report: &mut Report);
}

/// What a link does for its address, besides moving packets.
pub trait Base {
    /// The numbers that the link gets packets for.
    fn qpn_prefix(&self) -> QpnPrefix;

    /// Joins a multicast group that it is not in, and tells the network.
    fn join(&mut self, group: Gid) -> Result<(), Error>;

    /// Leaves one.
    fn leave(&mut self, group: Gid);

    /// Has the requests for a service come here. Returns false if they go to another device.
    fn claim(&mut self, _service: ServiceId) -> Result<bool, Error> {
        Ok(true)
    }

    /// Gives up a claim.
    fn release(&mut self, _service: ServiceId) {}

    /// The interface's speed, if it tells one.
    fn line_rate(&self) -> Option<Rate>;

    /// Which packets a pause is for.
    fn priorities(&self) -> Priorities {
        Priorities::default()
    }

    /// Asks the far end of the cable to stop, if the link writes whole frames. Returns the frame.
    fn send_pause(&mut self, _pause: Pause) -> Option<PauseFrame> {
        None
    }

    /// On a link that writes Ethernet headers, its way to find their addresses.
    fn neighbours(&self) -> Option<Neighbours> {
        None
    }

    /// On a link that owns its address, its TCP.
    fn tcp(&self) -> Option<Tcp> {
        None
    }
}

/// Where a device meets the network, and what it can do there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The local address.
    pub gid: Gid,
    /// The network interface's name.
    pub interface: String,
    /// The largest path MTU.
    pub mtu: Mtu,
    /// How many bytes can arrive in a burst without loss.
    pub window_bytes: u32,
    /// The most READs and atomics that a queue pair can have in flight, each way.
    pub rd_atomic: u8,
    /// Which link it is.
    pub kind: Kind,
    /// The Ethernet address, unless the kernel writes the frames.
    pub mac: Option<Mac>,
    /// Whether the kernel lacks the address, so that the link answers for it.
    pub owns_address: bool,
    /// Whether it speaks RoCEv1 in place of RoCEv2.
    pub roce_v1: bool,
    /// How it runs, in words: for `xdp`, the mode and whether it copies. The wording may change.
    pub mode: String,
}

impl Port {
    /// With the usual window and depth, and nothing that only some links have.
    #[doc(hidden)]
    pub fn new(kind: Kind, gid: Gid, interface: String, mtu: Mtu) -> Self {
        Self {
            gid,
            interface,
            mtu,
            window_bytes: 1 << 20,
            rd_atomic: softrnic_qp::limits::RD_ATOMIC,
            kind,
            mac: None,
            owns_address: false,
            roce_v1: false,
            mode: String::new(),
        }
    }
}

/// A packet off the wire.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arrival<'a> {
    /// Its outer headers.
    pub outer: &'a Outer,
    /// Its bytes, from BTH to ICRC.
    pub datagram: &'a [u8],
    /// Whether it has a right ICRC.
    pub intact: bool,
    /// It has waited in a receive buffer that is nearly full.
    is_congested: bool,
}

impl<'a> Arrival<'a> {
    pub(crate) const fn new(outer: &'a Outer, datagram: &'a [u8], intact: bool) -> Self {
        Self { outer, datagram, intact, is_congested: false }
    }

    /// Its headers for the engine.
    #[inline]
    pub fn network(&self) -> Network {
        self.marked().network()
    }

    /// The receive buffer is the last queue on the way, and marks packets as a switch's does.
    #[inline]
    pub(crate) fn marked(&self) -> Outer {
        let mut outer = *self.outer;
        if self.is_congested {
            outer.mark();
        }
        outer
    }
}

/// What has gone wrong on a link.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Packets that the link itself lost.
    pub drops: Drops,
    /// Trouble that the user should hear of, in words.
    pub warnings: Vec<String>,
}

/// Opens the link that `options` describe.
pub fn open(options: &Options, role: Role) -> Result<Box<dyn Link>, Error> {
    options.check()?;
    let mut link: Box<dyn Link> = match options.kind {
        Kind::Auto => auto::open(options, role)?,
        Kind::Udp => Box::new(udp::Udp::open(options)?),
        Kind::Shm => Box::new(shm::Shm::open(options, role)?),
        Kind::System => {
            return Err(Error::Options(
                "this needs a link of softrnic's own, and so --backend soft".into(),
            ));
        }
        Kind::Raw | Kind::Xdp | Kind::Tap => Box::new(frame::FrameLink::open(options)?),
    };
    if options.faults != Faults::default() {
        link = Box::new(fault::Faulty::new(link, options.faults, options.seed));
    }
    if let Some(path) = &options.pcap {
        link = Box::new(capture::Capture::create(link, path)?);
    }
    Ok(link)
}
