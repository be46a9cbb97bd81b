//! Bytes that both ends can make for themselves, so that a script need not spell them out.

use serde::{Deserialize, Serialize};

/// An endless run of bytes that does not repeat at any packet's length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// What a device's region starts out with.
    #[default]
    Region,
    /// What the tester sends. At each offset it differs from the other.
    Tester,
}

impl Stream {
    pub fn bytes(self, offset: u64, length: usize) -> Vec<u8> {
        let flip = if self == Self::Tester { 0xa5 } else { 0 };
        let byte = |index: u64| {
            let mixed =
                offset.wrapping_add(index).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8 ^ flip
        };
        (0..length as u64).map(byte).collect()
    }
}
