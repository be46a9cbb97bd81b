//! What a device has done, and every reason for which it drops a packet.

use std::{fmt, ops::AddAssign};

use softrnic_packet::Qpn;

use crate::outbox::Quantum;
use crate::{QpAttributes, QpType};

/// Totals since a device was opened, or a queue pair created.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets handed to the link.
    pub packets_sent: u64,
    /// Packets taken from the link with a good ICRC.
    pub packets_received: u64,
    /// The bytes of the packets sent, from the BTH to the end of the pad.
    pub bytes_sent: u64,
    /// The same of the packets received.
    pub bytes_received: u64,
    /// Request packets sent again.
    pub retransmits: u64,
    /// ACK timeouts.
    pub timeouts: u64,
    /// Silences on a lossy path that were taken for a loss before the ACK timeout.
    pub early_timeouts: u64,
    /// Work that failed with `RETRY_EXC_ERR`.
    pub retries_exceeded: u64,
    /// Work that failed with `RNR_RETRY_EXC_ERR`.
    pub rnr_retries_exceeded: u64,
    /// Requests received again, and not executed again.
    pub duplicate_requests: u64,
    /// Sequence NAKs sent.
    pub sequence_naks_sent: u64,
    /// Sequence NAKs received.
    pub sequence_naks_received: u64,
    /// Gaps noticed in READ or atomic responses.
    pub implied_naks: u64,
    /// RNR NAKs sent.
    pub rnr_naks_sent: u64,
    /// RNR NAKs received.
    pub rnr_naks_received: u64,
    /// NAKs sent that ended a connection.
    pub error_naks_sent: u64,
    /// NAKs received that ended a connection.
    pub error_naks_received: u64,
    /// Packets received that a switch had marked as having met congestion.
    pub marks_received: u64,
    /// Congestion notifications sent.
    pub cnps_sent: u64,
    /// Congestion notifications received.
    pub cnps_received: u64,
    /// PAUSE and PFC frames received, those that resume included.
    pub pauses_received: u64,
    /// Packets dropped or refused, by reason.
    pub drops: Drops,
}

/// One queue pair at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its number.
    pub qpn: Qpn,
    /// Its service.
    pub qp_type: QpType,
    /// Its state, its peer and the rest.
    pub attributes: QpAttributes,
    /// The requests in its send queue.
    pub sends: usize,
    /// The requests in its own receive queue.
    pub receives: usize,
    /// Its part of the device's counters.
    pub counters: Counters,
}

impl Counters {
    pub(crate) fn count_sent(&mut self, quantum: &Quantum<'_>) {
        self.packets_sent += u64::from(quantum.sent());
        self.bytes_sent += quantum.bytes() as u64;
    }

    pub(crate) fn count_received(&mut self, length: usize) {
        self.packets_received += 1;
        self.bytes_received += length as u64;
    }

    fn named(&mut self) -> impl Iterator<Item = (&'static str, &mut u64)> {
        macro_rules! named {
            ($($field:ident)*) => { [$((stringify!($field), &mut self.$field)),*].into_iter() };
        }
        named!(
            packets_sent packets_received bytes_sent bytes_received
            retransmits timeouts early_timeouts retries_exceeded rnr_retries_exceeded duplicate_requests
            sequence_naks_sent sequence_naks_received implied_naks
            rnr_naks_sent rnr_naks_received error_naks_sent error_naks_received marks_received cnps_sent
            cnps_received pauses_received
        )
    }

    /// Every counter but the drops, under its field's name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Vec::from_iter(self.clone().named().map(|(name, count)| (name, *count))).into_iter()
    }

    /// The counter or the drop reason of this name, or 0.
    pub fn get(&self, name: &str) -> u64 {
        let drops = self.drops.iter().map(|(reason, count)| (reason.name(), count));
        self.iter().chain(drops).find(|(known, _)| *known == name).map_or(0, |(_, count)| count)
    }

    #[doc(hidden)]
    pub fn add(&mut self, name: &str, more: u64) {
        if let Some((_, count)) = self.named().find(|(known, _)| *known == name) {
            *count += more;
        }
        if let Some(&reason) = DropReason::ALL.iter().find(|reason| reason.name() == name) {
            self.drops.add(reason, more);
        }
    }
}

macro_rules! drop_reasons {
    ($(#[doc = $doc:literal] $variant:ident $name:literal)*) => {
        /// Why a packet was dropped, or refused with a NAK.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DropReason {
            $(#[doc = $doc] $variant,)*
        }

        impl DropReason {
            const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name under which it is reported.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What it says of the packet, in a sentence.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $doc.trim_start(),)*
                }
            }
        }
    };
}

drop_reasons! {
    /// The ICRC is wrong.
    BadIcrc "bad_icrc"
    /// Its Ethernet, IP or UDP header is wrong, or is for another MAC address or VLAN.
    BadFrame "bad_frame"
    /// The MAC address of its next hop is not known.
    NoNeighbour "no_neighbour"
    /// The socket's receive buffer was full. The kernel counts a whole GSO batch as one.
    SocketOverflow "socket_overflow"
    /// The kernel refused to send it.
    SendFailed "send_failed"
    /// Fault injection lost it.
    InjectedLoss "injected_loss"
    /// Fault injection had no room to delay it.
    DelayOverflow "delay_overflow"
    /// It is too short for its headers, not a multiple of four bytes, or of another version.
    Malformed "malformed"
    /// Its opcode is reserved or a vendor's.
    UnknownOpcode "unknown_opcode"
    /// No queue pair has its destination number.
    UnknownQp "unknown_qp"
    /// It is for a multicast group that no queue pair is attached to.
    UnknownGroup "unknown_group"
    /// Its opcode is of another service than the queue pair.
    WrongService "wrong_service"
    /// The queue pair is not ready to receive, or is in error.
    WrongState "wrong_state"
    /// It is not from the address that the queue pair is connected to.
    WrongPeer "wrong_peer"
    /// It is from another partition.
    BadPkey "bad_pkey"
    /// It is a datagram with the wrong Q_Key.
    BadQkey "bad_qkey"
    /// A packet before it is missing.
    OutOfSequence "out_of_sequence"
    /// Its opcode cannot follow the one before.
    OpcodeOrder "opcode_order"
    /// Its length does not suit its opcode, its RETH or the MTU.
    BadLength "bad_length"
    /// No receive was posted for it.
    NoReceive "no_receive"
    /// The posted receive is too short for it.
    ReceiveTooShort "receive_too_short"
    /// The local buffer for it is not registered for writing.
    BadLocalBuffer "bad_local_buffer"
    /// The queue pair does not allow, or the device does not have, its operation.
    NotAllowed "not_allowed"
    /// It is an atomic on an address that is not a multiple of eight.
    Misaligned "misaligned"
    /// It is one READ or atomic more than `max_dest_rd_atomic`.
    TooManyReads "too_many_reads"
    /// No region has its key.
    BadKey "bad_key"
    /// Its region is in another protection domain.
    WrongDomain "wrong_domain"
    /// Its region does not allow its operation.
    NoRights "no_rights"
    /// It reaches outside its region.
    OutOfRange "out_of_range"
    /// It repeats a READ or atomic that is no longer remembered.
    UnmatchedDuplicate "unmatched_duplicate"
    /// It answers a PSN that is already acknowledged or was never sent.
    StaleResponse "stale_response"
    /// It is not the kind or length of answer that the request calls for.
    BadResponse "bad_response"
    /// It asks for a connection, and the listener's backlog is full.
    BacklogFull "backlog_full"
    /// It is a CM message that fits no connection, or not its state.
    StrayCmMessage "stray_cm_message"
    /// It is a UD send above the MTU.
    OversizedDatagram "oversized_datagram"
}

impl fmt::Display for DropReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A count for each [`DropReason`].
#[derive(Clone, PartialEq, Eq)]
pub struct Drops([u64; DropReason::ALL.len()]);

impl Drops {
    /// Counts `packets` more under `reason`.
    #[doc(hidden)]
    pub fn add(&mut self, reason: DropReason, packets: u64) {
        self.0[reason as usize] += packets;
    }

    /// The count of one reason.
    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    /// The reasons that have occurred, with their counts.
    pub fn iter(&self) -> impl Iterator<Item = (DropReason, u64)> {
        DropReason::ALL.iter().copied().zip(self.0).filter(|&(_, count)| count > 0)
    }
}

impl Default for Drops {
    fn default() -> Self {
        Self([0; DropReason::ALL.len()])
    }
}

impl AddAssign<&Self> for Drops {
    fn add_assign(&mut self, other: &Self) {
        for (reason, count) in other.iter() {
            self.add(reason, count);
        }
    }
}

impl fmt::Debug for Drops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
