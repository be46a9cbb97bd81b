//! A child process with a node, which takes orders and answers each, as lines of JSON.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::patience;
use crate::node::{Card, Flow, Node, Plan, Polling, Settings};

const SETTINGS: &str = "SOFTRNIC_PEER_SETTINGS";

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Answered with the cards.
    Create(Vec<Plan>),
    Connect(Vec<Card>),
    Destroy(Range<usize>),
    /// Answered when its own requests are complete, or one has failed.
    Run,
    AwaitReceives,
    Verify,
    /// Opens files until only so many more could be opened.
    LeaveDescriptors(usize),
    /// Answered with the report.
    Report,
    /// Answered at once. It then plays so many rounds, and dies in place of its last reply.
    PongAndDie(u32),
}

/// The parent's end. The child is killed when it is dropped.
pub struct Peer {
    child: Child,
    channel: Channel,
}

impl Peer {
    pub fn start(settings: Settings) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        // Longer than the child's own guard, which has more to say.
        ours.set_read_timeout(Some(2 * patience())).unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "peer::serve", "--ignored", "--nocapture"])
            .env(SETTINGS, serde_json::to_string(&settings).unwrap())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { child, channel: Channel(BufReader::new(ours)) }
    }

    pub fn tell(&mut self, order: &Order) {
        self.channel.send(order);
    }

    #[track_caller]
    pub fn answer<T: DeserializeOwned>(&mut self) -> T {
        self.channel.receive().expect("a peer has ended: see its standard error")
    }

    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> T {
        self.tell(order);
        self.answer()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// Returns when all its threads have stopped.
    pub fn stop(&self) {
        kill(self.pid(), Signal::SIGSTOP).unwrap();
        let status = waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
        assert!(matches!(status, WaitStatus::Stopped(..)), "{status:?}");
    }

    pub fn resume(&self) {
        kill(self.pid(), Signal::SIGCONT).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// Gives all peers the order before it waits for any, so that they work at the same time.
pub fn ask_all<T: DeserializeOwned>(peers: &mut [Peer], order: impl Fn(usize) -> Order) -> Vec<T> {
    peers.iter_mut().enumerate().for_each(|(index, peer)| peer.tell(&order(index)));
    peers.iter_mut().map(Peer::answer).collect()
}

struct Channel(BufReader<UnixStream>);

impl Channel {
    fn send(&mut self, value: &impl Serialize) {
        let line = serde_json::to_string(value).unwrap() + "\n";
        self.0.get_mut().write_all(line.as_bytes()).expect("the other process has ended");
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        let length = self.0.read_line(&mut line).expect("the other process does not answer");
        (length > 0).then(|| serde_json::from_str(&line).unwrap())
    }

    /// Each order is answered before the next is given, so none waits in the reader's buffer.
    fn is_readable(&self) -> bool {
        let mut wanted = [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)];
        poll(&mut wanted, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
    }
}

#[test]
#[ignore = "the other tests run it, as their peers"]
fn serve() {
    let Ok(settings) = std::env::var(SETTINGS) else { return };
    // If the parent has died already, the channel is at its end.
    set_pdeathsig(Signal::SIGKILL).unwrap();
    let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
    let mut channel = Channel(BufReader::new(socket.into()));
    let mut node = Node::open(serde_json::from_str(&settings).unwrap());
    while let Some(order) = channel.receive() {
        obey(order, &mut node, &mut channel);
    }
}

fn obey(order: Order, node: &mut Node, channel: &mut Channel) {
    match order {
        Order::Create(plans) => return channel.send(&node.create(&plans)),
        Order::Report => return channel.send(&node.report()),
        Order::Run => return run(node, channel),
        Order::PongAndDie(rounds) => {
            return crate::dead::pong_and_die(node, rounds, || channel.send(&()));
        }
        Order::Connect(cards) => node.connect(&cards),
        Order::Destroy(flows) => node.destroy(flows),
        Order::AwaitReceives => node.work_until(|flows| !flows.iter().any(Flow::awaits_receives)),
        Order::LeaveDescriptors(count) => leave_descriptors(count),
        Order::Verify => node.verify(),
    }
    channel.send(&());
}

fn leave_descriptors(count: usize) {
    setrlimit(Resource::RLIMIT_NOFILE, 512, 512).unwrap();
    let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len() - count);
    std::mem::forget(files);
}

/// After its own requests it goes on polling, if a program in its place would.
fn run(node: &mut Node, channel: &mut Channel) {
    node.run(0..node.flows.len());
    channel.send(&());
    let spins = node.settings.polling == Polling::Spin;
    while (spins || node.flows.iter().any(Flow::awaits_receives)) && !channel.is_readable() {
        node.progress(usize::MAX);
    }
}
