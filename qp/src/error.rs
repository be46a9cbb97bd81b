//! Why a verbs call was refused.

use softrnic_packet::{Gid, Mtu};

use crate::{QpState, QpType};

/// Why a verbs call was refused. A refused call changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant and fields are")]
#[non_exhaustive]
pub enum Error {
    #[error("no such {0} on this device: it was destroyed, or belongs to another device")]
    NoSuch(&'static str),

    #[error("the {0} is still in use: first destroy what was created with it")]
    InUse(&'static str),

    #[error("the device already has its limit of {limit} {what}: destroy some first")]
    TooMany { what: &'static str, limit: usize },

    #[error("{what} is {value}, but must be from {least} to {most}")]
    OutOfRange { what: &'static str, value: u64, least: u64, most: u64 },

    #[error("a QP cannot go from {from} to {to}: from {from} it may go to {}", .from.successors())]
    IllegalTransition { from: QpState, to: QpState },

    #[error("moving this {qp_type} QP from {from} to {to} also needs: {names}")]
    MissingAttributes { qp_type: QpType, from: QpState, to: QpState, names: String },

    #[error("moving this {qp_type} QP from {from} to {to} does not take: {names}")]
    UnexpectedAttributes { qp_type: QpType, from: QpState, to: QpState, names: String },

    #[error(
        "path MTU {asked} is above the port's {most}: use {most} or less, or raise the interface's MTU"
    )]
    MtuTooLarge { asked: Mtu, most: Mtu },

    #[error(
        "{remote} cannot be reached from {local}: give a unicast address of the same IP version"
    )]
    Unreachable { local: Gid, remote: Gid },

    #[error("{local} cannot join {group}: give a multicast address of the same IP version")]
    NotAGroup { local: Gid, group: Gid },
    #[error("the QP is in {state}: move it to {needed} before posting this")]
    WrongState { state: QpState, needed: QpState },

    #[error(
        "the {queue} queue is full at {depth} requests: poll for completions, or create it deeper"
    )]
    QueueFull { queue: &'static str, depth: u32 },

    #[error("{qp_type} has no {operation}: use an RC queue pair")]
    Unsupported { qp_type: QpType, operation: &'static str },

    #[error(
        "the completion queue overflowed and lost completions: create it deeper, or poll more often"
    )]
    CqOverrun,

    #[error("something listens on port {0} of the connection manager already: choose another")]
    PortInUse(u16),

    #[error("{0}")]
    Invalid(&'static str),
}

/// Refuses a `value` outside `range`.
pub(crate) fn within<T: Into<u64> + Copy>(
    what: &'static str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result<(), Error> {
    let (value, least, most) = (value.into(), (*range.start()).into(), (*range.end()).into());
    require((least..=most).contains(&value), Error::OutOfRange { what, value, least, most })
}

pub(crate) fn require<E>(condition: bool, otherwise: E) -> Result<(), E> {
    if condition { Ok(()) } else { Err(otherwise) }
}
