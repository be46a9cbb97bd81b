//! An AF_PACKET socket, with several frames to each system call.

#![expect(unsafe_code, reason = "system calls")]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

use libc::SOL_PACKET;
use socket2::{Domain, Socket, Type};
use softrnic_packet::{EtherType, Mac, Vlan};

use super::identity::Test;
use super::{BURST, Deliver, Pieces, filter};
use crate::sys::{self, EMPTY_HEADER, check};
use crate::{Error, Kind, LONGEST_FRAME, TRANSMIT_TIMEOUT};

const RECEIVE_BATCH: usize = 32;

pub(crate) struct PacketSocket {
    socket: Socket,
    index: u32,
    rooms: Box<[u8]>,
}

/// The one control message that is asked for.
#[repr(C)]
struct Control(libc::cmsghdr, libc::tpacket_auxdata);

impl PacketSocket {
    /// A socket that is not yet bound, and so hears nothing.
    pub(crate) fn unbound() -> io::Result<Socket> {
        Socket::new(Domain::PACKET, Type::RAW, None)
    }

    /// For `map_err`, where `link` could not open one.
    pub(crate) fn refused(link: Kind) -> impl FnOnce(io::Error) -> Error {
        Error::needing(link, "cap_net_raw", "open a packet socket")
    }

    /// Hears the frames on an interface that pass all of any one list of tests.
    pub(super) fn open(index: u32, wanted: &[Vec<Test>]) -> io::Result<Self> {
        let socket = Self::unbound()?;
        socket.attach_filter(&filter::any_of(wanted))?;
        sys::set_option(&socket, SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1_i32)?;
        sys::set_option(&socket, SOL_PACKET, libc::PACKET_AUXDATA, &1_i32)?;
        // Only `send_one` waits, and no engine calls that.
        socket.set_write_timeout(Some(TRANSMIT_TIMEOUT))?;
        // Only a socket for all protocols gets a frame before the kernel forgets its tag.
        sys::bind(&socket, &address(index, EtherType(libc::ETH_P_ALL as u16)))?;
        Ok(Self { socket, index, rooms: vec![0; RECEIVE_BATCH * LONGEST_FRAME].into() })
    }

    /// Has the NIC let in frames for `mac` and for groups, for as long as the socket is open.
    pub(super) fn listen_for(&self, mac: Mac) -> io::Result<()> {
        let [a, b, c, d, e, f] = mac.0;
        for kind in [libc::PACKET_MR_UNICAST, libc::PACKET_MR_ALLMULTI] {
            let request = libc::packet_mreq {
                mr_ifindex: self.index.cast_signed(),
                mr_type: kind as _,
                mr_alen: 6,
                mr_address: [a, b, c, d, e, f, 0, 0],
            };
            sys::set_option(&self.socket, SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &request)?;
        }
        Ok(())
    }

    /// Returns what was granted. With CAP_NET_ADMIN the system's cap does not apply.
    pub(super) fn ask_for_buffer(&self, bytes: u32) -> io::Result<usize> {
        let bytes = bytes.min(1 << 30);
        sys::set_option(&self.socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &bytes)
            .or_else(|_| self.socket.set_recv_buffer_size(bytes as usize))?;
        self.socket.recv_buffer_size()
    }

    pub(super) fn dropped(&self) -> io::Result<u32> {
        sys::get_option(&self.socket, SOL_PACKET, libc::PACKET_STATISTICS)
            .map(|[_seen, dropped]| dropped)
    }

    pub(crate) fn send_one(&self, frame: &[u8]) -> io::Result<usize> {
        self.socket.send(frame)
    }

    pub(super) fn send(&self, frames: &[Pieces<'_>]) -> io::Result<usize> {
        let mut pieces = [[IoSlice::new(&[]); 4]; BURST];
        let mut headers = [EMPTY_HEADER; BURST];
        // Linux looks for a tagged frame's flow in the wrong bytes, and so spreads one queue pair
        // over the transmit queues, out of order. It does not look into a protocol that it lacks.
        let mut opaque = address(self.index, EtherType::ROCE_V1);
        for ((frame, pieces), header) in frames.iter().zip(&mut pieces).zip(&mut headers) {
            if frame[0].get(12..14) == Some(&EtherType::VLAN.0.to_be_bytes()) {
                header.msg_hdr.msg_name = (&raw mut opaque).cast();
                header.msg_hdr.msg_namelen = size_of_val(&opaque) as _;
            }
            *pieces = frame.map(IoSlice::new);
            (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (pieces.as_mut_ptr().cast(), 4);
        }
        let (count, flags) = (frames.len().min(BURST) as _, libc::MSG_DONTWAIT as _);
        // SAFETY: `count` headers point to pieces and an address that outlive the call, and that
        // the kernel only reads. `IoSlice` has the layout of `iovec`.
        check(unsafe {
            libc::sendmmsg(self.socket.as_raw_fd(), headers.as_mut_ptr(), count, flags)
        })
    }

    /// Returns whether there was anything.
    pub(crate) fn receive(&mut self, deliver: &mut Deliver<'_>) -> bool {
        let mut chunks = self.rooms.chunks_mut(LONGEST_FRAME);
        let mut rooms =
            [(); RECEIVE_BATCH].map(|()| IoSliceMut::new(chunks.next().unwrap_or_default()));
        // SAFETY: both parts of `Control` are plain data, for which zeros are valid.
        let mut controls: [Control; RECEIVE_BATCH] = unsafe { std::mem::zeroed() };
        let mut headers = [EMPTY_HEADER; RECEIVE_BATCH];
        for ((room, control), libc::mmsghdr { msg_hdr: header, .. }) in
            rooms.iter_mut().zip(&mut controls).zip(&mut headers)
        {
            (header.msg_iov, header.msg_iovlen) = (ptr::from_mut(room).cast(), 1);
            header.msg_control = ptr::from_mut(control).cast();
            header.msg_controllen = size_of::<Control>() as _;
        }
        let fd = self.socket.as_raw_fd();
        let count = RECEIVE_BATCH as _;
        let flags = libc::MSG_DONTWAIT as _;
        // SAFETY: `count` headers point into `rooms` and `controls`, which are ours alone until the
        // call returns. `IoSliceMut` has the layout of `iovec`.
        let received =
            unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), count, flags, ptr::null_mut()) };
        // The one other error says that the interface went down. It works again when that is up.
        let received = check(received).unwrap_or(0);
        for ((room, Control(_, about)), header) in
            rooms.iter().zip(&controls).zip(&headers[..received])
        {
            deliver(&room[..header.msg_len as usize], stripped_tag(about));
        }
        received > 0
    }
}

fn address(interface: u32, protocol: EtherType) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_protocol: protocol.0.to_be(),
        sll_ifindex: interface.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

fn stripped_tag(about: &libc::tpacket_auxdata) -> Option<Vlan> {
    let tpid = EtherType(about.tp_vlan_tpid);
    let control = about.tp_vlan_tci;
    let tag = Vlan {
        tpid,
        priority: (control >> 13) as u8,
        drop_eligible: control & 0x1000 != 0,
        id: control & 0xfff,
    };
    (about.tp_status & libc::TP_STATUS_VLAN_VALID != 0).then_some(tag)
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
