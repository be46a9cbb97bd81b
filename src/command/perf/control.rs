//! What the two ends say to each other beside the RoCE traffic: one JSON value a line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::plan::Plan;
use super::report::{Report, Side};
use crate::failure::{Failure, Outcome};
use crate::terminal::{interrupted, printable};

/// Room for the endpoints of the most queue pairs.
const MAX_LINE: u64 = 2 << 20;
/// Long enough for the peer to allocate and fill the largest buffers.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// For a peer that has nothing left to do but report, and may be out of reach.
pub const LAST_WORDS: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// Client: run this.
    Hello { plan: Plan, card: Card },
    /// Server: ready.
    Welcome(Card),
    /// Server, on UC and UD: every message below this number has come or never will.
    Seen(u64),
    /// Client, on UC and UD: every message below this number has been sent.
    Sent(u64),
    /// Client: no more will come. If it ended well, this many were sent.
    Done(Option<u64>),
    /// Server: how it ended here.
    Summary(Summary),
    /// Client: how it all went.
    Result(Box<Report>),
    /// Either: the test cannot start.
    Refused(String),
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub received: u64,
    pub side: Side,
    pub error: Option<String>,
}

/// What one end needs to know of the other.
#[derive(Serialize, Deserialize)]
pub struct Card {
    pub endpoints: Vec<String>,
    pub address: u64,
    pub rkey: u32,
    pub window_bytes: u32,
    pub rd_atomic: u8,
    pub roce_v1: bool,
    /// Where a server's connection manager listens.
    pub cm_port: Option<u16>,
}

/// A thread does the reading, so that looking for a message costs no system call.
pub struct Control {
    socket: Socket,
    inbox: Receiver<Outcome<Message>>,
}

impl Control {
    pub fn new(socket: Socket) -> Outcome<Self> {
        socket.set_write_timeout(Some(REPLY_TIMEOUT)).map_err(broken)?;
        let (sender, inbox) = crossbeam_channel::bounded(64);
        let reader = BufReader::new(socket.try_clone().map_err(broken)?);
        std::thread::Builder::new().spawn(move || forward(reader, &sender)).map_err(broken)?;
        Ok(Self { socket, inbox })
    }

    pub fn pair() -> Outcome<(Self, Self)> {
        let (one, other) = Socket::pair(Domain::UNIX, Type::STREAM, None).map_err(broken)?;
        Ok((Self::new(one)?, Self::new(other)?))
    }

    pub fn send(&self, message: &Message) -> Outcome {
        let mut line = serde_json::to_vec(message).expect("a message is plain data");
        line.push(b'\n');
        (&self.socket).write_all(&line).map_err(broken)
    }

    /// The next message, if it comes within `timeout`.
    pub fn poll(&self, timeout: Duration) -> Outcome<Option<Message>> {
        if timeout.is_zero() && self.inbox.is_empty() {
            return Ok(None);
        }
        match self.inbox.recv_timeout(timeout) {
            Ok(Ok(Message::Refused(reason))) => {
                Err(Failure::Usage(format!("the peer refused: {}", printable(&reason))))
            }
            Ok(message) => message.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(hung_up()),
        }
    }

    /// Waits for a message that `pick` wants, and skips the others.
    pub fn expect<T>(&self, pick: impl Fn(Message) -> Option<T>) -> Outcome<T> {
        self.expect_within(REPLY_TIMEOUT, pick)
    }

    /// After an interrupt, the peer has only a moment more.
    pub fn expect_within<T>(
        &self,
        mut timeout: Duration,
        pick: impl Fn(Message) -> Option<T>,
    ) -> Outcome<T> {
        let start = Instant::now();
        while start.elapsed() < timeout {
            if let Some(wanted) = self.poll(Duration::from_millis(100))?.and_then(&pick) {
                return Ok(wanted);
            }
            if interrupted() {
                timeout = timeout.min(start.elapsed() + LAST_WORDS);
            }
        }
        Err(Failure::Found(format!("the peer did not answer for {timeout:.0?}")))
    }

    /// Tells the peer why the test cannot start, if it is still there to hear it.
    pub fn refuse(&self, failure: &Failure) {
        let _ = self.send(&Message::Refused(failure.to_string()));
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // This ends the reading thread. It fails only if the connection is over already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn forward(mut reader: BufReader<Socket>, inbox: &Sender<Outcome<Message>>) {
    let mut line = Vec::new();
    loop {
        line.clear();
        let message = match reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(0) => Err(hung_up()),
            Ok(_) => serde_json::from_slice(&line).map_err(|error| {
                Failure::Found(format!(
                    "the peer is not a softrnic perf: {}",
                    printable(&error.to_string())
                ))
            }),
            Err(error) => Err(broken(error)),
        };
        let last = message.is_err();
        if inbox.send(message).is_err() || last {
            return;
        }
    }
}

fn hung_up() -> Failure {
    Failure::Found("the peer hung up, or is out of reach: see its output".into())
}

fn broken(error: io::Error) -> Failure {
    Failure::Found(format!("the connection to the peer failed: {error}"))
}
