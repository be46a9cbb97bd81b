//! The wire as smoltcp sees it: frames without their VLAN tags.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

use crossbeam_channel::Receiver;
use nix::poll::{PollFd, PollFlags};
use smoltcp::phy::{self, Checksum, DeviceCapabilities};
use smoltcp::time::Instant;
use softrnic_packet::{Ethernet, Vlan};

use crate::frame::{Identity, PacketSocket};

const ADDRESSES_LEN: usize = 12;
/// Ethernet's least, without the FCS. A simulator may not pad it for us.
const SHORTEST_FRAME: usize = 60;

pub(crate) enum Wire {
    Socket(PacketSocket),
    /// Only written to. What it brings is forwarded by whoever reads its RoCE frames.
    Tap(File),
}

pub(super) struct Device {
    identity: Identity,
    wire: Wire,
    forwarded: Receiver<Vec<u8>>,
    /// What smoltcp is to read next.
    pub(super) arrived: VecDeque<Vec<u8>>,
    mtu: u32,
}

impl Device {
    pub(super) fn new(
        identity: Identity,
        wire: Wire,
        forwarded: Receiver<Vec<u8>>,
        mtu: u32,
    ) -> Self {
        Self { identity, wire, forwarded, arrived: VecDeque::new(), mtu }
    }

    pub(super) fn fetch(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        let mut take = |frame: &[u8], stripped: Option<Vlan>| {
            let Ok((ethernet, ether_type, rest)) = Ethernet::parse(frame) else { return };
            let tags = stripped.map_or(ethernet.vlans, |tag| [Some(tag), ethernet.vlans[0]]);
            if self.identity.takes_tags(tags) {
                frames.push([&frame[..ADDRESSES_LEN], &ether_type.0.to_be_bytes(), rest].concat());
            }
        };
        match &mut self.wire {
            Wire::Socket(socket) => _ = socket.receive(&mut take),
            Wire::Tap(_) => {
                for frame in self.forwarded.try_iter().take(self.forwarded.len()) {
                    take(&frame, None);
                }
            }
        }
        frames
    }

    pub(super) fn watch(&self) -> Option<PollFd<'_>> {
        let Wire::Socket(socket) = &self.wire else { return None };
        Some(PollFd::new(socket.as_fd(), PollFlags::POLLIN))
    }

    /// A frame that cannot be sent is lost, and all these protocols try again.
    pub(super) fn send(&self, frame: &[u8]) {
        let tag = self.identity.tag.map(|tag| {
            u32::from(tag.tpid.0) << 16 | u32::from(tag.priority) << 13 | u32::from(tag.id)
        });
        let mut frame = frame.to_vec();
        frame.resize(frame.len().max(SHORTEST_FRAME), 0);
        frame.splice(ADDRESSES_LEN..ADDRESSES_LEN, tag.into_iter().flat_map(u32::to_be_bytes));
        let _ = match &self.wire {
            Wire::Socket(socket) => socket.send_one(&frame),
            Wire::Tap(file) => (&*file).write(&frame),
        };
    }
}

impl phy::Device for Device {
    type RxToken<'a> = Arrived;
    type TxToken<'a> = &'a Self;

    fn receive(&mut self, _: Instant) -> Option<(Arrived, &Self)> {
        Some((Arrived(self.arrived.pop_front()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        // A router on the way may carry less than the interface, and smoltcp would not find out.
        capabilities.max_transmission_unit = self.mtu.min(1500) as usize + 14;
        // A segment from this machine's kernel has its checksum left for a NIC to finish.
        if matches!(self.wire, Wire::Socket(_)) {
            capabilities.checksum.tcp = Checksum::Tx;
        }
        capabilities
    }
}

pub(super) struct Arrived(Vec<u8>);

impl phy::RxToken for Arrived {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &Device {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut frame = vec![0; length];
        let result = write(&mut frame);
        self.send(&frame);
        result
    }
}
