//! One end of the game: a queue pair that sends a message for each one that it gets.

use std::time::{Duration, Instant};

use softrnic::{
    Access, AddressHandle, CompletionKind, CompletionQueue, Destination, Device, Endpoint, Error,
    Event, GRH_LEN, MemoryRegion, ProtectionDomain, Qkey, QueuePair, RecvRequest, Route,
    SendRequest, Sge, Status,
};

use crate::failure::{Failure, Outcome};
use crate::terminal;
use crate::values::Transport;

/// The stock programs' key.
const QKEY: Qkey = Qkey(0x1111_1111);
const RECEIVES: usize = 16;
const STALL: Duration = Duration::from_secs(10);

pub struct Player {
    device: Device,
    transport: Transport,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
    /// What is received. A server answers from here, as the stock programs do, and so echoes.
    buffer: MemoryRegion,
    /// What a client sends. It is apart, so that an echo has to overwrite something else.
    ball: MemoryRegion,
    /// Where the payload starts in the buffer.
    start: usize,
    peer: Option<(AddressHandle, Destination)>,
    unacknowledged: u32,
}

impl Player {
    pub fn new(device: &Device, transport: Transport, size: u32) -> Outcome<Self> {
        let (domain, cq) = (device.alloc_pd()?, device.create_cq(256)?);
        let start = if transport == Transport::Ud { GRH_LEN } else { 0 };
        let buffer = domain.register(start + size as usize, Access::LOCAL_WRITE)?;
        let ball = domain.register(size as usize, Access::empty())?;
        let qp = domain.create_qp(transport.qp_type(), &cq, &cq)?;
        Ok(Self {
            device: device.clone(),
            transport,
            domain,
            cq,
            qp,
            buffer,
            ball,
            start,
            peer: None,
            unacknowledged: 0,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.qp.endpoint()
    }

    pub fn connect(&mut self, remote: &Endpoint) -> Outcome {
        if self.transport == Transport::Ud {
            self.qp.activate(QKEY)?;
            let handle = self.domain.create_ah(Route::to(remote.gid))?;
            let destination = handle.destination(remote.qpn, QKEY);
            self.peer = Some((handle, destination));
        } else {
            self.qp.connect(remote)?;
        }
        Ok(self.qp.post_recv_list(&[RecvRequest::new(self.buffer.sge(..)); RECEIVES])?)
    }

    /// As the server: answers one message with itself.
    pub fn echo(&mut self) -> Outcome {
        self.receive()?;
        self.send(self.buffer.sge(self.start..))
    }

    /// As the client: one round trip. If `bytes` are given, they must come back.
    pub fn round_trip(&mut self, bytes: Option<&[u8]>) -> Outcome {
        self.ball.write(0, bytes.unwrap_or_default())?;
        self.send(self.ball.sge(..))?;
        self.receive()?;
        match bytes {
            Some(bytes) if self.buffer.to_vec(self.start..)? != bytes => {
                Err(Failure::Found("a message came back changed".into()))
            }
            _ => Ok(()),
        }
    }

    fn send(&mut self, data: Sge) -> Outcome {
        let mut request = SendRequest::send(data);
        request.destination = self.peer.as_ref().map(|&(_, destination)| destination);
        self.unacknowledged += 1;
        Ok(self.qp.post_send(&request)?)
    }

    /// Waits for the peer's next message.
    fn receive(&mut self) -> Outcome {
        let length = loop {
            if let Some(length) = self.next_completion()? {
                break length;
            }
        };
        if length as usize != self.buffer.len() {
            let (theirs, ours) = (length as usize - self.start, self.buffer.len() - self.start);
            return Err(Failure::Found(format!(
                "the peer sent {theirs} bytes, not {ours}: give both ends the same --size"
            )));
        }
        Ok(self.qp.post_recv(&RecvRequest::new(self.buffer.sge(..)))?)
    }

    /// Waits until everything sent has completed.
    pub fn finish(&mut self) -> Outcome {
        while self.unacknowledged > 0 {
            self.next_completion()?;
        }
        Ok(())
    }

    /// The length of a message, or nothing for the completion of a send.
    fn next_completion(&mut self) -> Outcome<Option<u32>> {
        let start = Instant::now();
        // Allow for a long message at a megabyte a second.
        let timeout = STALL + Duration::from_micros(self.buffer.len() as u64);
        while start.elapsed() < timeout {
            if terminal::interrupted() {
                return Err(Failure::Found("interrupted".into()));
            }
            match self.cq.wait_one(Duration::from_millis(100)) {
                Ok(done) if done.kind == CompletionKind::Recv => return Ok(Some(done.length)),
                Ok(_) => {
                    self.unacknowledged -= 1;
                    return Ok(None);
                }
                Err(Error::Timeout(_)) => {}
                Err(Error::Failed(done)) => return Err(self.explain(done.status)),
                Err(error) => return Err(error.into()),
            }
        }
        let loss = if self.transport == Transport::Rc {
            ""
        } else {
            "a packet was lost, which only RC recovers from; or "
        };
        Err(Failure::Found(format!(
            "the peer has been silent for {STALL:?}: {loss}the ends do not agree on {SETTINGS}"
        )))
    }

    /// A flush has no cause of its own: that is in an event.
    fn explain(&self, status: Status) -> Failure {
        let mut events = std::iter::from_fn(|| self.device.wait_event(Duration::ZERO));
        let refused = events.any(|event| matches!(event, Event::RequestError(_)));
        let cause =
            if refused { "the peer sent an invalid request".into() } else { status.to_string() };
        Failure::Found(format!("{cause}; check that the ends agree on {SETTINGS}"))
    }
}

const SETTINGS: &str = "transport, --size, --mtu and --iters";
