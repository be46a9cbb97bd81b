//! What only the `shm` link has to show. It also takes part in the tests of the other links.

use std::net::IpAddr;

use softrnic::*;
use softrnic_testkit::{Process, enter_namespace, has_programs, wait_until};

use crate::fabric::{End, connected, connected_with_timeout, exercise, exercise_rc};
use crate::{Unprivileged, assert_fails, softrnic};

fn end(address: &str) -> End {
    let mut options = DeviceOptions::default().addr(address.parse::<IpAddr>().unwrap());
    options.link.kind = LinkKind::Shm;
    End::new(Device::open(&options).unwrap())
}

/// How many rings a process has mapped.
fn rings_of(process: &Process) -> usize {
    std::fs::read_to_string(format!("/proc/{}/maps", process.id()))
        .unwrap()
        .matches("memfd:softrnic ")
        .count()
}

#[test]
fn every_service_works_and_no_packet_reaches_the_kernel() {
    if !enter_namespace() {
        return;
    }
    for addresses in [["127.0.0.1", "127.0.0.2"], ["127.0.0.1"; 2], ["::1"; 2]] {
        let ends = addresses.map(end);
        exercise(&ends);
        for End { device, .. } in &ends {
            assert_eq!((device.counters().drops, device.warnings()), (Drops::default(), vec![]));
        }
    }
    let interfaces = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    assert_eq!(interfaces.split_once("lo:").unwrap().1.split_whitespace().next(), Some("0"));
}

#[test]
fn a_peer_that_is_killed_falls_silent_and_its_rings_are_given_up() {
    if !(has_programs(&["rping"]) && enter_namespace()) {
        return;
    }
    let mut server = crate::stock::under_softrnic("--link shm -- rping -s -P -V");
    crate::stock::await_server(&mut server);
    for _ in 0..3 {
        let client = crate::stock::under_softrnic("--link shm -- rping -c -V -a 127.0.0.1");
        // One each way, and the one that brought the request.
        server.await_condition("a connection", || rings_of(&client) == 3);
        drop(client);
        wait_until("the rings to go", || (rings_of(&server) == 0).then_some(()));
    }
    crate::stock::under_softrnic("--link shm -- rping -c -V -C 10 -a 127.0.0.1").succeed();
}

#[test]
fn work_for_a_device_that_has_gone_runs_out_of_retries_and_others_go_on() {
    if !enter_namespace() {
        return;
    }
    let [near, doomed, other] = ["127.0.0.1"; 3].map(end);
    let ([ours, theirs], living) = (
        connected_with_timeout([&near, &doomed], QpType::Rc, 10),
        connected([&near, &other], QpType::Rc),
    );
    drop((doomed, theirs));
    ours.post_send(&SendRequest::write(near.region.sge(..), Remote::default())).unwrap();
    let failure = near.cq.wait_one(crate::fabric::HANG_TIMEOUT).unwrap_err();
    assert!(matches!(failure, Error::Failed(done) if done.status == Status::RetryExceeded));
    assert!(near.device.warnings()[0].contains("there is no device at 127.0.0.1"));
    exercise_rc([&near, &other], &living[0]);
    assert!(near.device.counters().drops.get(DropReason::NoNeighbour) > 0);
}

#[test]
fn it_needs_no_privilege_and_keeps_users_and_links_apart() {
    let Some(nobody) = Unprivileged::new().filter(|_| enter_namespace()) else { return };
    nobody.run("", "perf read --link shm --cm --verify -n 99").succeed();
    for is_other_user in [true, false] {
        let listen = "perf write --listen --addr 127.0.0.9";
        let mut server = if is_other_user {
            nobody.run("", &format!("{listen} --link shm"))
        } else {
            softrnic(&format!("{listen} --link udp"))
        };
        server.await_log("listening on ");
        assert_fails(
            softrnic("perf write --link shm --connect 127.0.0.9 --timeout 8"),
            1,
            "it has to have --link shm or auto",
        );
    }
}
