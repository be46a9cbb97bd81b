//! One AF_XDP socket, on one queue, with frames of its own.

#![expect(unsafe_code, reason = "memory that is shared with the kernel")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use libc::{SOL_XDP, XDP_PKT_CONTD, xdp_desc};
use socket2::{Domain, Socket, Type};

use super::ring::{Layout, Mapping, Ring};
use crate::frame::{BURST, Deliver, Pieces};
use crate::sys;

/// The most that the kernel allows without huge pages.
pub(super) const FRAME: usize = 4096;
/// What is left of a received frame after the headroom that the kernel keeps.
pub(super) const RECEIVE_ROOM: usize = FRAME - 256;

pub(super) struct XdpSocket {
    fill: Ring<u64>,
    received: Ring<xdp_desc>,
    transmit: Ring<xdp_desc>,
    completed: Ring<u64>,
    socket: Socket,
    memory: Mapping,
    /// Frames for sending that the kernel does not have.
    free: Vec<u64>,
    /// A packet that spans frames, as far as it has come.
    joined: Vec<u8>,
    descriptors: Vec<xdp_desc>,
}

impl XdpSocket {
    /// Both counts of frames are powers of two.
    pub(super) fn new(to_receive: u32, to_send: u32) -> io::Result<Self> {
        let socket = Socket::new(Domain::from(libc::AF_XDP), Type::RAW, None)?;
        let length = (to_receive + to_send) as usize * FRAME;
        let memory = Mapping::new(length, None)?;
        let region = libc::xdp_umem_reg {
            addr: memory.address(),
            len: length as u64,
            chunk_size: FRAME as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        // SAFETY: the kernel pins these pages, and writes only to frames that a ring gives it.
        unsafe { sys::set_any_option(&socket, SOL_XDP, libc::XDP_UMEM_REG, &region) }?;
        for (ring, size) in [
            (libc::XDP_UMEM_FILL_RING, to_receive),
            (libc::XDP_RX_RING, to_receive),
            (libc::XDP_TX_RING, to_send),
            (libc::XDP_UMEM_COMPLETION_RING, to_send),
        ] {
            sys::set_option(&socket, SOL_XDP, ring, &size)?;
        }
        let offsets: [u64; 16] = sys::get_option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let [received, transmit, fill, completed] = [0, 4, 8, 12].map(|at| Layout {
            producer: offsets[at],
            consumer: offsets[at + 1],
            entries: offsets[at + 2],
        });
        let mut frames = (0..length as u64).step_by(FRAME);
        let fd = socket.as_fd();
        let mut this = Self {
            fill: Ring::map(fd, libc::XDP_UMEM_PGOFF_FILL_RING, fill, to_receive)?,
            received: Ring::map(fd, libc::XDP_PGOFF_RX_RING as u64, received, to_receive)?,
            transmit: Ring::map(fd, libc::XDP_PGOFF_TX_RING as u64, transmit, to_send)?,
            completed: Ring::map(fd, libc::XDP_UMEM_PGOFF_COMPLETION_RING, completed, to_send)?,
            socket,
            memory,
            free: frames.by_ref().take(to_send as usize).collect(),
            joined: Vec::new(),
            descriptors: Vec::new(),
        };
        this.fill.produce(frames);
        Ok(this)
    }

    pub(super) fn bind(&self, interface: u32, queue: u32, flags: u16) -> io::Result<()> {
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as _,
            sxdp_flags: flags,
            sxdp_ifindex: interface,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: 0,
        };
        sys::bind(&self.socket, &address)
    }

    pub(super) fn dropped(&self) -> u64 {
        let figures = sys::get_option::<u64, 6>(&self.socket, SOL_XDP, libc::XDP_STATISTICS);
        figures.map_or(0, |[no_frame, _, _, ring_full, ..]| no_frame + ring_full)
    }

    /// Returns whether there was anything.
    pub(super) fn receive(&mut self, deliver: &mut Deliver<'_>) -> bool {
        self.descriptors.clear();
        self.received.consume(2 * BURST, |descriptor| self.descriptors.push(descriptor));
        for descriptor in &self.descriptors {
            // SAFETY: the frame has just come out of a ring, and goes into one only below.
            let bytes = unsafe { self.memory.frame(descriptor.addr, descriptor.len as usize) };
            let goes_on = descriptor.options & XDP_PKT_CONTD != 0;
            if self.joined.is_empty() && !goes_on {
                deliver(bytes, None);
                continue;
            }
            self.joined.extend_from_slice(bytes);
            if !goes_on {
                deliver(&self.joined, None);
                self.joined.clear();
            }
        }
        self.fill.produce(
            self.descriptors.iter().map(|descriptor| descriptor.addr & !(FRAME as u64 - 1)),
        );
        !self.descriptors.is_empty()
    }

    pub(super) fn send(&mut self, frames: &[Pieces<'_>]) -> io::Result<usize> {
        // A packet takes two frames at most.
        if self.free.len() < 2 {
            self.kick()?;
        }
        if self.free.len() < 2 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let count = frames.len().min(self.free.len() / 2);
        self.descriptors.clear();
        for pieces in &frames[..count] {
            self.copy_in(pieces);
        }
        self.transmit.produce(self.descriptors.iter().copied());
        // A failure that lasts is reported above, once no frame is free.
        let _ = self.kick();
        Ok(count)
    }

    fn copy_in(&mut self, pieces: &Pieces<'_>) {
        let mut next =
            || xdp_desc { addr: self.free.pop().expect("frames were counted"), len: 0, options: 0 };
        let mut descriptor = next();
        for mut piece in pieces.iter().copied() {
            while !piece.is_empty() {
                if descriptor.len as usize == FRAME {
                    self.descriptors.push(xdp_desc { options: XDP_PKT_CONTD, ..descriptor });
                    descriptor = next();
                }
                let (fitting, rest) =
                    piece.split_at(piece.len().min(FRAME - descriptor.len as usize));
                let end = descriptor.addr + u64::from(descriptor.len);
                // SAFETY: the frame was free, and these bytes are within it.
                unsafe { self.memory.frame(end, fitting.len()) }.copy_from_slice(fitting);
                descriptor.len += fitting.len() as u32;
                piece = rest;
            }
        }
        self.descriptors.push(descriptor);
    }

    /// Whether frames are left in the transmit ring, and need another [kick](Self::kick).
    pub(super) fn has_unsent(&self) -> bool {
        self.transmit.len() > 0
    }

    /// In copy mode the kernel sends only when it is asked to, and only some frames each time. So
    /// it is asked for as long as that gets anywhere.
    pub(super) fn kick(&mut self) -> io::Result<()> {
        let mut before = u32::MAX;
        while (1..before).contains(&self.transmit.len()) {
            before = self.transmit.len();
            if let Err(error) = self.socket.send_with_flags(&[], libc::MSG_DONTWAIT)
                && !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EBUSY | libc::ENOBUFS))
            {
                return Err(error);
            }
        }
        self.completed.consume(usize::MAX, |frame| self.free.push(frame));
        Ok(())
    }
}

impl AsFd for XdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
