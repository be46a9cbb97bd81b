//! JSON values over TCP, one to a line.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest read takes four characters a byte.
pub(super) const LONGEST: usize = 5 * super::LONGEST_READ as usize;

pub(super) struct Lines(BufReader<TcpStream>);

impl Lines {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        let period = Duration::from_secs(5);
        socket2::SockRef::from(&stream).set_tcp_keepalive(
            &socket2::TcpKeepalive::new().with_time(period).with_interval(period),
        )?;
        stream.set_write_timeout(Some(Duration::from_secs(30)))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub(super) fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// The whole line has to come `within` this time.
    pub(super) fn receive<T: DeserializeOwned>(
        &mut self,
        longest: usize,
        within: Duration,
    ) -> io::Result<T> {
        let (start, mut line) = (Instant::now(), Vec::new());
        while line.last() != Some(&b'\n') {
            let left = within.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
            self.0.get_ref().set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
            let piece = match self.0.fill_buf() {
                Ok([]) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(bytes) => {
                    bytes.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default()
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                    ) =>
                {
                    &[]
                }
                Err(error) => return Err(error),
            };
            line.extend(piece);
            let taken = piece.len();
            self.0.consume(taken);
            if line.len() > longest {
                return Err(io::Error::other("a line is too long"));
            }
        }
        Ok(serde_json::from_slice(&line)?)
    }
}
