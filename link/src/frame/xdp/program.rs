//! The XDP program, assembled here so that no BPF compiler is needed.
//!
//! ```text
//! if it is a PAUSE or PFC frame: redirect to this queue's socket
//! if the frame is too short for any RoCE packet: pass
//! if we have a MAC address of our own, and it is for another: pass
//! if it has a VLAN tag: unless that is ours, pass; step over it
//! for each test of the identity: unless it holds, pass
//! redirect to this queue's socket
//! ```

use std::os::fd::RawFd;

use softrnic_packet::EtherType;

use crate::frame::identity::Test;
use crate::frame::{Identity, filter};

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

const LOAD: u8 = 0x61;
const LOAD_WIDE: u8 = 0x18;
const COPY: u8 = 0xbf;
const SET: u8 = 0xb7;
const ADD: u8 = 0x07;
const AND_32: u8 = 0x54;
const JUMP_IF_ABOVE: u8 = 0x2d;
const JUMP_UNLESS_32: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

// Registers 1 to 3 are also the arguments of a call.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const FRAME: u8 = 2;
const END: u8 = 3;
const SCRATCH: u8 = 4;

// The fields of `struct xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const QUEUE: i16 = 16;

const XDP_PASS: u32 = 2;
const REDIRECT_MAP: u32 = 51;
const IS_MAP_DESCRIPTOR: u8 = 1;
const ETHERNET_LEN: u32 = 14;
const TAG_LEN: u16 = 4;
/// A jump to the end, until it is known where that is.
const TO_PASS: i16 = i16::MAX;

const fn op(code: u8, to: u8, from: u8, offset: i16, immediate: u32) -> Instruction {
    let registers = if cfg!(target_endian = "big") { to << 4 | from } else { from << 4 | to };
    Instruction { code, registers, offset, immediate }
}

/// Goes on if `test` holds, and otherwise jumps. A load is in the CPU's byte order.
fn check(test: Test, otherwise: i16) -> [Instruction; 3] {
    let as_loaded = |number: u32| match test.width {
        1 => number,
        2 => (number as u16).to_be().into(),
        _ => number.to_be(),
    };
    [
        op(LOAD | filter::size(test.width), SCRATCH, FRAME, test.offset.cast_signed(), 0),
        op(AND_32, SCRATCH, 0, 0, as_loaded(test.mask)),
        op(JUMP_UNLESS_32, SCRATCH, 0, otherwise, as_loaded(test.value)),
    ]
}

/// `map` holds a socket for each queue.
pub(super) fn assemble(identity: &Identity, map: RawFd) -> Vec<Instruction> {
    let tests = identity.roce();
    let reach = tests
        .iter()
        .map(|test| u32::from(test.offset + TAG_LEN) + test.width as u32)
        .max()
        .unwrap_or(0);
    let is_our_vlan = Test { offset: 14, width: 2, mask: 0xfff, value: identity.vlan().into() };
    let needs = |bytes| {
        [
            op(COPY, SCRATCH, FRAME, 0, 0),
            op(ADD, SCRATCH, 0, 0, bytes),
            op(JUMP_IF_ABOVE, SCRATCH, END, TO_PASS, 0),
        ]
    };
    let redirect = [
        op(LOAD, 2, CONTEXT, QUEUE, 0),
        op(LOAD_WIDE, 1, IS_MAP_DESCRIPTOR, 0, map.cast_unsigned()),
        op(0, 0, 0, 0, 0),
        // What to do on a queue that has no socket.
        op(SET, 3, 0, 0, XDP_PASS),
        op(CALL, 0, 0, 0, REDIRECT_MAP),
        op(EXIT, 0, 0, 0, 0),
    ];

    let mut program = vec![op(LOAD, FRAME, CONTEXT, DATA, 0), op(LOAD, END, CONTEXT, DATA_END, 0)];
    program.extend(needs(ETHERNET_LEN));
    program.extend(check(Test::PAUSE, redirect.len() as i16));
    program.extend(redirect);
    program.extend(needs(reach));
    program.extend(identity.destination().into_iter().flat_map(|test| check(test, TO_PASS)));
    let over_the_tag =
        [&check(is_our_vlan, TO_PASS)[..], &[op(ADD, FRAME, 0, 0, TAG_LEN.into())]].concat();
    program.extend(check(Test::ether_type(EtherType::VLAN), over_the_tag.len() as i16));
    program.extend(over_the_tag);
    program.extend(tests.into_iter().flat_map(|test| check(test, TO_PASS)));
    program.extend(redirect);
    for (distance, instruction) in
        (0..).zip(program.iter_mut().rev()).filter(|(_, one)| one.offset == TO_PASS)
    {
        instruction.offset = distance;
    }
    program.extend([op(SET, RESULT, 0, 0, XDP_PASS), op(EXIT, 0, 0, 0, 0)]);
    program
}
