//! Links move batches of packets between an engine and the wire, and own the ICRC.
//!
//! Faults and capture are links that wrap another. The capture is outermost, so it shows what a
//! sniffer at this port would see, with the faults in the network beyond it:
//!
//! ```text
//! engine <-> capture <-> faults <-> udp, shm, or frames on raw, xdp or tap
//! ```

mod batch;
mod cable;
mod capture;
pub mod door;
mod error;
mod fault;
mod frame;
mod host;
mod interface;
mod mailbox;
mod neighbour;
mod options;
mod outer;
mod pauses;
mod recipient;
mod shm;
pub mod survey;
mod sys;
mod udp;
mod wake;
mod worker;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use softrnic_packet::cm::ServiceId;
use softrnic_packet::{Gid, Mac, Mtu, Pause};
use softrnic_qp::units::Rate;
use softrnic_qp::{Block, Drops, Priorities};

pub use batch::Batch;
pub use cable::cable;
pub use error::Error;
pub use fault::{Faults, FaultsError};
pub use host::{Tcp, TcpListener};
pub use mailbox::Mailbox;
pub use neighbour::Neighbours;
pub use options::{Kind, Options, XdpMode};
pub use outer::Outer;
pub use wake::Waker;
pub use worker::{Shift, Worker};

/// A full transmit queue holds the sender back for this long. After that, packets are lost.
const SEND_PATIENCE: Duration = Duration::from_millis(100);
/// A GSO train, or a TCP segment from this machine, can be as long as any IP datagram.
const LONGEST_FRAME: usize = (1 << 16) + 128;

/// A whole PAUSE or PFC frame.
pub type PauseFrame = [u8; Pause::FRAME_LEN];

/// A way to the wire.
pub trait Link: Send {
    /// What the link is attached to.
    fn port(&self) -> &Port;

    /// An empty batch for [`Link::transmit`].
    fn new_batch(&self) -> Batch;

    /// Gives each packet its ICRC and sends it. What cannot be sent is counted and lost.
    fn transmit(&mut self, batch: &mut Batch);

    /// Hands over a bounded batch of what has arrived, without blocking.
    /// Returns whether there was anything.
    fn receive(&mut self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool;

    /// The oldest PAUSE or PFC frame that [`Link::receive`] has come across.
    fn take_pause(&mut self) -> Option<PauseFrame> {
        None
    }

    /// One of them becomes readable when packets arrive after a call of [`Link::deadline`]. There
    /// are three at most.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// When to call [`Link::receive`] even if nothing arrives. Ask before each sleep.
    fn deadline(&self) -> Option<Instant> {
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
    fn block(&self) -> Block;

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
pub fn open(options: &Options) -> Result<Box<dyn Link>, Error> {
    options.check()?;
    let mut link: Box<dyn Link> = match options.kind {
        Kind::Udp => Box::new(udp::Udp::open(options)?),
        Kind::Shm => Box::new(shm::Shm::open(options)?),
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
