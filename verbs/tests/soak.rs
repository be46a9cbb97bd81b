//! A hub with 1,000 busy queue pairs at 1% loss, whose peers are killed and started again. This is
//! alone in its file, since it counts the whole process's memory and descriptors.
//!
//! It lasts for three restarts, or for `SOFTRNIC_SOAK_SECONDS`. The peers are copies of this
//! program.

use std::alloc::System;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use softrnic_packet::Rkey;
use softrnic_verbs::*;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const PEERS: usize = 10;
const LANES_EACH: usize = 100;
/// A region has what is sent, what is read back, and what the peer writes.
const PART: usize = 16 << 10;
const HANG_TIMEOUT: Duration = Duration::from_secs(60);
const HUB: &str = "SOFTRNIC_SOAK_HUB";

/// One queue pair, which writes random bytes to its peer and reads them back, again and again.
struct Lane {
    connection: Connection,
    qp: QueuePair,
    region: MemoryRegion,
    /// The peer's process and region, once it is connected.
    peer: Option<(u32, Remote)>,
    sent: Vec<u8>,
    exchanges: u64,
}

struct Station {
    device: Device,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    /// By queue pair. A hash map would double once, when it has had enough removals.
    lanes: BTreeMap<u32, Lane>,
    random: fastrand::Rng,
    compared: u64,
}

impl Station {
    /// Faults act in both directions, so only the hub has them.
    fn new(faults: &str, seed: u64) -> Self {
        let options = DeviceOptions::default().faults(faults.parse().unwrap(), seed);
        let device = Device::open(&options).unwrap();
        let (domain, cq) = (device.alloc_pd().unwrap(), device.create_cq(1 << 14).unwrap());
        Self {
            device,
            domain,
            cq,
            lanes: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
            compared: 0,
        }
    }

    fn new_qp(&self) -> QueuePair {
        self.domain.create_qp(QpType::Rc, &self.cq, &self.cq).unwrap()
    }

    fn add(
        &mut self,
        connect: impl FnOnce(&QueuePair, &CmOptions<'_>) -> Result<Connection, Error>,
    ) {
        let (qp, region) = (self.new_qp(), self.domain.register(3 * PART, Access::all()).unwrap());
        let Remote { address, rkey } = region.remote();
        let card =
            [address, rkey.0.into(), std::process::id().into()].map(u64::to_be_bytes).concat();
        if let Ok(connection) = connect(&qp, &CmOptions::with_private_data(&card)) {
            let lane =
                Lane { connection, qp, region, peer: None, sent: vec![0; PART], exchanges: 0 };
            self.lanes.insert(lane.qp.qpn().get(), lane);
        }
    }

    /// Returns the processes that connections have been lost to.
    fn work(&mut self) -> Vec<u32> {
        self.lanes.retain(|_, lane| lane.peer.is_some() || lane.begin(&mut self.random));
        let (mut completions, mut lost) = (Vec::new(), Vec::new());
        self.cq.wait(&mut completions, 1024, Duration::from_millis(10)).unwrap();
        for done in completions {
            let Some(lane) = self.lanes.get_mut(&done.qpn.get()) else { continue };
            if done.status == Status::Success {
                assert!(
                    lane.region.to_vec(PART..PART + lane.sent.len()).unwrap() == lane.sent,
                    "wrong data"
                );
                (self.compared, lane.exchanges) =
                    (self.compared + lane.sent.len() as u64, lane.exchanges + 1);
                lane.post(&mut self.random);
            } else {
                // A flush comes when a new peer has the dead one's address and queue pair number.
                assert!(matches!(done.status, Status::RetryExceeded | Status::Flushed), "{done:?}");
                lost.extend(self.lanes.remove(&done.qpn.get()).and_then(|lane| Some(lane.peer?.0)));
            }
        }
        while self.device.wait_event(Duration::ZERO).is_some() {}
        lost
    }
}

impl Lane {
    /// Returns false if it will never be connected.
    fn begin(&mut self, random: &mut fastrand::Rng) -> bool {
        let (state, peer) = self.connection.look().unwrap();
        if state == CmState::Established {
            let [address, key, process] = std::array::from_fn(|word| {
                u64::from_be_bytes(peer.private_data.as_chunks().0[word])
            });
            self.peer = Some((
                process as u32,
                Remote { address: address + 2 * PART as u64, rkey: Rkey(key as u32) },
            ));
            self.post(random);
        }
        let CmState::Ended(how) = state else { return true };
        eprintln!("a connection has not come about: {how:?}");
        false
    }

    fn post(&mut self, random: &mut fastrand::Rng) {
        let (length, remote) = (random.usize(1..=PART), self.peer.unwrap().1);
        self.sent.resize(length, 0);
        random.fill(&mut self.sent);
        self.region.write(0, &self.sent).unwrap();
        let write = SendRequest::write(self.region.sge(..length), remote).unsignaled();
        self.qp
            .post_send_list(&[
                write,
                SendRequest::read(self.region.sge(PART..PART + length), remote),
            ])
            .unwrap();
    }
}

struct Peer(Child);

impl Peer {
    fn start(hub: SocketAddr) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        Self(
            command
                .arg("--nocapture")
                .env(HUB, hub.to_string())
                .stdout(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    /// It ends by itself only if it loses the hub, or finds wrong data.
    fn play(hub: SocketAddr) {
        let mut station = Station::new("loss=0%", std::process::id().into());
        while station.work().is_empty() {
            // The hub may reject a request as stale, if the dead peer had the same number.
            for _ in station.lanes.len()..LANES_EACH {
                station.add(|qp, options| qp.start_connecting(hub, options));
            }
        }
        eprintln!("a peer has lost a connection: {:?}", station.device.counters());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Works until all lanes are to living peers, and each has made two more exchanges.
fn settle(hub: &mut Station, listener: &Listener, peers: &mut [Peer]) {
    hub.lanes.values_mut().for_each(|lane| lane.exchanges = 0);
    let (start, living) = (Instant::now(), Vec::from_iter(peers.iter().map(|peer| peer.0.id())));
    let is_busy = |lane: &Lane| {
        lane.exchanges >= 2 && lane.peer.is_some_and(|(process, _)| living.contains(&process))
    };
    while hub.lanes.len() != PEERS * LANES_EACH || !hub.lanes.values().all(is_busy) {
        while let Some(request) = listener.next_request(Duration::ZERO) {
            hub.add(|qp, options| request.start_accepting(qp, options));
        }
        assert!(
            hub.work().iter().all(|process| !living.contains(process)),
            "a living peer is lost: {:?}",
            hub.device.counters()
        );
        assert!(
            peers.iter_mut().all(|peer| peer.0.try_wait().unwrap().is_none()),
            "a peer has given up"
        );
        assert!(start.elapsed() < HANG_TIMEOUT, "it has stalled with {} lanes", hub.lanes.len());
    }
}

/// The bytes on the heap, and the open descriptors.
fn holdings() -> (usize, usize) {
    let stats = ALLOCATOR.stats();
    (
        stats.bytes_allocated - stats.bytes_deallocated,
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
    )
}

#[test]
fn a_thousand_queue_pairs_outlast_their_peers_with_no_wrong_byte_and_no_leak() {
    if let Ok(hub) = std::env::var(HUB) {
        return Peer::play(hub.parse().unwrap());
    }
    let number = |name| std::env::var(name).map_or(0, |text| text.parse().unwrap());
    let (seed, length) =
        (number("SOFTRNIC_TEST_SEED"), Duration::from_secs(number("SOFTRNIC_SOAK_SECONDS")));
    println!("SOFTRNIC_TEST_SEED={seed}");
    let mut hub = Station::new("loss=1%", seed);
    // The table of numbers grows until they have gone round once.
    (0..limits::QUEUE_PAIRS).for_each(|_| drop(hub.new_qp()));
    let listener = hub.device.listen(QpType::Rc, 0, 2000).unwrap();
    let address = (hub.device.port().gid.ip(), listener.port()).into();
    let mut peers = Vec::from_iter((0..PEERS).map(|_| Peer::start(address)));
    settle(&mut hub, &listener, &mut peers);

    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3 || start.elapsed() < length {
        peers.swap_remove(hub.random.usize(..PEERS));
        peers.push(Peer::start(address));
        settle(&mut hub, &listener, &mut peers);
        samples.push(holdings());
    }
    let ((heap, descriptors), last) = (samples[samples.len() / 10], samples[samples.len() - 1]);
    let (counters, restarts) = (hub.device.counters(), samples.len());
    println!(
        "{restarts} restarts in {:.0?}; {} MB compared at the hub, which resent {} packets; its heap and descriptors went from {:?} to {last:?}",
        start.elapsed(),
        hub.compared / 1_000_000,
        counters.retransmits,
        (heap, descriptors),
    );
    let heaps = samples.iter().step_by(restarts.div_ceil(30)).map(|(heap, _)| heap >> 10);
    println!("its heap in KiB, along the way: {:?}", Vec::from_iter(heaps));
    assert!(counters.retransmits > 0 && last.0 < heap + (512 << 10) && last.1 == descriptors);
}
