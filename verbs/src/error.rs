//! What can go wrong.

use std::net::SocketAddr;
use std::time::Duration;

use crate::{Completion, Ending, LinkError, Mtu, Refusal};

/// What can go wrong. Each message says what to change.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant and fields are")]
#[non_exhaustive]
pub enum Error {
    /// The device could not be opened.
    #[error(transparent)]
    Link(#[from] LinkError),

    /// The device refused a verbs call.
    #[error(transparent)]
    Refused(#[from] Refusal),

    /// The system backend has nothing to open.
    #[error("{0}")]
    NoDevice(String),
    #[error("cannot allocate a region of {0} bytes: register less")]
    OutOfMemory(usize),

    #[error("{length} bytes at offset {offset} do not lie within a region of {size}")]
    OutOfBounds { offset: usize, length: usize, size: usize },

    #[error("a UD message of {length} bytes is above the MTU of {mtu}: send less, or use UC or RC")]
    DatagramTooLong { length: u64, mtu: Mtu },

    #[error("{0:?} is not an endpoint: write ADDRESS/QPN/PSN/MTU, as in 127.0.0.1/17/5000/4096")]
    BadEndpoint(String),

    #[error("no connection was made with {peer}: {ending}")]
    NotConnected { peer: SocketAddr, ending: Ending, private_data: Vec<u8> },

    #[error("no completion came within {0:?}")]
    Timeout(Duration),

    #[error("work request {} on QP {} failed: {}", .0.id, .0.qpn, .0.status)]
    Failed(Completion),
}

/// A list of work requests was posted only in part.
#[derive(Debug, thiserror::Error)]
#[error("work request {posted} of the list was refused: {cause}")]
#[non_exhaustive]
pub struct PostError {
    /// How many were posted. The next was refused, and the rest were not tried.
    pub posted: usize,
    /// Why.
    pub cause: Error,
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        error.cause
    }
}
