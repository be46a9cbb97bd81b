//! Which of the devices on an address a packet is for.
//!
//! Each device gives out queue pair numbers and connection names with a prefix of its own, so one
//! byte of a packet decides. Only a request for a connection names neither, and goes by its port.

use softrnic_packet::Packet;
use softrnic_packet::cm::{self, Mad, Message, ServiceId};
use softrnic_qp::QpnPrefix;

/// The top byte of the BTH's destination QP.
pub(crate) const QP_PREFIX: u32 = 5;
/// After the BTH and the DETH, at this place in the MAD's header.
pub(crate) const CM_ATTRIBUTE: u32 = 20 + 16;
const CM_MESSAGE: u32 = 20 + 24;
/// The messages that open a handshake.
pub(crate) const REQUESTS: [u16; 2] = [0x10, 0x17];
/// A SIDR_REP starts with the recipient's name for the connection.
pub(crate) const SIDR_REP: (u16, u32) = (0x18, CM_MESSAGE);
/// In every other message it follows the sender's.
pub(crate) const CM_PREFIX: u32 = CM_MESSAGE + 4;

/// That of QP 1, which is no device's own.
pub(crate) const NOBODY: QpnPrefix = QpnPrefix(0);

#[inline]
pub(crate) fn qpn_prefix(datagram: &[u8]) -> QpnPrefix {
    let byte = |offset: u32| datagram.get(offset as usize).copied().unwrap_or(0);
    if QpnPrefix(byte(QP_PREFIX)) != NOBODY {
        return QpnPrefix(byte(QP_PREFIX));
    }
    let word = |offset: u32| u16::from_be_bytes([byte(offset), byte(offset + 1)]);
    let is_for_qp_1 = word(QP_PREFIX + 1) == 1;
    if !is_for_qp_1 {
        return NOBODY;
    }
    match word(CM_ATTRIBUTE) {
        attribute if REQUESTS.contains(&attribute) => NOBODY,
        attribute if attribute == SIDR_REP.0 => QpnPrefix(byte(SIDR_REP.1)),
        _ => QpnPrefix(byte(CM_PREFIX)),
    }
}

/// Whom a packet with no QPN prefix concerns.
pub(crate) enum Concerned {
    Listener(ServiceId),
    /// One that gives up before the REP knows no name of the listener's, and does not say the port.
    Everyone,
}

pub(crate) fn concerned(datagram: &[u8]) -> Option<Concerned> {
    let packet =
        Packet::parse(datagram).ok().filter(|packet| packet.headers.bth.dest_qp == cm::QPN)?;
    match Mad::parse(packet.payload).ok()?.message {
        Message::Req(req) => Some(Concerned::Listener(req.service_id)),
        Message::SidrReq(req) => Some(Concerned::Listener(req.service_id)),
        Message::Rej(_) => Some(Concerned::Everyone),
        _ => None,
    }
}
