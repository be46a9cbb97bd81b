//! The four uses of `bpf(2)`. All that they make lives only as long as its descriptor, so a process
//! that is killed leaves nothing attached.

#![expect(unsafe_code, reason = "system calls")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use super::program::Instruction;
use crate::XdpMode;
use crate::sys::check;

const ATTACH_TO_XDP: u32 = 37;

/// `attributes` must be the start of `union bpf_attr` for `command`, with live pointers.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<usize> {
    // SAFETY: the pointer and length are those of `attributes`, and the caller vouches for the
    // rest.
    check(unsafe {
        libc::syscall(libc::SYS_bpf, command, ptr::from_ref(attributes), size_of::<T>())
    })
}

/// As [`bpf`], for a command that returns a descriptor.
unsafe fn create<T>(command: libc::c_int, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the call, and what it returns is a descriptor that is new.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd as _)) }
}

pub(super) fn socket_map(queues: u32) -> io::Result<OwnedFd> {
    const MAP_CREATE: libc::c_int = 0;
    const XSKMAP: u32 = 17;
    // SAFETY: these are the type, the sizes of key and value, and the number of entries.
    unsafe { create(MAP_CREATE, &[XSKMAP, 4, 4, queues]) }
}

pub(super) fn insert(map: &OwnedFd, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
    const MAP_UPDATE: libc::c_int = 2;
    #[repr(C)]
    struct Update([u32; 2], [u64; 3]);
    let entry = [queue, socket.as_raw_fd().cast_unsigned()];
    let [key, value] = entry.each_ref().map(|word| ptr::from_ref(word) as u64);
    // SAFETY: key and value point into `entry`, and have the sizes that the map was made with.
    unsafe { bpf(MAP_UPDATE, &Update([map.as_raw_fd().cast_unsigned(), 0], [key, value, 0])) }
        .map(drop)
}

/// `takes_fragments` lets a driver give the program frames that span several buffers.
pub(super) fn load(program: &[Instruction], takes_fragments: bool) -> io::Result<OwnedFd> {
    const PROG_LOAD: libc::c_int = 5;
    const TYPE_XDP: u32 = 6;
    const HAS_FRAGS: u32 = 1 << 5;
    #[repr(C)]
    struct Load {
        kind_and_length: [u32; 2],
        code_and_licence: [u64; 2],
        log_and_version: [u32; 5],
        flags: u32,
        name: [u8; 16],
        offload_and_attachment: [u32; 2],
    }
    let attributes = Load {
        kind_and_length: [TYPE_XDP, program.len() as u32],
        code_and_licence: [program.as_ptr() as u64, c"MIT OR Apache-2.0".as_ptr() as u64],
        log_and_version: [0; 5],
        flags: if takes_fragments { HAS_FRAGS } else { 0 },
        name: *b"softrnic\0\0\0\0\0\0\0\0",
        offload_and_attachment: [0, ATTACH_TO_XDP],
    };
    // SAFETY: the pointers are to `program`, with its length, and to a static C string.
    unsafe { create(PROG_LOAD, &attributes) }
}

pub(super) fn attach(program: &OwnedFd, interface: u32, mode: XdpMode) -> io::Result<OwnedFd> {
    const LINK_CREATE: libc::c_int = 28;
    let flags = match mode {
        XdpMode::Generic => 1 << 1,
        XdpMode::Native => 1 << 2,
    };
    // SAFETY: these are the program, the interface, the kind of attachment and its flags.
    unsafe {
        create(LINK_CREATE, &[program.as_raw_fd().cast_unsigned(), interface, ATTACH_TO_XDP, flags])
    }
}
