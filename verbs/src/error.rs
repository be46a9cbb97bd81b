//! What can go wrong.

use std::net::SocketAddr;
use std::time::Duration;

use crate::{Completion, Ending, LinkError, Mtu, Refusal};

/// What can go wrong. Each message says what to change.
#[derive(Debug, thiserror::Error)]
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

    /// There is no memory for a region of so many bytes.
    #[error("cannot allocate a region of {0} bytes: register less")]
    OutOfMemory(usize),

    /// A copy into or out of a region would reach beyond it.
    #[error("{length} bytes at offset {offset} do not lie within a region of {size}")]
    #[non_exhaustive]
    OutOfBounds {
        /// Where the copy starts.
        offset: usize,
        /// Its length.
        length: usize,
        /// The region's length.
        size: usize,
    },

    /// A UD message does not fit one packet.
    #[error("a UD message of {length} bytes is above the MTU of {mtu}: send less, or use UC or RC")]
    DatagramTooLong {
        /// The message's length.
        length: u64,
        /// The port's MTU.
        mtu: Mtu,
    },

    /// This text is not an [`Endpoint`](crate::Endpoint).
    #[error("{0:?} is not an endpoint: write ADDRESS/QPN/PSN/MTU, as in 127.0.0.1/17/5000/4096")]
    BadEndpoint(String),

    /// The connection manager's handshake failed.
    #[error("no connection was made with {peer}: {ending}")]
    #[non_exhaustive]
    NotConnected {
        /// The other end.
        peer: SocketAddr,
        /// Why.
        ending: Ending,
        /// What the peer sent with a rejection.
        private_data: Vec<u8>,
    },

    /// [`wait_one`](crate::CompletionQueue::wait_one) found no completion in this time.
    #[error("no completion came within {0:?}")]
    Timeout(Duration),

    /// [`wait_one`](crate::CompletionQueue::wait_one) found this completion, of work that failed.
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
