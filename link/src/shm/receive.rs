//! Receiving: a device's listening sockets, and the ring that each sender has brought.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use softrnic_packet::{Envelope, Gid};

use super::names::Addressee;
use super::ring::{Garbled, Mapping, Reader};
use super::{Conduct, record};
use crate::poller::Source;
use crate::unix_socket::{AllowedUsers, UnixConnection, UnixListener};
use crate::{Arrival, Poller, Waker, wake};

const MOST_SENDERS: usize = 4096;
/// From one ring at a time. ACKs go out in between.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_PACKETS: usize = 64;

pub(super) struct RxRings {
    local: Envelope,
    conduct: Conduct,
    poller: Arc<Poller>,
    listeners: Vec<(Addressee, UnixListener)>,
    senders: Vec<Sender>,
    /// Whether any ring has been read since all were marked as answered.
    has_read: bool,
    /// A descriptor to give up when there is none for refusing a sender with.
    spare: Option<Waker>,
    pub(super) garbled: u64,
}

struct Sender {
    addressee: Addressee,
    /// Until either end hangs up. What is in the ring by then is still delivered.
    connection: Option<UnixConnection>,
    /// Once the sender has handed it over.
    ring: Option<RxRing>,
}

struct RxRing {
    reader: Reader,
    /// The headers that its packets share.
    envelope: Envelope,
    doorbell: OwnedFd,
    /// The timestamp of the last record read.
    time: u64,
}

impl RxRings {
    pub(super) fn new(local: Envelope, conduct: Conduct, poller: Arc<Poller>) -> Self {
        let (listeners, senders) = (Vec::new(), Vec::new());
        Self {
            local,
            conduct,
            poller,
            listeners,
            senders,
            has_read: false,
            spare: Waker::create().ok(),
            garbled: 0,
        }
    }

    /// Returns whether the name was free.
    pub(super) fn listen(
        &mut self,
        addressee: Addressee,
        name: &str,
        control: &Epoll,
    ) -> io::Result<bool> {
        let Some(listener) = UnixListener::open(name)? else { return Ok(false) };
        // Edge-triggered, since it stays readable while there is no descriptor to accept with.
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        control.add(&listener, EpollEvent::new(flags, listener.as_fd().as_raw_fd() as u64))?;
        self.listeners.push((addressee, listener));
        Ok(true)
    }

    /// Its senders have to find whoever has the name next.
    pub(super) fn unlisten(&mut self, addressee: Addressee, control: &Epoll) {
        for (_, listener) in self.listeners.extract_if(.., |(open, _)| *open == addressee) {
            wake::unwatch(control, listener);
        }
        for sender in self.senders.iter_mut().filter(|sender| sender.addressee == addressee) {
            sender.hang_up(control, &self.poller);
        }
    }

    pub(super) fn is_listener(&self, descriptor: RawFd) -> bool {
        self.listeners.iter().any(|(_, listener)| listener.as_fd().as_raw_fd() == descriptor)
    }

    /// Accepts all pending connections. Without a descriptor to spare it refuses them, so that
    /// they turn to UDP and do not wait for ever. It fails if it cannot even do that.
    pub(super) fn accept(&mut self, control: &Epoll) -> io::Result<()> {
        for index in 0..self.listeners.len() {
            while let Some(connection) = self.admit(index)? {
                if self.senders.len() < MOST_SENDERS {
                    control.add(&connection.0, wake::readable(&connection.0))?;
                    let (addressee, descriptor) =
                        (self.listeners[index].0, connection.0.as_raw_fd());
                    self.senders.push(Sender {
                        addressee,
                        connection: Some(connection),
                        ring: None,
                    });
                    self.on_readable(descriptor, control);
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, index: usize) -> io::Result<Option<UnixConnection>> {
        let listener = &self.listeners[index].1;
        listener.accept(AllowedUsers::SameUser).or_else(|_| {
            drop(self.spare.take());
            let callers =
                std::iter::from_fn(|| listener.accept(AllowedUsers::SameUser).transpose());
            let refused = callers.take(MOST_SENDERS).try_for_each(|caller| caller.map(drop));
            self.spare = Waker::create().ok();
            refused.map(|()| None)
        })
    }

    /// A sender's one message is its address, with its ring. After that it can only have gone.
    pub(super) fn on_readable(&mut self, descriptor: RawFd, control: &Epoll) {
        let is_it = |connection: &UnixConnection| connection.0.as_raw_fd() == descriptor;
        let found = self.senders.iter_mut().find(|one| one.connection.as_ref().is_some_and(is_it));
        if let Some(sender) = found
            && let Err(error) = sender.take_ring(self.local, self.conduct, &self.poller)
            && error.kind() != io::ErrorKind::WouldBlock
        {
            sender.hang_up(control, &self.poller);
        }
    }

    /// Returns whether there was anything.
    pub(super) fn receive(
        &mut self,
        control: &Epoll,
        mut deliver: impl FnMut(Arrival<'_>),
    ) -> bool {
        let mut any = false;
        self.senders.retain_mut(|sender| match sender.receive(self.conduct, &mut deliver) {
            Ok(was_busy) => {
                any |= was_busy;
                was_busy || sender.connection.is_some()
            }
            Err(Garbled) => {
                tracing::warn!("a ring in shared memory is garbled, and is given up");
                self.garbled += 1;
                sender.hang_up(control, &self.poller);
                false
            }
        });
        self.has_read |= any;
        any
    }

    pub(super) fn mark_answered(&mut self) {
        if std::mem::take(&mut self.has_read) && self.conduct.pauses_senders {
            for ring in self.senders.iter_mut().flat_map(|sender| &mut sender.ring) {
                ring.reader.mark_answered(ring.time);
            }
        }
    }

    fn readers(&self) -> impl Iterator<Item = &Reader> {
        self.senders.iter().flat_map(|sender| &sender.ring).map(|ring| &ring.reader)
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.readers().all(Reader::is_empty)
    }

    /// Returns false if there are packets already.
    pub(super) fn arm(&self) -> bool {
        self.readers().all(Reader::arm)
    }

    pub(super) fn disarm(&self) {
        self.readers().for_each(Reader::disarm);
    }
}

impl Sender {
    #[inline]
    fn receive(
        &mut self,
        conduct: Conduct,
        deliver: &mut impl FnMut(Arrival<'_>),
    ) -> Result<bool, Garbled> {
        let Some(ring) = &mut self.ring else { return Ok(false) };
        let (mut is_whole, mut packets, mut bytes) = (true, 0, 0);
        let any = ring.reader.read(|record| {
            match record::read(record, ring.envelope, conduct.needs_icrc, &mut *deliver) {
                Some(time) => ring.time = time,
                None => is_whole = false,
            }
            (packets, bytes) = (packets + 1, bytes + record.len());
            is_whole && packets < BATCH_PACKETS && bytes < BATCH_BYTES
        })?;
        if any
            && ring.reader.has_writer_to_wake()
            && let Some(connection) = &self.connection
        {
            // It fails only if the writer has wake-ups enough, or has gone.
            let _ = connection.send(&[0]);
        }
        if is_whole { Ok(any) } else { Err(Garbled) }
    }

    fn take_ring(&mut self, local: Envelope, conduct: Conduct, poller: &Poller) -> io::Result<()> {
        let Some(connection) = &self.connection else { return Ok(()) };
        let mut envelope = local;
        envelope.source = Gid::default();
        // The kernel would install the descriptors that fit, and `nix` would not say which.
        drop([connection.0.try_clone()?, connection.0.try_clone()?]);
        let descriptors = connection.recv_with_fds(&mut envelope.source.0)?;
        let is_expected =
            self.ring.is_none() && envelope.source.is_ipv4() == local.source.is_ipv4();
        let (Ok([memory, doorbell]), true) = (<[_; 2]>::try_from(descriptors), is_expected) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let reader = Reader::new(Mapping::open(&memory.into())?);
        poller.watch(&doorbell, Source::Doorbell)?;
        if !conduct.needs_icrc {
            reader.waive_icrc();
        }
        if !conduct.pauses_senders {
            reader.set_answered_time(u64::MAX);
        }
        self.ring = Some(RxRing { reader, envelope, doorbell, time: 0 });
        Ok(())
    }

    fn hang_up(&mut self, control: &Epoll, poller: &Poller) {
        let Some(connection) = self.connection.take() else { return };
        connection.unwatch(control);
        if let Some(ring) = &self.ring {
            ring.reader.close();
            poller.unwatch(&ring.doorbell);
        }
    }
}
