//! Receiving: a device's doors, and the ring that each caller has brought.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::sys::epoll::Epoll;
use softrnic_packet::{Envelope, Gid};

use super::names::Addressee;
use super::record;
use super::ring::{Garbled, Reader};
use crate::door::{Call, Door, Guests};
use crate::{Arrival, wake};

const MOST_CALLERS: usize = 4096;
/// From one ring at a time. ACKs go out in between.
const BATCH_BYTES: usize = 64 << 10;
const BELLS_AT_ONCE: usize = 16;

pub(super) struct Inlets {
    local: Envelope,
    doors: Vec<(Addressee, Door)>,
    all: Vec<Inlet>,
    pub(super) garbled: u64,
}

struct Inlet {
    door: Addressee,
    /// Until either end hangs up. What is in the ring by then is still delivered.
    call: Option<Call>,
    /// With the headers that its packets share, once the caller has sent it.
    ring: Option<(Reader, Envelope)>,
}

impl Inlets {
    pub(super) fn new(local: Envelope) -> Self {
        Self { local, doors: Vec::new(), all: Vec::new(), garbled: 0 }
    }

    /// Returns whether the name was free.
    pub(super) fn open_door(
        &mut self,
        addressee: Addressee,
        name: &str,
        epoll: &Epoll,
    ) -> io::Result<bool> {
        let Some(door) = Door::open(name)? else { return Ok(false) };
        epoll.add(&door, wake::readable(&door))?;
        self.doors.push((addressee, door));
        Ok(true)
    }

    /// Its callers have to find whoever has the name next.
    pub(super) fn close_door(&mut self, addressee: Addressee, epoll: &Epoll) {
        for (_, door) in self.doors.extract_if(.., |(open, _)| *open == addressee) {
            wake::unwatch(epoll, door);
        }
        for inlet in self.all.iter_mut().filter(|inlet| inlet.door == addressee) {
            inlet.hang_up(epoll);
        }
    }

    /// Lets a caller in, or listens to one. It fails if there is no descriptor to spare.
    pub(super) fn attend(&mut self, ready: RawFd, epoll: &Epoll) -> io::Result<()> {
        if let Some((addressee, door)) =
            self.doors.iter().find(|(_, door)| door.as_fd().as_raw_fd() == ready)
            && let Some(call) = door.admit(Guests::None)?
            && self.all.len() < MOST_CALLERS
        {
            epoll.add(&call.0, wake::readable(&call.0))?;
            let mut inlet = Inlet { door: *addressee, call: Some(call), ring: None };
            inlet.listen(self.local, epoll);
            self.all.push(inlet);
        }
        for inlet in &mut self.all {
            if inlet.call.as_ref().is_some_and(|call| call.0.as_raw_fd() == ready) {
                inlet.listen(self.local, epoll);
            }
        }
        Ok(())
    }

    /// Returns whether there was anything.
    pub(super) fn receive(&mut self, epoll: &Epoll, mut deliver: impl FnMut(Arrival<'_>)) -> bool {
        let mut any = false;
        self.all.retain_mut(|inlet| match inlet.receive(&mut deliver) {
            Ok(was_busy) => {
                any |= was_busy;
                was_busy || inlet.call.is_some()
            }
            Err(Garbled) => {
                self.garbled += 1;
                inlet.hang_up(epoll);
                false
            }
        });
        any
    }

    /// Returns false if there are packets already.
    pub(super) fn ask_for_bells(&self) -> bool {
        self.all.iter().flat_map(|inlet| &inlet.ring).all(|(ring, _)| ring.ask_for_bell())
    }
}

impl Inlet {
    fn receive(&mut self, deliver: &mut impl FnMut(Arrival<'_>)) -> Result<bool, Garbled> {
        let Some((ring, envelope)) = &mut self.ring else { return Ok(false) };
        let mut is_whole = true;
        let any = ring.read(BATCH_BYTES, |record| {
            is_whole &= record::read(record, *envelope, &mut *deliver).is_some()
        })?;
        if is_whole { Ok(any) } else { Err(Garbled) }
    }

    fn listen(&mut self, local: Envelope, epoll: &Epoll) {
        if self.hear(local).is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            self.hang_up(epoll);
        }
    }

    /// A caller's first message is its address, with its ring. Every other is a bell.
    fn hear(&mut self, local: Envelope) -> io::Result<()> {
        let Some(call) = &self.call else { return Ok(()) };
        if self.ring.is_some() {
            return (0..BELLS_AT_ONCE).try_for_each(|_| call.hear(&mut [0]).map(drop));
        }
        let mut envelope = local;
        envelope.source = Gid::default();
        let file = call.take_over(&mut envelope.source.0)?.pop();
        let is_our_version = envelope.source.is_ipv4() == local.source.is_ipv4();
        match file {
            Some(file) if is_our_version => self.ring = Some((Reader::open(file)?, envelope)),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    fn hang_up(&mut self, epoll: &Epoll) {
        if let Some(call) = self.call.take() {
            call.unwatch(epoll);
        }
        if let Some((ring, _)) = &self.ring {
            ring.close();
        }
    }
}
