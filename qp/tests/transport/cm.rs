//! The connection manager, between two engines on virtual time.

use std::time::Duration;

use softrnic_packet::cm::{CommId, Mad, RejectReason};
use softrnic_packet::*;
use softrnic_qp::*;

use crate::node::{Node, QKEY, RC, Setup, UC, UD};

const PORT: u16 = 7;

struct World {
    nodes: [Node; 2],
    now: Time,
    random: fastrand::Rng,
    /// How many packets in 100 are lost, and how many doubled.
    trouble: u8,
    in_flight: Vec<(Time, usize, Vec<u8>)>,
}

impl World {
    fn new(setup: Setup, seed: u64, trouble: u8) -> Self {
        let mut nodes = [1, 2].map(|host| Node::new(host, setup, vec![0; 16]));
        for node in &mut nodes {
            let [init, ..] = node.steps(node.gid, node.qpn);
            node.engine.modify_qp(node.qpn, &init).unwrap();
        }
        nodes[1].engine.listen(setup.qp_type, PORT, 2).unwrap();
        let random = fastrand::Rng::with_seed(seed);
        Self { nodes, now: Time::ZERO, random, trouble, in_flight: Vec::new() }
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.launch();
            let timers = self.nodes.iter().filter_map(|node| node.engine.next_deadline());
            self.now =
                timers.chain(self.in_flight.iter().map(|packet| packet.0)).fold(end, Time::min);
            let now = self.now;
            let due: Vec<_> = self.in_flight.extract_if(.., |packet| packet.0 <= now).collect();
            due.iter().for_each(|(_, to, bytes)| self.deliver(*to, bytes));
            self.nodes.iter_mut().for_each(|node| node.engine.handle_timeout(now));
        }
    }

    /// A copy can be late by more than a retry, and so overtaken.
    fn launch(&mut self) {
        for from in 0..2 {
            for bytes in self.nodes[from].transmit(self.now, usize::MAX) {
                let [lost, doubled] = [(); 2].map(|()| self.random.u8(..100) < self.trouble);
                let delays = [(!lost).then_some(1), doubled.then(|| self.random.u64(1..600))];
                for delay in delays.into_iter().flatten().map(Duration::from_millis) {
                    self.in_flight.push((self.now + delay, 1 - from, bytes.clone()));
                }
            }
        }
    }

    fn deliver(&mut self, to: usize, bytes: &[u8]) {
        let network = Network::Udp(Envelope::new(self.nodes[1 - to].gid, self.nodes[to].gid));
        self.nodes[to].engine.handle_packet(self.now, &network, bytes);
    }

    fn connect(&mut self, options: &CmOptions<'_>) -> CommId {
        let (qpn, listener) = (self.nodes[0].qpn, (self.nodes[1].gid.ip(), PORT).into());
        self.nodes[0].engine.connect(qpn, listener, options).unwrap()
    }

    fn request(&mut self) -> CommId {
        let qp_type = self.nodes[1].setup.qp_type;
        let mut tries = (0..500).map(|_| {
            self.run_for(Duration::from_millis(10));
            self.nodes[1].engine.next_request(qp_type, PORT)
        });
        tries.find_map(|request| request).expect("a request")
    }

    fn accept(&mut self, id: CommId, options: &CmOptions<'_>) {
        let server = &mut self.nodes[1];
        server.engine.accept(id, server.qpn, options).unwrap();
    }

    fn states(&self, ids: [CommId; 2]) -> [CmState; 2] {
        [0, 1].map(|side| self.nodes[side].engine.query_connection(ids[side]).unwrap().0)
    }
}

#[test]
fn under_loss_and_duplicates_both_ends_agree_and_nothing_is_left() {
    for seed in 0..3000 {
        println!("seed {seed}");
        let setup = [RC, RC, UC, UD][seed as usize % 4];
        let mut world = World::new(setup, seed, 20);
        let ids = [world.connect(&CmOptions::default()), world.request()];
        let pause = Duration::from_millis(world.random.u64(..800));
        world.run_for(pause);
        let expected = if world.random.u8(..5) == 0 {
            world.nodes[1].engine.reject(ids[1], &[]).unwrap();
            CmState::Ended(Ending::Rejected(RejectReason::BY_PROGRAM))
        } else {
            world.accept(ids[1], &CmOptions::default());
            CmState::Established
        };
        // Either end, or both, may disconnect before the handshake is over.
        let is_hasty =
            expected == CmState::Established && setup.qp_type != QpType::Ud && world.random.bool();
        world.run_for(if is_hasty { pause / 100 } else { Duration::from_secs(6) });
        let states = world.states(ids);
        // Sixteen round trips in a row fail about once in ten million.
        assert!(is_hasty || states == [expected; 2], "{states:?}");

        let sides: &[usize] = [&[0][..], &[1], &[0, 1]][world.random.usize(..3)];
        sides.iter().for_each(|&side| world.nodes[side].engine.disconnect(ids[side]));
        world.run_for(Duration::from_secs(80));
        if expected == CmState::Established && setup.qp_type != QpType::Ud {
            let states = world.states(ids);
            assert!(states.iter().all(|state| matches!(state, CmState::Ended(_))), "{states:?}");
            assert!(world.nodes.iter().all(|node| node.state() == QpState::Error));
        }
        (0..2).for_each(|side| world.nodes[side].engine.close(ids[side]));
        assert_eq!(world.nodes[1].engine.next_request(setup.qp_type, PORT), None);
        world.run_for(Duration::from_secs(10));
        for node in &world.nodes {
            assert_eq!((node.engine.connections(), node.engine.next_deadline()), (0, None));
        }
    }
}

#[test]
fn the_handshake_carries_private_data_and_settles_the_read_depths() {
    let mut world = World::new(RC, 0, 0);
    let [mut asked, mut granted] =
        [b"ping", b"pong"].map(|data| CmOptions::with_private_data(data));
    (asked.initiator_depth, asked.responder_resources, asked.rnr_retry) = (8, 3, 1);
    (granted.responder_resources, granted.rnr_retry) = (5, 2);
    let ids = [world.connect(&asked), world.request()];
    // Longer than the retries last, which takes an MRA.
    world.run_for(Duration::from_secs(30));
    world.accept(ids[1], &granted);
    world.run_for(Duration::from_secs(1));
    for (side, data, expected) in [(0, b"pong", [5, 3, 2]), (1, b"ping", [3, 5, 1])] {
        let node = &world.nodes[side];
        let set = node.engine.query_qp(node.qpn).unwrap();
        assert_eq!([set.max_rd_atomic, set.max_dest_rd_atomic, set.rnr_retry], expected.map(Some));
        assert!(node.engine.query_connection(ids[side]).unwrap().1.private_data.starts_with(data));
    }
}

#[test]
fn the_first_request_stands_in_for_a_lost_rtu() {
    let mut world = World::new(RC, 0, 0);
    let ids = [world.connect(&CmOptions::default()), world.request()];
    world.accept(ids[1], &CmOptions::default());
    let rep = world.nodes[1].transmit(world.now, 1);
    world.deliver(0, &rep[0]);
    let _rtu = world.nodes[0].transmit(world.now, 1);
    assert_eq!(world.states(ids), [CmState::Established, CmState::Accepting]);
    world.nodes[0].post(SendRequest::write(Data::EMPTY, Remote::default()));
    world.run_for(Duration::from_millis(5));
    assert_eq!(world.states(ids), [CmState::Established; 2]);
}

#[test]
fn a_flood_is_bounded_by_the_backlog_and_a_queue_pair_offered_twice_is_stale() {
    let mut world = World::new(RC, 0, 0);
    world.connect(&CmOptions::default());
    let mut packet = world.nodes[0].transmit(world.now, 1).remove(0);
    let mut forge = |id: u32, qpn: u32| {
        let mut mad = Mad::parse(&packet[20..]).unwrap();
        let cm::Message::Req(req) = &mut mad.message else { panic!() };
        (req.local_id, req.qp) = (CommId(id), Qpn::new(qpn));
        packet[20..].copy_from_slice(&mad.to_bytes());
        packet.clone()
    };
    (2..1002).for_each(|number| world.deliver(1, &forge(number, number)));
    assert_eq!(world.nodes[1].engine.connections(), 2);
    assert_eq!(world.nodes[1].drops(), [(DropReason::BacklogFull, 998)]);

    world.deliver(1, &forge(5000, 2));
    let answer = world.nodes[1].transmit(world.now, 9).pop().unwrap();
    let message = Mad::parse(&answer[20..]).unwrap().message;
    assert!(matches!(message, cm::Message::Rej(rej) if rej.reason == RejectReason::STALE));
}

#[test]
fn a_request_lapses_when_its_sender_is_gone_and_is_withdrawn_when_its_queue_pair_stops() {
    for is_gone in [true, false] {
        let mut world = World::new(RC, 0, 0);
        let id = world.connect(&CmOptions::default());
        world.run_for(Duration::from_millis(10));
        if is_gone {
            world.nodes[0] = Node::new(1, RC, Vec::new());
        } else {
            world.nodes[0].move_to(QpState::Reset);
            assert_eq!(
                world.nodes[0].engine.query_connection(id).unwrap().0,
                CmState::Ended(Ending::Withdrawn)
            );
        }
        world.run_for(Duration::from_millis(if is_gone { 4400 } else { 10 }));
        assert_eq!(world.nodes[1].engine.next_request(QpType::Rc, PORT), None);
    }
}

fn user_managed(node: &Node) -> UserManagedQp {
    UserManagedQp {
        qp_type: node.setup.qp_type,
        qpn: node.qpn,
        qkey: QKEY,
        has_srq: false,
        port: 50_000,
    }
}

fn move_as_agreed(node: &mut Node, id: CommId) {
    assert_eq!(node.state(), QpState::Init);
    for step in node.engine.terms(id).unwrap().moves.unwrap() {
        node.engine.modify_qp(node.qpn, &step).unwrap();
    }
}

#[test]
fn with_a_user_managed_qp_the_rtu_waits_for_the_program_and_the_terms_fit_together() {
    for seed in 0..500 {
        println!("seed {seed}");
        let mut world = World::new(RC, seed, 10);
        let (own, listener) =
            (user_managed(&world.nodes[0]), (world.nodes[1].gid.ip(), PORT).into());
        let options = CmOptions::default();
        let ids = [
            world.nodes[0].engine.connect_user_managed(own, listener, &options).unwrap(),
            world.request(),
        ];
        // A program may ready its queue pair before it accepts, from the terms on offer.
        let server = &mut world.nodes[1];
        move_as_agreed(server, ids[1]);
        server.engine.accept_user_managed(ids[1], user_managed(server), &options).unwrap();
        world.run_for(Duration::from_secs(2));
        assert_eq!(world.states(ids), [CmState::Established, CmState::Accepting]);

        move_as_agreed(&mut world.nodes[0], ids[0]);
        world.nodes[0].engine.report_ready(ids[0]);
        world
            .nodes
            .iter_mut()
            .for_each(|node| node.post(SendRequest::write(Data::EMPTY, Remote::default())));
        world.run_for(Duration::from_secs(2));
        assert_eq!(world.states(ids), [CmState::Established; 2]);
        for node in &mut world.nodes {
            assert_eq!(node.completions()[0].status, Status::Success);
        }

        (0..2).for_each(|side| world.nodes[side].engine.close(ids[side]));
        world.run_for(Duration::from_secs(20));
        for node in &world.nodes {
            assert_eq!((node.engine.connections(), node.state()), (0, QpState::Rts));
        }
    }
}

#[test]
fn with_a_user_managed_qp_a_listener_may_be_a_little_late() {
    for (setup, late, is_found) in
        [(RC, 250, true), (UD, 250, true), (RC, 350, false), (UD, 350, false)]
    {
        let mut node = Node::new(1, setup, Vec::new());
        let (own, listener) = (user_managed(&node), (node.gid.ip(), PORT).into());
        let id = node.engine.connect_user_managed(own, listener, &CmOptions::default()).unwrap();
        for milliseconds in 0..400 {
            let now = Time::ZERO + Duration::from_millis(milliseconds);
            if milliseconds == late {
                node.engine.listen(setup.qp_type, PORT, 1).unwrap();
            }
            node.engine.handle_timeout(now);
            for packet in node.transmit(now, 9) {
                node.engine.handle_packet(
                    now,
                    &Network::Udp(Envelope::new(node.gid, node.gid)),
                    &packet,
                );
            }
        }
        assert_eq!(node.engine.next_request(setup.qp_type, PORT).is_some(), is_found);
        let refused = CmState::Ended(Ending::Rejected(RejectReason::NO_LISTENER));
        assert_eq!(node.engine.query_connection(id).unwrap().0 == refused, !is_found);
    }
}
