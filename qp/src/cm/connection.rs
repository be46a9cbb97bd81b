//! One connection: what its program asks for, what it has learnt of its peer, and where it stands.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use softrnic_packet::cm::{CommId, Mad, Message, RejectReason};
use softrnic_packet::{Qkey, Qpn};

use super::Way;
use crate::error::within;
use crate::time::timeout;
use crate::{Error, QpAttributes, QpType, Time, limits};

/// We wait 268 ms for an answer, and ask again 15 times.
pub(super) const RESPONSE_TIMEOUT: u8 = 16;
pub(super) const RETRIES: u8 = 15;
/// What an MRA asks for, and the most that one is granted: 69 s.
pub(super) const SERVICE_TIMEOUT: u8 = 24;
/// As long as our own retries last.
pub(super) const TIME_WAIT: Duration = timeout(RESPONSE_TIMEOUT + 4);

/// What one end asks of a connection: `rdma_conn_param`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct CmOptions<'a> {
    /// For the peer's program: up to 56 bytes to connect and 196 to accept, or 180 and 136 on UD.
    pub private_data: &'a [u8],
    /// How many of the peer's READs and atomics to serve at once. The default is 16.
    pub responder_resources: u8,
    /// How many of our own to have in flight, if the peer serves that many. The default is 16.
    pub initiator_depth: u8,
    /// The ACK timeout of both ends, chosen by the one that connects. The default is 14, or 67 ms.
    pub timeout: u8,
    /// The same for `retry_cnt`. The default is 7.
    pub retry_cnt: u8,
    /// The peer's `rnr_retry`. The default is 7, or for ever.
    pub rnr_retry: u8,
    /// The DSCP and ECN bits of both ends' packets, chosen by the one that connects.
    pub traffic_class: u8,
    /// The same for the service level.
    pub service_level: u8,
}

impl Default for CmOptions<'_> {
    fn default() -> Self {
        Self {
            private_data: &[],
            responder_resources: 16,
            initiator_depth: 16,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 7,
            traffic_class: 0,
            service_level: 0,
        }
    }
}

impl<'a> CmOptions<'a> {
    /// The defaults, with bytes for the peer's program.
    pub fn with_private_data(private_data: &'a [u8]) -> Self {
        Self { private_data, ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        within("responder_resources", self.responder_resources, 0..=limits::RD_ATOMIC)?;
        within("initiator_depth", self.initiator_depth, 0..=limits::RD_ATOMIC)?;
        within("timeout", self.timeout, 0..=31)?;
        within("retry_cnt", self.retry_cnt, 0..=7)?;
        within("rnr_retry", self.rnr_retry, 0..=7)
    }
}

/// Puts a program's private data into a message's field.
pub(super) fn fill(field: &mut [u8], data: &[u8]) -> Result<(), Error> {
    within("the private data's length", data.len() as u64, 0..=field.len() as u64)?;
    field[..data.len()].copy_from_slice(data);
    Ok(())
}

/// What the other end of a connection has said of itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CmPeer {
    /// Its address and port.
    pub address: SocketAddr,
    /// The service.
    pub qp_type: QpType,
    /// Its queue pair. One that asks on UD names none.
    pub qpn: Qpn,
    /// Whether that takes its receives from a shared queue.
    pub has_srq: bool,
    /// On UD, the Q_Key of that queue pair.
    pub qkey: Qkey,
    /// From its request, acceptance or rejection. No length travels, so it is padded with zeros.
    pub private_data: Vec<u8>,
}

impl CmPeer {
    #[doc(hidden)]
    pub fn new(address: SocketAddr, qp_type: QpType) -> Self {
        let (qpn, has_srq, qkey, private_data) = Default::default();
        Self { address, qp_type, qpn, has_srq, qkey, private_data }
    }
}

/// Where a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmState {
    /// We have asked.
    Connecting,
    /// The peer has asked, and waits for the program.
    Requested,
    /// We have accepted, and have not heard that the peer knows.
    Accepting,
    /// It is up.
    Established,
    /// We have asked to end it.
    Disconnecting,
    /// It is over.
    Ended(Ending),
}

/// Why a connection is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It was up, and one end has ended it.
    Disconnected,
    /// One end has refused it.
    Rejected(RejectReason),
    /// The peer did not answer.
    Unreachable,
    /// Our own program has given up before the answer.
    Withdrawn,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disconnected => f.write_str("it was disconnected"),
            Self::Rejected(reason) => write!(f, "it was rejected, because {reason}"),
            Self::Unreachable => {
                f.write_str("no connection manager or program there has answered in time")
            }
            Self::Withdrawn => f.write_str("the request was withdrawn, or its QP stopped"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Retry {
    pub(super) interval: Duration,
    pub(super) until: Time,
}

impl Retry {
    pub(super) fn new(now: Time, code: u8, retries: u8) -> Self {
        Self { interval: timeout(code), until: now + timeout(code) * (u32::from(retries) + 1) }
    }
}

pub(crate) struct Connection {
    pub(crate) state: CmState,
    pub(crate) peer: CmPeer,
    pub(super) way: Way,
    pub(super) remote_id: CommId,
    /// The REQ or SIDR_REQ that began it, whichever end sent that.
    pub(super) request: Mad,
    /// Our RC or UC queue pair, until the connection ends.
    pub(super) qpn: Option<Qpn>,
    /// If the program moves its queue pair itself, the moves that were agreed.
    pub(super) terms: Option<Box<[QpAttributes; 2]>>,
    pub(super) last: Option<Mad>,
    pub(super) retry: Option<Retry>,
    /// The waits, in milliseconds, before a request that finds no listener is made again.
    pub(super) second_chances: &'static [u8],
    pub(super) due: Option<Time>,
    /// The program, or a listener's backlog, still has its name.
    pub(super) is_held: bool,
}

impl Connection {
    pub(super) fn new(
        state: CmState,
        address: SocketAddr,
        qp_type: QpType,
        way: Way,
        request: Mad,
    ) -> Self {
        let (peer, remote_id) = (CmPeer::new(address, qp_type), CommId::default());
        Self {
            state,
            peer,
            way,
            remote_id,
            request,
            qpn: None,
            terms: None,
            last: None,
            retry: None,
            second_chances: &[],
            due: None,
            is_held: true,
        }
    }

    /// The messages of one handshake share a transaction.
    pub(super) fn in_handshake(&self, message: Message) -> Mad {
        Mad::new(self.request.transaction, message)
    }
}
