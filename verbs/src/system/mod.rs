//! The system backend: the machine's own RDMA device, through libibverbs and librdmacm.

#![expect(unsafe_code, reason = "calls into C, and memory that a device writes")]

mod cm;
mod context;
mod library;
mod pages;
mod post;
mod sysfs;
mod verbs;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use softrnic_link::Worker;

use self::context::Context;
pub use self::sysfs::{SystemGid, SystemPort, system_ports};
use crate::abi::convert::{self, Source};
use crate::{
    Counters, DeviceOptions, Error, Faults, LinkError, LinkKind, LinkOptions, Mtu, Pkey, Port,
    Refusal, limits,
};

pub(crate) struct System {
    // Both threads end before the device closes.
    manager: OnceLock<cm::Manager>,
    _announcer: Worker,
    context: Arc<Context>,
    port: Port,
    pkeys: Vec<Pkey>,
    found: SystemPort,
    counted_before: Counters,
    start: Instant,
}

impl System {
    pub(crate) fn open(options: &DeviceOptions) -> Result<Self, Error> {
        refuse_soft_options(options)?;
        let (found, gid) = sysfs::choose(&system_ports(), options)?;
        let context = Arc::new(Context::open(
            &found.name,
            Source { port: found.port, gid_index: gid.index },
        )?);
        let (device, attributes) = context.query()?;
        let most = convert::mtu(attributes.active_mtu).unwrap_or(Mtu::B256);
        let asked = options.link.mtu.unwrap_or(most);
        if asked > most {
            return Err(Refusal::mtu_too_large(asked, most).into());
        }
        let mut port = Port::new(LinkKind::System, gid.address.into(), gid.interface, asked);
        port.mode = format!("{} port {}, GID {}", found.name, found.port, gid.index);
        port.roce_v1 = gid.roce == 1;
        port.rd_atomic =
            device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(limits::RD_ATOMIC.into())
                as u8;

        context.descriptors()?;
        let theirs = Arc::clone(&context);
        let _announcer = Worker::start("softrnic-events", move |shift| {
            theirs.announce();
            shift.sleep(theirs.descriptors().as_ref().map_or(&[], |both| both), None);
        })?;
        let (pkeys, counted_before) = (found.pkeys(), found.counters(&Counters::default()));
        Ok(Self {
            manager: OnceLock::new(),
            _announcer,
            context,
            port,
            pkeys,
            found,
            counted_before,
            start: Instant::now(),
        })
    }
}

/// The device sends its own packets, so nothing can be done to them.
fn refuse_soft_options(options: &DeviceOptions) -> Result<(), LinkError> {
    let link = &options.link;
    let given = [
        ("--link", !matches!(link.kind, LinkKind::Auto | LinkKind::Udp)),
        ("--pcap", link.pcap.is_some()),
        ("--congestion", options.congestion != crate::Congestion::default()),
        ("--fault", link.faults != Faults::default()),
        ("--udp-port", link.udp_port != LinkOptions::default().udp_port),
        (
            "--dscp, --ecn, --hop-limit or --priority",
            link.dscp.or(link.ecn).or(link.hop_limit).or(link.priority).is_some(),
        ),
        (
            "--gateway, --mac or --vlan",
            link.gateway.is_some() || link.mac.is_some() || link.vlan.is_some(),
        ),
    ];
    given.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(name, _)| {
        Err(LinkError::Options(format!("{name} needs --backend soft: give it to the other end")))
    })
}
