//! The multicast groups that a frame link is in, and who tells the network so.

use std::collections::HashMap;
use std::io;

use socket2::Socket;
use softrnic_packet::Gid;

use crate::host::Announcer;
use crate::udp::socket;

pub(super) struct Groups {
    /// For a shared address, a socket that is never bound keeps the kernel in the group.
    joined: HashMap<Gid, Option<Socket>>,
    interface: u32,
    /// For an owned address.
    announcer: Option<Announcer>,
}

impl Groups {
    pub(super) fn new(interface: u32, announcer: Option<Announcer>) -> Self {
        Self { joined: HashMap::new(), interface, announcer }
    }

    pub(super) fn has(&self, group: Gid) -> bool {
        self.joined.contains_key(&group)
    }

    pub(super) fn join(&mut self, group: Gid) -> io::Result<()> {
        let mut through_kernel = None;
        if self.announcer.is_none() {
            let socket = socket::create((group.ip(), 0).into())?;
            socket::join(&socket, group.ip(), self.interface)?;
            through_kernel = Some(socket);
        }
        self.joined.insert(group, through_kernel);
        self.announce(group);
        Ok(())
    }

    pub(super) fn leave(&mut self, group: Gid) {
        self.joined.remove(&group);
        self.announce(group);
    }

    fn announce(&self, group: Gid) {
        if let Some(announcer) = &self.announcer {
            announcer.set(group, self.has(group));
        }
    }
}
