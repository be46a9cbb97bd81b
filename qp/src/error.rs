//! Why a verbs call was refused.

use softrnic_packet::{Gid, Mtu};

use crate::{QpState, QpType};

/// Why a verbs call was refused. A refused call changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device has no such object of this kind.
    #[error("no such {0} on this device: it was destroyed, or belongs to another device")]
    NoSuch(&'static str),

    /// Other objects still depend on this one.
    #[error("the {0} is still in use: first destroy what was created with it")]
    InUse(&'static str),

    /// The device has as many of something as it takes.
    #[error("the device already has its limit of {limit} {what}: destroy some first")]
    #[non_exhaustive]
    TooMany {
        /// Of what.
        what: &'static str,
        /// How many it takes.
        limit: usize,
    },

    /// A number is too small or too large.
    #[error("{what} is {value}, but must be from {least} to {most}")]
    #[non_exhaustive]
    OutOfRange {
        /// Which one.
        what: &'static str,
        /// What was given.
        value: u64,
        /// The least that it may be.
        least: u64,
        /// The most that it may be.
        most: u64,
    },

    /// No move leads from the one state to the other.
    #[error("a QP cannot go from {from} to {to}: from {from} it may go to {}", .from.successors())]
    #[non_exhaustive]
    IllegalTransition {
        /// The state that it is in.
        from: QpState,
        /// The state that was asked for.
        to: QpState,
    },

    /// The move requires attributes that were not set.
    #[error("moving this {qp_type} QP from {from} to {to} also needs: {names}")]
    #[non_exhaustive]
    MissingAttributes {
        /// The queue pair's service.
        qp_type: QpType,
        /// The state that it is in.
        from: QpState,
        /// The state that was asked for.
        to: QpState,
        /// Those attributes, separated by commas.
        names: String,
    },

    /// Attributes were set that the move does not allow.
    #[error("moving this {qp_type} QP from {from} to {to} does not take: {names}")]
    #[non_exhaustive]
    UnexpectedAttributes {
        /// The queue pair's service.
        qp_type: QpType,
        /// The state that it is in.
        from: QpState,
        /// The state that was asked for.
        to: QpState,
        /// Those attributes, separated by commas.
        names: String,
    },

    /// The port cannot carry the path MTU.
    #[error(
        "path MTU {asked} is above the port's {most}: use {most} or less, or raise the interface's MTU"
    )]
    #[non_exhaustive]
    MtuTooLarge {
        /// What was given.
        asked: Mtu,
        /// The port's largest.
        most: Mtu,
    },

    /// A route's address cannot be a peer of this port.
    #[error(
        "{remote} cannot be reached from {local}: give a unicast address of the same IP version"
    )]
    #[non_exhaustive]
    Unreachable {
        /// The port's address.
        local: Gid,
        /// The route's.
        remote: Gid,
    },

    /// An address is not a multicast group that this port can join.
    #[error("{local} cannot join {group}: give a multicast address of the same IP version")]
    #[non_exhaustive]
    NotAGroup {
        /// The port's address.
        local: Gid,
        /// What was given.
        group: Gid,
    },

    /// The queue pair is not ready for this work request.
    #[error("the QP is in {state}: move it to {needed} before posting this")]
    #[non_exhaustive]
    WrongState {
        /// The state that it is in.
        state: QpState,
        /// The state that the request needs.
        needed: QpState,
    },

    /// A queue has no room for another work request.
    #[error(
        "the {queue} queue is full at {depth} requests: poll for completions, or create it deeper"
    )]
    QueueFull {
        /// Which queue.
        queue: &'static str,
        /// How many it holds.
        depth: u32,
    },

    /// The queue pair's service lacks the operation.
    #[error("{qp_type} has no {operation}: use an RC queue pair")]
    #[non_exhaustive]
    Unsupported {
        /// The service.
        qp_type: QpType,
        /// The operation.
        operation: &'static str,
    },

    /// A completion found its queue full. The queue takes no more.
    #[error(
        "the completion queue overflowed and lost completions: create it deeper, or poll more often"
    )]
    CqOverrun,

    /// This port of the connection manager has a listener.
    #[error("something listens on port {0} of the connection manager already: choose another")]
    PortInUse(u16),

    /// Any other mistake, in words.
    #[error("{0}")]
    Invalid(&'static str),
}

impl Error {
    /// For the system backend, whose crate cannot build the variant itself.
    #[doc(hidden)]
    pub const fn mtu_too_large(asked: Mtu, most: Mtu) -> Self {
        Self::MtuTooLarge { asked, most }
    }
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
