//! Where the engine writes its packets.

use softrnic_packet::{Headers, pad_count};

use crate::{DropReason, Peer, Route, ZeroCopyRef};

/// The longest packet that the engine writes: BTH, RETH, ImmDt and a full payload.
pub const MAX_PACKET_LEN: usize = 12 + 16 + 4 + 4096;

/// A link's buffer. The engine builds each packet in place, from the BTH to the end of the pad.
pub trait Outbox {
    /// What the link can take for `peer`. A link that would hold up a UD queue pair for too long
    /// may offer room for its datagrams, and drop them.
    fn room_for(&mut self, _peer: Peer, _is_datagram: bool) -> Room {
        Room::UNLIMITED
    }
    /// Room for the next packet, unless the buffer is full.
    fn room(&mut self) -> Option<&mut [u8; MAX_PACKET_LEN]>;
    /// The first `length` bytes of that room are now a packet.
    fn commit(&mut self, route: &Route, length: usize);
    /// As `commit`, for a packet whose last bytes were not written, and are `reference`. The link
    /// has to be done with them before the engine is called again.
    fn commit_zero_copy(&mut self, route: &Route, length: usize, reference: ZeroCopyRef<'_>) {
        if let Some(room) = self.room() {
            reference.copy_to(&mut room[length - reference.range.len()..length]);
            self.commit(route, length);
        }
    }
}

/// What a link can take for one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// A packet may be started while any is left. At 0 the peer's queue pairs are blocked.
    pub bytes: usize,
    /// Set by a link that never drops packets for this peer: the window that suits its buffer.
    pub lossless_window: Option<u32>,
}

impl Room {
    /// That of a link which cannot see the peer's buffer.
    pub const UNLIMITED: Self = Self { bytes: usize::MAX, lossless_window: None };
    /// What a packet takes of `bytes` beyond its own length.
    pub const PACKET_OVERHEAD: usize = 128;
}

/// The packets that one queue pair may send before the next is served.
pub(crate) struct Quantum<'a> {
    outbox: &'a mut dyn Outbox,
    sent: u32,
    bytes: usize,
    latest: usize,
    room: usize,
}

impl<'a> Quantum<'a> {
    /// Long enough to fill several GSO batches, short enough that no queue pair starves the rest.
    pub(crate) const PACKETS: u32 = 64;

    pub(crate) fn new(outbox: &'a mut dyn Outbox) -> Self {
        Self::within(outbox, Room::UNLIMITED)
    }

    pub(crate) fn within(outbox: &'a mut dyn Outbox, room: Room) -> Self {
        Self { outbox, sent: 0, bytes: 0, latest: 0, room: room.bytes }
    }

    pub(crate) fn sent(&self) -> u32 {
        self.sent
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The length of the last packet.
    pub(crate) fn latest(&self) -> usize {
        self.latest
    }

    pub(crate) fn has_room(&mut self) -> bool {
        self.sent < Self::PACKETS
            && self.bytes + self.sent as usize * Room::PACKET_OVERHEAD < self.room
            && self.outbox.room().is_some()
    }

    /// Sends a packet whose payload `fill` provides. If that fails, nothing is sent.
    #[inline(always)]
    pub(crate) fn send<'m>(
        &mut self,
        route: &Route,
        headers: &mut Headers,
        payload_length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<Option<ZeroCopyRef<'m>>, DropReason>,
    ) -> Result<(), DropReason> {
        let room = self.outbox.room().expect("has_room is asked before each packet");
        headers.bth.pad_count = pad_count(payload_length);
        let start = headers.emit(room).expect("the room holds any headers");
        let end = start + payload_length;
        let padded_end = end + usize::from(headers.bth.pad_count);
        match fill(&mut room[start..end])? {
            Some(reference) => self.outbox.commit_zero_copy(route, end, reference),
            None => {
                room[end..padded_end].fill(0);
                self.outbox.commit(route, padded_end);
            }
        }
        (self.sent, self.bytes, self.latest) = (self.sent + 1, self.bytes + padded_end, padded_end);
        Ok(())
    }

    pub(crate) fn send_headers(&mut self, route: &Route, headers: &mut Headers) {
        self.send(route, headers, 0, |_| Ok(None)).expect("there is no payload to fail");
    }

    pub(crate) fn send_bytes(&mut self, route: &Route, headers: &mut Headers, bytes: &[u8]) {
        let copy = |payload: &mut [u8]| {
            payload.copy_from_slice(bytes);
            Ok(None)
        };
        self.send(route, headers, bytes.len(), copy).expect("a copy cannot fail");
    }
}
