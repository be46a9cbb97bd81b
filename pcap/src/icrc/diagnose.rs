//! Finding what would have made a bad ICRC right.
//!
//! Some 300 mistakes are tried against 32 bits, so a fit is no accident. A rewritten ID or port is
//! 16 free bits, and so fits one corrupt packet in 65,536 by chance.

use std::fmt;

use softrnic_packet::{Network, icrc};

use super::{Covered, Mistake, finish};
use crate::dissect::Roce;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Diagnosis {
    Zero,
    Mistakes(Vec<Mistake>),
    SourcePort {
        computed_with: u16,
        seen: u16,
    },
    Identification {
        computed_with: u16,
        seen: u16,
    },
    /// Counted from the start of the network header, and from the lowest bit.
    FlippedBit {
        byte: usize,
        bit: usize,
    },
    Unknown,
}

impl Diagnosis {
    /// Its stable name. Several mistakes are joined by commas.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Mistakes(mistakes) => {
                return mistakes.iter().map(|mistake| mistake.name()).collect::<Vec<_>>().join(",");
            }
            Self::Zero => "zero",
            Self::SourcePort { .. } => "source-port",
            Self::Identification { .. } => "ip-id",
            Self::FlippedBit { .. } => "flipped-bit",
            Self::Unknown => "unknown",
        }
        .into()
    }

    /// Whether the transport packet itself may be damaged, and so cannot be believed.
    pub(crate) fn is_corruption(&self) -> bool {
        matches!(self, Self::FlippedBit { .. } | Self::Unknown)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Zero => f.write_str("it is zero, so the sender does not compute it"),
            Self::Mistakes(mistakes) => {
                let meanings: Vec<_> = mistakes.iter().map(|mistake| mistake.meaning()).collect();
                f.write_str(&meanings.join(", and "))
            }
            Self::SourcePort { computed_with, seen } => write!(
                f,
                "it fits UDP source port {computed_with} ({computed_with:#06x}), which was rewritten to {seen}"
            ),
            Self::Identification { computed_with, seen } => {
                write!(f, "it fits IP ID {computed_with:#06x}, which was rewritten to {seen:#06x}")
            }
            Self::FlippedBit { byte, bit } => write!(
                f,
                "one bit is flipped: bit {bit} of byte {byte}, counted from the network header"
            ),
            Self::Unknown => f.write_str("no usual mistake fits, so the frame is probably corrupt"),
        }
    }
}

/// For a whole packet whose ICRC is bad.
pub(crate) fn diagnose(roce: &Roce<'_>) -> Diagnosis {
    let Some((packet, stored)) = roce.view.datagram.split_last_chunk() else {
        return Diagnosis::Unknown;
    };
    let (covered, stored) =
        (Covered { network: roce.network, packet }, u32::from_le_bytes(*stored));
    if stored == 0 {
        return Diagnosis::Zero;
    }
    // A mirror port spoils every packet of a capture, so its sign is tried before the long search.
    let rewritten = rewritten(roce);
    rewritten
        .clone()
        .filter(|_| roce.is_from_its_own_port())
        .filter(|diagnosis| matches!(diagnosis, Diagnosis::SourcePort { .. }))
        .or_else(|| mistakes(covered, stored).map(Diagnosis::Mistakes))
        .or(rewritten)
        .or_else(|| flipped_bit(covered, stored))
        .unwrap_or(Diagnosis::Unknown)
}

fn subsets(of: &[Mistake]) -> impl Iterator<Item = Vec<Mistake>> {
    (0..1_u32 << of.len()).map(move |chosen| {
        (0..of.len()).filter(|index| chosen >> index & 1 == 1).map(|index| of[index]).collect()
    })
}

/// Subsets come before their supersets, so a mistake that changes nothing is never named.
fn mistakes(covered: Covered<'_>, stored: u32) -> Option<Vec<Mistake>> {
    use Mistake::*;
    let masks = covered.steps(&[]).0.into_iter().flat_map(|step| step.masks);
    let unmasked: Vec<Mistake> = masks.map(|(.., mistake)| mistake).collect();
    let endings: Vec<_> = subsets(&[ByteOrder, BitOrder, NoInversion]).collect();
    let mut inputs = subsets(&[NoLeadingOnes, NoNetworkHeaders, NoPad])
        .chain([vec![ZeroMasks]])
        .chain(subsets(&unmasked).skip(1));
    inputs.find_map(|input| {
        let crc = covered.icrc(&input);
        let ending = endings.iter().find(|ending| finish(crc, ending) == stored)?;
        Some([input.as_slice(), ending].concat())
    })
}

fn rewritten(roce: &Roce<'_>) -> Option<Diagnosis> {
    let Network::Udp(envelope) = &roce.view.network else { return None };
    let port = icrc::solve_source_port(envelope, roce.view.datagram);
    port.map(|computed_with| Diagnosis::SourcePort { computed_with, seen: envelope.source_port })
        .or_else(|| {
            let computed_with = icrc::solve_identification(envelope, roce.view.datagram)?;
            Some(Diagnosis::Identification { computed_with, seen: envelope.identification })
        })
}

/// A CRC is linear, so each bit of the frame has its own effect on it, whatever the others are.
fn flipped_bit(covered: Covered<'_>, stored: u32) -> Option<Diagnosis> {
    const POLYNOMIAL: u32 = 0xedb8_8320;
    let discrepancy = covered.icrc(&[]) ^ stored;
    let bits = 8 * (covered.network.len() + covered.packet.len() + icrc::LEN);
    let one_bit_earlier = |effect: &u32| Some(effect >> 1 ^ ((effect & 1) * POLYNOMIAL));
    let mut effects = std::iter::successors(Some(1 << 31), one_bit_earlier).take(bits);
    let position = bits - 1 - effects.position(|effect| effect == discrepancy)?;
    Some(Diagnosis::FlippedBit { byte: position / 8, bit: position % 8 })
}
