//! Classic BPF, which keeps other traffic from ever reaching a socket.

use socket2::SockFilter;

use super::identity::Test;

const LOAD: u16 = (libc::BPF_LD | libc::BPF_ABS) as u16;
const AND: u16 = (libc::BPF_ALU | libc::BPF_AND | libc::BPF_K) as u16;
const JUMP_IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// The bits of an instruction that say how wide a load is, in both kinds of BPF.
pub(super) const fn size(width: usize) -> u8 {
    (match width {
        1 => libc::BPF_B,
        2 => libc::BPF_H,
        _ => libc::BPF_W,
    }) as u8
}

/// Takes the frames that pass every test of any one list. The kernel has taken their tags off.
pub(super) fn any_of(lists: &[Vec<Test>]) -> Vec<SockFilter> {
    let mut program = Vec::new();
    for tests in lists {
        for (index, test) in tests.iter().enumerate() {
            let to_next_list = 3 * (tests.len() - index - 1) + 1;
            program.extend([
                SockFilter::new(LOAD | u16::from(size(test.width)), 0, 0, test.offset.into()),
                SockFilter::new(AND, 0, 0, test.mask),
                SockFilter::new(JUMP_IF_EQUAL, 0, to_next_list as u8, test.value),
            ]);
        }
        program.push(SockFilter::new(RETURN, 0, 0, u32::MAX));
    }
    program.push(SockFilter::new(RETURN, 0, 0, 0));
    program
}
