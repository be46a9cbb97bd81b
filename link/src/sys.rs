//! Socket options, interface requests and other calls that `socket2` and `nix` lack.

#![expect(unsafe_code, reason = "system calls")]

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::{io, mem, ptr};

use libc::{c_int, ifreq};
use softrnic_packet::Mac;
use softrnic_qp::units::Rate;

// SAFETY: `mmsghdr` is plain data, for which zeros are valid.
pub(crate) const EMPTY_HEADER: libc::mmsghdr = unsafe { mem::zeroed() };

pub(crate) fn check(result: impl TryInto<usize>) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

/// An option's value that holds no address, so the kernel does no more than read it.
pub(crate) trait Plain {}
impl Plain for i32 {}
impl Plain for u32 {}
impl Plain for libc::packet_mreq {}

pub(crate) fn set_option(
    socket: &impl AsFd,
    level: c_int,
    name: c_int,
    value: &impl Plain,
) -> io::Result<()> {
    // SAFETY: the value holds no address.
    unsafe { set_any_option(socket, level, name, value) }
}

/// The kernel has to be free to use any memory that `value` names, in the way of the option.
pub(crate) unsafe fn set_any_option<T>(
    socket: &impl AsFd,
    level: c_int,
    name: c_int,
    value: &T,
) -> io::Result<()> {
    let (pointer, length) = (ptr::from_ref(value).cast(), size_of::<T>() as _);
    // SAFETY: the pointer and length are those of `value`, and the caller vouches for the rest.
    check(unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, pointer, length) })
        .map(drop)
}

/// An option that is a row of numbers. Those that the kernel does not know stay 0.
pub(crate) fn get_option<T: Copy + Default + From<u32> + Into<u64>, const N: usize>(
    socket: &impl AsFd,
    level: c_int,
    name: c_int,
) -> io::Result<[T; N]> {
    let mut numbers = [T::default(); N];
    let pointer = numbers.as_mut_ptr().cast();
    let mut length = size_of_val(&numbers) as libc::socklen_t;
    // SAFETY: the pointer and length are those of `numbers`, and any bits are a `u32` or a `u64`.
    check(unsafe {
        libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, pointer, &raw mut length)
    })?;
    Ok(numbers)
}

/// Gives this thread the shortest scheduler slice, so that from Linux 6.12 on it preempts a thread
/// that spins when it wakes. It gets no more of the CPU by that, and needs no privilege.
pub fn ask_for_short_slice() {
    const SLICE_NANOSECONDS: u64 = 100_000;
    // SAFETY: `sched_attr` is plain data, and both calls use one, of the size that they are told.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Binds to an address of a family that `socket2` does not know.
pub(crate) fn bind<T>(socket: &impl AsFd, address: &T) -> io::Result<()> {
    let (pointer, length) = (ptr::from_ref(address).cast(), size_of::<T>() as _);
    // SAFETY: the pointer and length are those of `address`, which the kernel only reads.
    check(unsafe { libc::bind(socket.as_fd().as_raw_fd(), pointer, length) }).map(drop)
}

/// Makes a request about an interface. Any pointer that `fill` sets has to suit the request.
fn ask(
    through: &impl AsFd,
    code: libc::c_ulong,
    name: &str,
    fill: impl FnOnce(&mut ifreq),
) -> io::Result<ifreq> {
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: ifreq = unsafe { mem::zeroed() };
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::Error::other("an interface's name has 15 bytes at most"));
    }
    for (to, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = byte as _;
    }
    fill(&mut request);
    // SAFETY: the kernel uses one `ifreq`. This file puts no pointer in one but ethtool's.
    check(unsafe { libc::ioctl(through.as_fd().as_raw_fd(), code as _, &raw mut request) })?;
    Ok(request)
}

fn ask_kernel(code: libc::c_ulong, name: &str, fill: impl FnOnce(&mut ifreq)) -> io::Result<ifreq> {
    ask(&UnixDatagram::unbound()?, code, name, fill)
}

pub(crate) fn mtu(name: &str) -> io::Result<u32> {
    // SAFETY: the request sets this member of the union.
    ask_kernel(libc::SIOCGIFMTU, name, |_| ())
        .map(|answer| unsafe { answer.ifr_ifru.ifru_mtu }.cast_unsigned())
}

pub(crate) fn set_mtu(name: &str, mtu: u32) -> io::Result<()> {
    ask_kernel(libc::SIOCSIFMTU, name, |request| request.ifr_ifru.ifru_mtu = mtu.cast_signed())
        .map(drop)
}

pub(crate) fn flags(name: &str) -> io::Result<c_int> {
    // SAFETY: the request sets this member of the union.
    ask_kernel(libc::SIOCGIFFLAGS, name, |_| ())
        .map(|answer| unsafe { answer.ifr_ifru.ifru_flags }.into())
}

pub(crate) fn bring_up(name: &str) -> io::Result<()> {
    let flags = (flags(name)? | libc::IFF_UP) as _;
    ask_kernel(libc::SIOCSIFFLAGS, name, |request| request.ifr_ifru.ifru_flags = flags).map(drop)
}

/// Nothing, if the interface does not carry Ethernet frames.
pub(crate) fn mac(name: &str) -> io::Result<Option<Mac>> {
    // SAFETY: the request sets this member of the union.
    let address = ask_kernel(libc::SIOCGIFHWADDR, name, |_| ())
        .map(|answer| unsafe { answer.ifr_ifru.ifru_hwaddr })?;
    let is_ethernet = matches!(address.sa_family, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK);
    Ok(is_ethernet
        .then(|| Mac(std::array::from_fn(|index| address.sa_data[index].to_ne_bytes()[0]))))
}

/// Joins an open `/dev/net/tun` to a tap interface, which is made if there is none.
pub(crate) fn attach_tap(tun: &impl AsFd, name: &str) -> io::Result<()> {
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
    ask(tun, libc::TUNSETIFF as _, name, |request| request.ifr_ifru.ifru_flags = flags).map(drop)
}

/// The ethtool commands that are used. Each reads a fixed structure that starts with its number.
#[derive(Clone, Copy)]
pub(crate) enum Ethtool {
    Settings = 0x01,
    DriverInfo = 0x03,
    Flags = 0x25,
    Channels = 0x3c,
}

/// The words of the answer, after the command's own.
pub(crate) fn ethtool(name: &str, command: Ethtool) -> io::Result<[u32; 63]> {
    // The longest of the structures has 49 words.
    let mut words = [0; 64];
    words[0] = command as u32;
    ask_kernel(libc::SIOCETHTOOL, name, |request| {
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast()
    })?;
    let [_, answer @ ..] = words;
    Ok(answer)
}

pub(crate) fn line_rate(name: &str) -> Option<Rate> {
    let words = ethtool(name, Ethtool::Settings).ok()?;
    let half =
        |word: u32| u32::from(u16::from_ne_bytes([word.to_ne_bytes()[0], word.to_ne_bytes()[1]]));
    let mbps = half(words[6]) << 16 | half(words[2]);
    (![0, u32::MAX].contains(&mbps)).then(|| Rate::mbps(mbps.into()))
}

pub(crate) fn receive_queues(name: &str) -> u32 {
    ethtool(name, Ethtool::Channels).map_or(1, |[_, _, _, _, receive, _, _, combined, ..]| {
        receive.saturating_add(combined).max(1)
    })
}
