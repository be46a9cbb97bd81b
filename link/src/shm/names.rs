//! The names of the [Unix sockets](crate::unix_socket) by which devices find each other.

use softrnic_packet::Gid;
use softrnic_packet::cm::ServiceId;
use softrnic_qp::QpnPrefix;

use crate::unix_socket;

/// Whom a ring leads to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Addressee {
    Device(Gid, QpnPrefix),
    Listener(Gid, ServiceId),
}

impl Addressee {
    pub(super) fn gid(self) -> Gid {
        let (Self::Device(gid, _) | Self::Listener(gid, _)) = self;
        gid
    }
}

/// Those of one user and UDP port. The number is the version of rings and records.
#[derive(Clone)]
pub(super) struct Names(String);

impl Names {
    pub(super) fn new(udp_port: u16) -> Self {
        Self(format!("softrnic/shm2/{}/{udp_port}/", nix::unistd::geteuid()))
    }

    pub(super) fn of(&self, addressee: Addressee) -> String {
        match addressee {
            Addressee::Device(gid, qpn_prefix) => {
                format!("{}/{}", self.of_address(gid), qpn_prefix.0)
            }
            Addressee::Listener(gid, service) => {
                format!("{}/service/{:x}", self.of_address(gid), service.0)
            }
        }
    }

    /// Held by the first device there. In hexadecimal, since a name has only 107 bytes.
    pub(super) fn of_address(&self, gid: Gid) -> String {
        format!("{}{:x}", self.0, u128::from_be_bytes(gid.0))
    }

    pub(super) fn of_member(&self, group: Gid, gid: Gid, qpn_prefix: QpnPrefix) -> String {
        format!("{}/{:x}/{}", self.of_address(group), u128::from_be_bytes(gid.0), qpn_prefix.0)
    }

    pub(super) fn devices_at(&self, gid: Gid) -> Vec<Addressee> {
        self.list(gid, |qpn_prefix| {
            Some(Addressee::Device(gid, QpnPrefix(qpn_prefix.parse().ok()?)))
        })
    }

    pub(super) fn members_of(&self, group: Gid) -> Vec<Addressee> {
        self.list(group, |member| {
            let (gid, qpn_prefix) = member.split_once('/')?;
            let gid = Gid(u128::from_str_radix(gid, 16).ok()?.to_be_bytes());
            Some(Addressee::Device(gid, QpnPrefix(qpn_prefix.parse().ok()?)))
        })
    }

    fn list(&self, gid: Gid, parse: impl Fn(&str) -> Option<Addressee>) -> Vec<Addressee> {
        let prefix = format!("{}/", self.of_address(gid));
        unix_socket::list(&prefix)
            .unwrap_or_default()
            .iter()
            .filter_map(|name| parse(&name[prefix.len()..]))
            .collect()
    }
}
