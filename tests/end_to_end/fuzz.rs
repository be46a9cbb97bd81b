//! `softrnic fuzz`, on our own engine and our own agent.

use serde_json::Value;
use softrnic_testkit::{enter_namespace, wait_until};

use crate::agents::{BareResponder, agent};
use crate::{assert_fails, rxe_captures, shell, softrnic};

fn fuzz(arguments: &str) -> Value {
    serde_json::from_str(&softrnic(&format!("fuzz --json {arguments}")).succeed()).unwrap()
}

#[test]
fn the_seed_decides_the_packets_and_a_capture_can_be_their_source() {
    let packets = |arguments: &str| {
        let report = fuzz(&format!("--rounds 300 {arguments}"));
        assert!(report["rounds"] == 300 && report["cut_short"].as_u64() < Some(10), "{report}");
        report["packets"].as_u64().unwrap()
    };
    let capture = rxe_captures().join("loss-read.pcap").display().to_string();
    assert_eq!(packets("--seed 1"), packets("--seed 1"));
    assert_ne!(packets("--seed 1"), packets("--seed 2"));
    assert!(packets(&capture) > 2 * packets(""));
    assert!(fuzz("--duration 1ms")["rounds"].as_u64() < Some(10_000));
}

#[test]
fn a_live_device_gets_no_more_than_the_rate() {
    let (_agent, target) = agent("--listen 127.69.0.1:0");
    let report =
        fuzz(&format!("{target} --addr 127.69.0.2 --rounds 100 --rate 500 --patience 30s"));
    let [packets, seconds] = ["packets", "seconds"].map(|key| report[key].as_f64().unwrap());
    assert!(packets > 400.0 && packets <= 500.0 * seconds + 3.0, "{report}");
    // The time runs out in the middle of the first round. A probe of three packets is at each end.
    let capture = rxe_captures().join("rc-write.pcap");
    let report = fuzz(&format!(
        "{target} --addr 127.69.0.2 {} --rate 10 --duration 50ms --patience 30s",
        capture.display()
    ));
    assert!(report["packets"].as_u64() <= Some(3 + 1 + 3), "{report}");
}

#[test]
fn a_device_that_dies_leaves_a_script_of_the_last_rounds() {
    if !enter_namespace() {
        return;
    }
    let (scratch, (agent, target)) = (tempfile::tempdir().unwrap(), agent("--listen 127.0.0.1:0"));
    let (folder, capture) = (scratch.path().display(), scratch.path().join("tester.pcap"));
    let fuzzer = softrnic(&format!(
        "fuzz {target} --patience 30s --json --scripts {folder} --pcap {}",
        capture.display()
    ));
    wait_until("some rounds", || capture.metadata().ok().filter(|file| file.len() > 50_000));
    drop(agent);
    let finished = fuzzer.finish();
    let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    assert!(finished.status == Some(1) && report["finding"]["symptom"] == "lost", "{report}");
    assert_eq!(report["finding"]["reproduced"], false);
    let listed =
        softrnic(&format!("conform --list {}", report["script"].as_str().unwrap())).succeed();
    assert!(listed.contains("fuzz/round-2 ") && listed.contains("fuzz/probe"), "{listed}");
}

#[test]
fn a_bare_responder_is_reset_after_each_round() {
    let responder = BareResponder::new(70, 8192);
    let target = responder.options();
    let report = responder
        .with_reset(|reset| fuzz(&format!("{target} --reset {reset} --rounds 30 --patience 30s")));
    assert!(report["rounds"] == 30 && report["cut_short"].as_u64() < Some(8), "{report}");
}

#[test]
fn a_dead_agent_is_brought_back_for_shrinking() {
    if !enter_namespace() {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let [capture, dead, back] =
        ["tester.pcap", "dead", "back"].map(|name| scratch.path().join(name));
    let (first, target) = agent("--listen 127.0.0.1:7000");
    let recover = "touch $T/dead; until [ -e $T/back ]; do sleep 0.01; done";
    let line = format!(
        "softrnic fuzz {target} --scripts $T --pcap $T/tester.pcap --patience 30s --recover '{recover}'"
    );
    let fuzzer = shell(&line, scratch.path());
    wait_until("some rounds", || capture.metadata().ok().filter(|file| file.len() > 20_000));
    drop(first);
    wait_until("the command", || dead.exists().then_some(()));
    let _second = agent("--listen 127.0.0.1:7000");
    std::fs::write(back, "").unwrap();
    // The rounds are played again, and are found not to be the cause.
    assert_fails(fuzzer, 1, "the same rounds have not made the device fail again");
}

#[test]
fn what_cannot_be_fuzzed_is_refused() {
    assert_fails(
        softrnic("fuzz --peer 127.69.1.1 --qpn 1 --psn 0 --va 0 --rkey 1"),
        2,
        "give --reset",
    );
    assert_fails(softrnic("fuzz --fault loss=1%"), 2, "leave out --fault");
    assert_fails(softrnic("fuzz /dev/null"), 2, "/dev/null");
}
