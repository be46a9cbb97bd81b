//! The send window, for one queue pair and for many.

use std::time::Duration;

use softrnic_packet::{Gid, Mtu, Packet, Qpn};
use softrnic_qp::{Status::*, *};

use crate::exchange::{Exchange, THERE, TIMEOUT};
use crate::node::{RC, Setup};

fn with_window(packets: u32) -> Exchange {
    Exchange::new(Setup { window_bytes: packets * (256 + 512), ..RC })
}

#[test]
fn the_window_bounds_what_is_in_flight_and_acks_reopen_it() {
    let mut t = with_window(8);
    t.post_send(1, 16384);
    t.expect_within(3, &["SEND_FIRST 0 !ackreq", "SEND_MIDDLE 1 ackreq", "SEND_MIDDLE 2 !ackreq"]);
    assert_eq!(t.discard_output(), 5);
    t.inject("ACK 1");
    t.expect(&["SEND_MIDDLE 8", "SEND_MIDDLE 9 ackreq"]);
}

#[test]
fn a_read_above_half_the_window_is_asked_for_in_pieces() {
    let mut t = with_window(4);
    t.post_read(1, 1100);
    t.expect(&["READ_REQUEST 0 at=0 total=512", "READ_REQUEST 2 at=512 total=512"]);
    t.inject("READ_RESPONSE_FIRST 0 len=256");
    // A piece is resumed within its own bounds, which are what the responder remembers.
    t.wait(TIMEOUT);
    t.expect(&["READ_REQUEST 1 at=256 total=256", "READ_REQUEST 2 at=512 total=512"]);
    t.inject("READ_RESPONSE_ONLY 1 len=256");
    t.expect(&["READ_REQUEST 4 at=1024 total=76"]);
    t.inject("READ_RESPONSE_FIRST 2 len=256");
    t.inject("READ_RESPONSE_LAST 3 len=256");
    t.expect_completions(&[]);
    t.inject("READ_RESPONSE_ONLY 4 len=76");
    t.expect_completions(&[(1, Success)]);
}

/// A further queue pair, connected to number `theirs` at `peer`, with one WRITE posted.
fn another_writer(t: &mut Exchange, peer: Gid, theirs: u32) -> Qpn {
    let init = QpInit::new(QpType::Rc, t.domain, t.cq, t.cq);
    let qpn = t.engine.create_qp(init).unwrap();
    for step in t.steps(peer, Qpn::new(theirs)) {
        t.engine.modify_qp(qpn, &step).unwrap();
    }
    t.engine.post_send(qpn, &SendRequest::write(Data::EMPTY, THERE)).unwrap();
    qpn
}

#[test]
fn more_queue_pairs_than_the_window_holds_wait_in_line_without_timing_out() {
    let mut t = with_window(1);
    let peer = t.envelope.source;
    let qpns = [1, 2, 3, 4, 5, 6].map(|theirs| another_writer(&mut t, peer, theirs));
    t.expect(&["WRITE_ONLY 0 qp=0x1", "WRITE_ONLY 0 qp=0x2"]);

    another_writer(&mut t, "10.0.0.3".parse().unwrap(), 9);
    t.expect(&["WRITE_ONLY 0 qp=0x9"]);

    // Those that leave the line are passed over, and the one that makes room goes to its end.
    t.engine.destroy_qp(qpns[2]).unwrap();
    t.engine.modify_qp(qpns[3], &QpAttributes::new(QpState::Error)).unwrap();
    t.engine.post_send(qpns[0], &SendRequest::write(Data::EMPTY, THERE)).unwrap();
    t.inject(&format!("ACK 0 qp={}", qpns[0]));
    t.expect(&["WRITE_ONLY 0 qp=0x5"]);
    t.wait(TIMEOUT);
    assert_eq!((t.engine.counters().timeouts, t.discard_output()), (3, 3));
}

#[test]
fn a_queue_pair_whose_work_is_acknowledged_while_it_waits_in_line_can_send_again() {
    // One packet at this MTU overfills the window, and one at the least does not.
    let mut t = Exchange::new(Setup { window_bytes: 1000, mtu: Mtu::B1024, ..RC });
    let peer = t.envelope.source;
    t.setup.mtu = Mtu::B256;
    let patient = another_writer(&mut t, peer, 1);
    t.expect(&["WRITE_ONLY 0 qp=0x1"]);
    t.wait(TIMEOUT / 2);
    t.setup.mtu = Mtu::B1024;
    let others = [2, 3].map(|theirs| another_writer(&mut t, peer, theirs));
    t.expect(&["WRITE_ONLY 0 qp=0x2"]);
    t.wait(TIMEOUT / 2);
    t.expect(&[]);
    // It now waits to send again. A late ACK leaves it idle, and the line ends before it is called.
    t.inject(&format!("ACK 0 qp={patient}"));
    others.into_iter().for_each(|qpn| t.engine.destroy_qp(qpn).unwrap());
    t.engine.post_send(patient, &SendRequest::write(Data::EMPTY, THERE)).unwrap();
    t.expect(&["WRITE_ONLY 1 qp=0x1"]);
}

#[test]
fn a_storm_of_reads_on_one_queue_pair_does_not_starve_another() {
    let mut t = with_window(8);
    let (stormed, peer) = (t.qpn, t.envelope.source);
    let other = another_writer(&mut t, peer, 9);
    t.expect(&["WRITE_ONLY 0 qp=0x9"]);
    for turn in 0..100 {
        // They ask for twice what the link takes, and the repeats need no free resources.
        (0..2).for_each(|read| {
            t.inject(&format!("READ_REQUEST {} at=0 total=16384 qp={stormed}", 64 * read))
        });
        t.inject(&format!("WRITE_ONLY {turn} at=0 len=8 total=8 ackreq qp={other}"));
        let sent = t.transmit(Time::ZERO, 64 + 1);
        let is_other_s =
            |packet: &Vec<u8>| Packet::parse(packet).unwrap().headers.bth.dest_qp.get() == 9;
        assert_eq!((sent.len(), sent.iter().filter(|packet| is_other_s(packet)).count()), (65, 1));
    }
}

#[test]
fn a_queue_pair_with_no_timeout_never_waits_in_line() {
    let mut t = with_window(1);
    let peer = t.envelope.source;
    (1..=3).for_each(|theirs| _ = another_writer(&mut t, peer, theirs));
    assert_eq!(t.discard_output(), 2);
    t.setup.timeout = 0;
    another_writer(&mut t, peer, 9);
    t.expect(&["WRITE_ONLY 0 qp=0x9"]);
}

/// Sends as much as the window allows, and returns how many packets that is.
fn fill(t: &mut Exchange) -> usize {
    while t.engine.outstanding_sends(t.qpn).unwrap() < 16 {
        t.post_send(0, 16384);
    }
    t.discard_output()
}

/// The same, and then the eleventh is lost.
fn lose_one(t: &mut Exchange, next: &mut usize) -> usize {
    let sent = fill(t);
    t.wait(Duration::from_micros(50));
    *next += 10;
    t.inject(&format!("ACK {next} syndrome=0x60"));
    sent
}

fn on_a_lossy_path() -> (Exchange, usize) {
    let (mut t, mut next) = (with_window(512), 0);
    let flights = [(); 40].map(|()| lose_one(&mut t, &mut next));
    assert_eq!((&flights[..7], flights[39]), (&[512, 512, 512, 512, 512, 512, 352][..], 16));
    (t, next)
}

#[test]
fn losses_that_go_on_shrink_the_window_and_a_clean_run_restores_it() {
    let (mut t, mut next) = on_a_lossy_path();
    let flights = [(); 80].map(|()| {
        let sent = fill(&mut t);
        next += sent;
        t.inject(&format!("ACK {}", next - 1));
        sent
    });
    assert!(flights.is_sorted() && flights[1] < 32 && flights[79] == 512, "{flights:?}");
    assert_eq!([(); 2].map(|()| lose_one(&mut t, &mut next)), [512; 2]);
}

#[test]
fn on_a_lossy_path_silence_is_answered_early_and_that_spends_no_retry() {
    let (mut t, mut next) = on_a_lossy_path();
    // Only a packet that is sent once can be timed.
    for _ in 0..30 {
        next += fill(&mut t);
        t.wait(Duration::from_micros(90));
        t.inject(&format!("ACK {}", next - 1));
    }
    lose_one(&mut t, &mut next);
    let (mut waits, mut silence) = (Vec::new(), 0);
    t.discard_output();
    while t.state() == QpState::Rts {
        t.wait(Duration::from_micros(10));
        silence += 10;
        waits.extend((t.discard_output() > 0).then(|| std::mem::take(&mut silence)));
    }
    // Three round trips, doubled up to the timeout. The last NAK has spent one of seven retries.
    assert_eq!(waits[..8], [270, 540, 1080, 2160, 4320, 8640, 17_280, 34_560]);
    assert_eq!(waits[8..], [67_110; 6]);
    assert_eq!((t.engine.counters().early_timeouts, t.engine.counters().timeouts), (8, 7));
}

#[test]
fn a_crowd_takes_whole_turns() {
    let mut t = with_window(64);
    for _ in 0..100 {
        t.add_queue_pair(None);
        t.post_send(1, 16384);
    }
    let sent = t.transmit(Time::ZERO, usize::MAX);
    assert_eq!((sent.len(), sent.iter().filter(|packet| packet[0] == 0).count()), (5 * 16, 5));
    // Those five get no answer. They now have a packet each, and leave the window to others.
    t.wait(TIMEOUT);
    assert!(t.discard_output() > 64 && (1..=5).contains(&t.engine.counters().retransmits));
}

#[test]
fn a_packet_that_is_lost_again_and_again_does_not_make_the_path_lossy() {
    let mut t = with_window(512);
    for _ in 0..7 {
        assert_eq!(fill(&mut t), 512);
        t.inject("ACK 0 syndrome=0x60");
    }
    assert_eq!(fill(&mut t), 512);
}

#[test]
fn posts_may_wait_behind_two_requests_until_they_fill_a_turn() {
    let mut t = with_window(512);
    let post = |t: &mut Exchange| {
        t.post_send(0, 8);
        t.engine.is_streaming(t.qpn)
    };
    for _ in 0..2 {
        assert!(!post(&mut t) && t.discard_output() == 1);
    }
    assert_eq!((0..100).take_while(|_| post(&mut t)).count(), 63);
}
