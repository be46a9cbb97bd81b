//! The global route header, which has the layout of an IPv6 header.

use crate::wire::{field, join};
use crate::{Gid, ParseError};

/// The global route header of RoCEv1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grh {
    /// The sender.
    pub source: Gid,
    /// The receiver.
    pub destination: Gid,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label: 20 bits.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
}

/// A GRH or an IPv6 header, with the two fields that describe what follows it.
pub(crate) struct GrhAndPayload {
    pub(crate) grh: Grh,
    pub(crate) next_header: u8,
    pub(crate) payload_length: u16,
}

impl Grh {
    /// The length on the wire, which is also the room that a UD receive leaves for it.
    pub const LEN: usize = 40;
    pub(crate) const NEXT_IS_BTH: u8 = 0x1b;
}

impl GrhAndPayload {
    /// The header before `length` bytes that run from BTH to ICRC.
    pub(crate) fn roce_v1(grh: Grh, length: usize) -> Self {
        Self { grh, next_header: Grh::NEXT_IS_BTH, payload_length: length as u16 }
    }

    /// Reads the header that starts `offset` bytes into its frame.
    pub(crate) fn from_bytes(bytes: [u8; Grh::LEN], offset: usize) -> Result<Self, ParseError> {
        let first_word = u32::from_be_bytes(field(&bytes, 0));
        let version = first_word >> 28;
        if version != 6 {
            let reason = "the EtherType announces version 6";
            return Err(ParseError::invalid("IP version", offset, version, reason));
        }
        let grh = Grh {
            source: Gid(field(&bytes, 8)),
            destination: Gid(field(&bytes, 24)),
            traffic_class: (first_word >> 20) as u8,
            flow_label: first_word & 0xf_ffff,
            hop_limit: bytes[7],
        };
        Ok(Self {
            grh,
            next_header: bytes[6],
            payload_length: u16::from_be_bytes(field(&bytes, 4)),
        })
    }

    pub(crate) fn to_bytes(&self) -> [u8; Grh::LEN] {
        let grh = &self.grh;
        let first_word = 6 << 28 | u32::from(grh.traffic_class) << 20 | grh.flow_label & 0xf_ffff;
        join(&[
            &first_word.to_be_bytes(),
            &self.payload_length.to_be_bytes(),
            &[self.next_header, grh.hop_limit],
            &grh.source.0,
            &grh.destination.0,
        ])
    }
}
