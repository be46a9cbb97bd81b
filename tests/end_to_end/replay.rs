//! `replay`, on the captures of other stacks.

use std::path::Path;

use serde_json::{Value, json};

use crate::agents::{BareResponder, agent, report};
use crate::{captures_in, public_captures, rxe_captures, shell, softrnic};

/// Returns how many recorded answers were compared, and the differences.
fn replay(capture: &Path, target: &str) -> (u64, Vec<Value>) {
    let finished = softrnic(&format!("replay --json {} {target}", capture.display())).finish();
    if finished.stderr.contains("has no such RC, UC or UD requests") {
        return (0, Vec::new());
    }
    let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    let flows = report["flows"].as_array().unwrap();
    assert!(flows.iter().all(|flow| flow["skipped"].is_null()), "{report:#}");
    let differences = Vec::from_iter(
        flows.iter().flat_map(|flow| flow["differences"].as_array().unwrap().clone()),
    );
    assert_eq!(finished.status, Some(i32::from(!differences.is_empty())));
    (flows.iter().map(|flow| flow["answers"].as_u64().unwrap()).sum(), differences)
}

/// Returns how many answers were compared. Each capture also runs as a script.
fn assert_answers_as_recorded(folder: &Path, odd_one: &str, expected: Value) -> u64 {
    let (scratch, mut total) = (tempfile::tempdir().unwrap(), 0);
    for capture in captures_in(folder) {
        let (answers, differences) = replay(&capture, "");
        let is_odd = capture.file_stem().unwrap() == odd_one;
        assert_eq!(
            json!(differences),
            if is_odd { expected.clone() } else { json!([]) },
            "{capture:?}"
        );
        if answers > 0 {
            let script = format!(
                "softrnic replay {} --script $T/s; grep -q '^> ' $T/s; softrnic conform $T/s --captures $T",
                capture.display()
            );
            let finished = shell(&script, scratch.path()).finish();
            let fails = finished.stdout.contains("expected  > READ_RESPONSE_MIDDLE psn=17");
            assert_eq!(
                (finished.status, fails),
                if capture.ends_with("loss-read.pcap") {
                    (Some(1), true)
                } else {
                    (Some(0), false)
                }
            );
        }
        total += answers;
    }
    total
}

#[test]
fn our_engine_answers_as_rxe_did_but_starts_a_resumed_read_afresh() {
    let data = |place, psn| format!("READ_RESPONSE_{place} psn={psn} len=1024");
    let resumed =
        [(44, 17, "MIDDLE", "FIRST"), (80, 43, "LAST", "ONLY"), (125, 79, "LAST", "ONLY")];
    // The second of each pair is the response that was lost.
    let expected = Value::from_iter(resumed.into_iter().flat_map(|(frame, psn, rxe, ours)| {
        [
            json!({ "frame": frame, "psn": psn, "recorded": data(rxe, psn), "replayed": data(ours, psn) }),
            json!({ "frame": null, "psn": psn, "recorded": null, "replayed": data(rxe, psn) }),
        ]
    }));
    assert!(assert_answers_as_recorded(&rxe_captures(), "loss-read", expected) > 200);
}

#[test]
fn our_engine_answers_as_hardware_did() {
    let Some(folder) = public_captures() else { return };
    let stray = json!([{ "frame": 11, "psn": -4_445_927, "recorded": "ACK psn=-4445927", "replayed": null }]);
    assert!(assert_answers_as_recorded(&folder, "rxe-vs-handwritten-stack-psn-reuse", stray) > 150);
}

#[test]
fn a_live_target_gets_the_capture_with_its_own_numbers() {
    let (_agent, target) = agent("--listen 127.65.0.1:0");
    for name in ["cm-rping", "loss-write", "rc-fetch-add"] {
        let (answers, differences) = replay(
            &rxe_captures().join(name).with_extension("pcap"),
            &format!("{target} --addr 127.65.0.2"),
        );
        assert!(answers > 0 && differences.is_empty(), "{name}: {differences:?}");
    }
    let responder = BareResponder::new(66, 1 << 16);
    assert_eq!(
        replay(
            &rxe_captures().join("rc-read.pcap"),
            &format!("{} --flat-out", responder.options())
        ),
        (40, Vec::new())
    );
}

#[test]
fn a_target_that_answers_otherwise_shows_differences() {
    let (_agent, target) = agent("--listen 127.67.0.1:0 --fault loss=30%");
    let report = report(
        &format!("replay {}/rc-read.pcap {target} --addr 127.67.0.2", rxe_captures().display()),
        1,
    );
    assert!(report["flows"][0]["differences"][0]["recorded"].is_string());
}

#[test]
fn a_capture_beyond_a_limit_is_used_up_to_there() {
    let scratch = tempfile::tempdir().unwrap();
    for work in
        ["--size 8 --iters 200000", "--size 1M --iters 97", "--size 8 --qps 4100 --iters 8200"]
    {
        let line = format!(
            "softrnic perf write {work} --pcap $T/big.pcap && softrnic replay $T/big.pcap --script $T/out"
        );
        let finished = shell(&line, scratch.path()).finish();
        assert!(
            finished.status == Some(0) && finished.stderr.contains("only the frames up to"),
            "{work}: {}",
            finished.stderr
        );
    }
}
