//! How to open a device.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::{Congestion, Faults, LinkKind, LinkOptions, Mtu, Pkey, ResumedRead};

/// What carries out the verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    /// softrnic's own transport, on a link.
    #[default]
    Soft,
    /// The machine's libibverbs and librdmacm, on rxe or a real RNIC. Of the link's options it
    /// takes the address, the interface, the MTU and the version of RoCE.
    System,
}

/// How RC recovers on a lossy path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// With a smaller window, and before the ACK timeout.
    #[default]
    Quick,
    /// Only by NAK and the whole timeout, as the specification has it.
    Standard,
}

/// How to open a device. The default takes the first free address from 127.0.0.1 up.
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// let lossy = DeviceOptions::default().mtu(Mtu::B1024).faults("loss=5%".parse()?, 1);
/// let device = Device::open(&lossy)?;
/// # let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # connect_pair(&client, &server)?;
/// # let source = pd.register(256 << 10, Access::empty())?;
/// # let target = pd.register(256 << 10, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
///
/// // RC repairs the losses, and the counters show them.
/// client.post_send(&SendRequest::write(source.sge(..), target.remote()))?;
/// cq.wait_one(Duration::from_secs(30))?;
/// assert!(device.counters().drops.get(DropReason::InjectedLoss) > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct DeviceOptions {
    /// Whose device it is.
    pub backend: BackendKind,
    /// For the system backend, the device's name. The default is the first that suits `link`.
    pub device: Option<String>,
    /// Where it attaches, and what happens to its packets on the way.
    pub link: LinkOptions,
    /// The partition table, of up to 128 entries.
    pub pkeys: Vec<Pkey>,
    /// How a READ that is asked for again from its middle is answered.
    pub resumed_read: ResumedRead,
    /// How its queue pairs answer congestion.
    pub congestion: Congestion,
    /// How its RC queue pairs recover from loss.
    pub recovery: Recovery,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            backend: BackendKind::default(),
            device: None,
            link: LinkOptions::default(),
            pkeys: vec![Pkey::DEFAULT],
            resumed_read: ResumedRead::default(),
            congestion: Congestion::default(),
            recovery: Recovery::default(),
        }
    }
}

impl DeviceOptions {
    /// Sets the backend.
    pub fn backend(self, backend: BackendKind) -> Self {
        Self { backend, ..self }
    }

    /// Sets the local address.
    pub fn addr(mut self, addr: impl Into<IpAddr>) -> Self {
        self.link.addr = Some(addr.into());
        self
    }

    /// Sets the link, and the network interface that it is on.
    pub fn link(mut self, kind: LinkKind, iface: impl Into<String>) -> Self {
        self.link.kind = kind;
        self.link.iface = Some(iface.into());
        self
    }

    /// Sets the largest path MTU.
    pub fn mtu(mut self, mtu: Mtu) -> Self {
        self.link.mtu = Some(mtu);
        self
    }

    /// Captures every packet to `path`.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.link.pcap = Some(path.into());
        self
    }

    /// Sets the congestion control.
    pub fn congestion(self, congestion: Congestion) -> Self {
        Self { congestion, ..self }
    }

    /// Sets how RC recovers from loss.
    pub fn recovery(self, recovery: Recovery) -> Self {
        Self { recovery, ..self }
    }

    /// Injects `faults`, into packets that `seed` picks.
    pub fn faults(mut self, faults: Faults, seed: u64) -> Self {
        self.link.faults = faults;
        self.link.seed = seed;
        self
    }
}
