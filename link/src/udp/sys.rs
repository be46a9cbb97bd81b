//! The system calls that `socket2` lacks. All of this link's `unsafe` is here.

#![expect(unsafe_code, reason = "system calls")]

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use libc::c_int;
use socket2::Socket;

use super::train::{Address, Control, Train, decode_address, encode_address};

pub(super) const SEND_BATCH: usize = 16;
pub(super) const RECEIVE_BATCH: usize = 8;
/// No datagram or train is longer.
pub(super) const RECEIVE_BUFFER: usize = 1 << 16;

/// Sends the first [`SEND_BATCH`] trains, each gathered from its pieces. Returns how many went, or
/// why the first did not.
pub(super) fn send<'a>(
    socket: &Socket,
    trains: impl Iterator<Item = (Train, &'a [IoSlice<'a>])>,
) -> io::Result<usize> {
    let mut parts = [Parts::EMPTY; SEND_BATCH];
    let mut headers = [EMPTY_HEADER; SEND_BATCH];
    let mut count = 0;
    for (((train, pieces), parts), header) in trains.zip(&mut parts).zip(&mut headers) {
        parts.address = encode_address(train.peer);
        let control_length = parts.control.describe(&train);
        *header = parts.header(pieces.as_ptr().cast_mut().cast(), pieces.len(), control_length);
        count += 1;
    }
    // SAFETY: `count` headers point into `parts` and the pieces, which outlive the call. The
    // kernel only reads the pieces, and `IoSlice` has the layout of `iovec`.
    let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), count, 0) };
    match check(sent)? {
        0 => Err(io::ErrorKind::WriteZero.into()),
        sent => Ok(sent),
    }
}

/// Receives up to [`RECEIVE_BATCH`] trains without blocking, and returns how many.
pub(super) fn receive(
    socket: &Socket,
    buffers: &mut [u8],
    mut visit: impl FnMut(Train, &[u8]),
) -> usize {
    let mut parts = [Parts::EMPTY; RECEIVE_BATCH];
    let mut headers = [EMPTY_HEADER; RECEIVE_BATCH];
    let mut chunks = buffers.chunks_mut(RECEIVE_BUFFER);
    let mut rooms =
        [(); RECEIVE_BATCH].map(|()| IoSliceMut::new(chunks.next().unwrap_or_default()));
    for ((room, parts), header) in rooms.iter_mut().zip(&mut parts).zip(&mut headers) {
        *header = parts.header(ptr::from_mut(room).cast(), 1, Control::LEN);
    }
    let (fd, count, flags) = (socket.as_raw_fd(), RECEIVE_BATCH as _, libc::MSG_DONTWAIT as _);
    // SAFETY: `count` headers point into `parts` and `rooms`, which are ours alone until the call
    // returns. `IoSliceMut` has the layout of `iovec`.
    let received =
        unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), count, flags, ptr::null_mut()) };
    // An unconnected socket has no errors to report but that nothing has come.
    let received = check(received).unwrap_or(0);
    for ((buffer, parts), header) in
        buffers.chunks(RECEIVE_BUFFER).zip(&parts).zip(&headers[..received])
    {
        let bytes = &buffer[..header.msg_len as usize];
        let peer = decode_address(&parts.address);
        let mut train = Train {
            peer,
            length: bytes.len(),
            segment: bytes.len(),
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
        };
        parts.control.annotate(header.msg_hdr.msg_controllen as _, &mut train);
        visit(train, bytes);
    }
    received
}

pub(super) fn set_option(
    socket: &Socket,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let (pointer, length) = (ptr::from_ref(&value).cast(), size_of_val(&value) as _);
    // SAFETY: the pointer and length are those of `value`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) }).map(drop)
}

/// How many datagrams or trains the socket has had no room for.
pub(super) fn dropped(socket: &Socket) -> io::Result<u32> {
    let mut figures = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (pointer, mut length) =
        (figures.as_mut_ptr().cast(), size_of_val(&figures) as libc::socklen_t);
    // SAFETY: the pointer and length are those of `figures`.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            pointer,
            &raw mut length,
        )
    })?;
    Ok(figures[libc::SK_MEMINFO_DROPS as usize])
}

pub(super) fn interface_mtu(socket: &Socket, name: &str) -> io::Result<u32> {
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    let terminated = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    terminated.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: this request reads the name of one `ifreq`, and writes its MTU.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) })?;
    // SAFETY: the call has just set this member of the union.
    Ok(unsafe { request.ifr_ifru.ifru_mtu }.cast_unsigned())
}

fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

// SAFETY: `mmsghdr` is plain data, for which zeros are valid.
const EMPTY_HEADER: libc::mmsghdr = unsafe { mem::zeroed() };

/// What one message header points to, besides its data.
#[derive(Clone, Copy)]
struct Parts {
    address: Address,
    control: Control,
}

impl Parts {
    const EMPTY: Self = Self { address: [0; _], control: Control([0; _]) };

    fn header(
        &mut self,
        pieces: *mut libc::iovec,
        count: usize,
        control_length: usize,
    ) -> libc::mmsghdr {
        let mut header = EMPTY_HEADER;
        header.msg_hdr.msg_name = self.address.as_mut_ptr().cast();
        header.msg_hdr.msg_namelen = self.address.len() as _;
        header.msg_hdr.msg_iov = pieces;
        header.msg_hdr.msg_iovlen = count as _;
        header.msg_hdr.msg_control = self.control.0.as_mut_ptr().cast();
        header.msg_hdr.msg_controllen = control_length as _;
        header
    }
}
