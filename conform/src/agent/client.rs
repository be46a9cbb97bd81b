//! The tester's end of a connection to an agent.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::lines::{LONGEST, Lines};
use super::{Call, Control, Reply, VERSION};
use crate::Trouble;

/// Enough to fill the largest region, or to find that a peer does not answer ARP.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Client(Lines);

impl Client {
    pub fn connect(agent: SocketAddr, token: Option<String>) -> Result<Self, Trouble> {
        let unreachable = |error| {
            Trouble::Lost(format!(
                "cannot reach an agent at {agent}: {error}; \
                 start `softrnic agent` there, and check its --listen"
            ))
        };
        let stream = TcpStream::connect_timeout(&agent, Duration::from_secs(10));
        let mut client = Self(stream.and_then(Lines::new).map_err(unreachable)?);
        client.call(Call::Hello { version: VERSION, token })?;
        Ok(client)
    }
}

impl Control for Client {
    fn call(&mut self, call: Call) -> Result<Reply, Trouble> {
        match self.0.send(&call).and_then(|()| self.0.receive(LONGEST, REPLY_TIMEOUT)) {
            Ok(Reply::Refused(reason)) => Err(Trouble::Refused(reason)),
            Ok(reply) => Ok(reply),
            Err(error) => {
                Err(Trouble::Lost(format!("the agent is gone, or is no softrnic agent: {error}")))
            }
        }
    }
}
