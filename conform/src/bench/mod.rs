//! What a script runs against: a wire to a device, and some way to its verbs.

mod bare;
mod live;
mod simulated;
mod wire;

use std::net::IpAddr;
use std::time::Duration;

use softrnic_packet::{Envelope, Mtu, Pause, Psn};
use softrnic_qp::Route;
use softrnic_qp::units::Rate;

pub use self::bare::{Bare, Responder};
pub use self::live::Live;
pub use self::simulated::Virtual;
pub use self::wire::Wire;
use crate::agent::Control;

pub trait Bench: Control {
    fn about(&self) -> &About;

    /// The time since some start.
    fn now(&self) -> Duration;

    fn send(&mut self, packet: Outgoing);

    fn pause(&mut self, pause: Pause);

    /// What the device has sent. It returns as soon as there is anything.
    fn receive(&mut self, within: Duration) -> Vec<Heard>;

    /// The frames that have passed since the last call, each with its time after the Unix epoch.
    fn take_capture(&mut self) -> Vec<(Duration, Vec<u8>)>;

    /// Of a connection that outlasts the run, the PSN that the device expects next.
    fn next_psn(&self) -> Option<Psn> {
        None
    }
}

#[derive(Clone, Debug)]
pub struct About {
    /// For people.
    pub name: String,
    pub tester: IpAddr,
    pub device: IpAddr,
    /// The top byte of the numbers that the tester may give out.
    pub qpn_prefix: u8,
    /// Where the tester's connection manager listens.
    pub cm_port: u16,
    /// The group of `attach`, unless the tester cannot join it.
    pub group: Result<IpAddr, String>,
    /// What a pause is counted in, unless the tester cannot send one.
    pub line_rate: Result<Rate, String>,
    /// The largest that both ends take.
    pub most_mtu: Mtu,
    /// For a script that names none.
    pub mtu: Mtu,
    /// For a responder with no agent.
    pub bare: Option<BareLimits>,
}

#[derive(Clone, Copy, Debug)]
pub struct BareLimits {
    /// If not, the region has at least `size` bytes.
    pub is_size_known: bool,
    pub size: u64,
    /// Whether a case may end the connection.
    pub can_break: bool,
}

#[derive(Clone)]
pub struct Outgoing {
    pub route: Route,
    /// From the BTH to the end of the pad.
    pub bytes: Vec<u8>,
    pub has_bad_icrc: bool,
}

impl Outgoing {
    /// A sound packet, by the usual route.
    pub(crate) fn to(address: IpAddr, bytes: Vec<u8>) -> Self {
        Self { route: Route::to(address.into()), bytes, has_bad_icrc: false }
    }
}

#[derive(Clone)]
pub struct Heard {
    pub envelope: Envelope,
    /// From the BTH to the end of the pad.
    pub bytes: Vec<u8>,
    pub is_intact: bool,
}
