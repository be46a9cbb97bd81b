//! The agent's end: it serves one tester at a time.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use softrnic_verbs::Device;
use subtle::ConstantTimeEq;

use super::lines::{LONGEST, Lines};
use super::{Call, Control, DutAgent, Reply, VERSION};

/// Those that have not yet shown a token, and the one that is served.
const MOST_CALLERS: usize = 32;
const LONGEST_HELLO: usize = 4096;
const HELLO: Duration = Duration::from_secs(5);
/// A tester that is silent for longer gives way to the next. A script's waits are shorter.
const IDLE: Duration = Duration::from_secs(2 * 3600);

/// Serves for ever. `log` hears of each caller.
pub fn serve(
    listener: &TcpListener,
    device: &Device,
    token: Option<&str>,
    log: &(dyn Fn(String) + Sync),
) -> ! {
    let (agent, callers) = (Mutex::new(DutAgent::new(device.clone())), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        loop {
            match listener.accept() {
                Ok((stream, peer)) if callers.load(Relaxed) < MOST_CALLERS => {
                    callers.fetch_add(1, Relaxed);
                    let (agent, callers) = (&agent, &callers);
                    scope.spawn(move || {
                        let ending = converse(stream, agent, token)
                            .unwrap_or_else(|error| error.to_string());
                        log(format!("{peer}: {ending}"));
                        callers.fetch_sub(1, Relaxed);
                    });
                }
                Ok(_) => {}
                // With no descriptor to spare, the listener stays readable.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    })
}

/// Returns how it ended.
fn converse(stream: TcpStream, agent: &Mutex<DutAgent>, token: Option<&str>) -> io::Result<String> {
    let mut lines = Lines::new(stream)?;
    let admitted = admit(&lines.receive(LONGEST_HELLO, HELLO)?, token);
    let mut agent = match admitted
        .and_then(|()| agent.try_lock_for(HELLO).ok_or("the agent is serving another tester"))
    {
        Ok(agent) => agent,
        Err(reason) => {
            return lines
                .send(&Reply::Refused(reason.into()))
                .map(|()| format!("refused: {reason}"));
        }
    };
    let mut reply = Reply::Done;
    let error = loop {
        match lines.send(&reply).and_then(|()| lines.receive(LONGEST, IDLE)) {
            Ok(call) => {
                reply =
                    agent.call(call).unwrap_or_else(|trouble| Reply::Refused(trouble.to_string()))
            }
            Err(error) => break error,
        }
    };
    agent.close();
    if error.kind() == io::ErrorKind::UnexpectedEof { Ok("served".into()) } else { Err(error) }
}

fn admit(hello: &Call, token: Option<&str>) -> Result<(), &'static str> {
    let is_right = |given: &Option<String>| {
        token.is_none_or(|token| {
            given.as_ref().is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into())
        })
    };
    match hello {
        Call::Hello { token, .. } if !is_right(token) => {
            Err("the token is missing or wrong: give the agent's with --token")
        }
        Call::Hello { version: VERSION, .. } => Ok(()),
        Call::Hello { .. } => {
            Err("the agent is of another version: run the same softrnic at both ends")
        }
        _ => Err("the first call has to be hello"),
    }
}
