//! `softrnic sim`, and its frames as others read them.

use serde_json::Value;
use softrnic_testkit::has_programs;

use crate::{assert_fails, assert_legal, rules, shell, softrnic};

#[test]
fn a_port_s_capture_is_legal_and_tshark_counts_what_the_simulator_does() {
    if !has_programs(&["tshark"]) {
        return;
    }
    for trust in ["dscp", "pcp"] {
        let scratch = tempfile::tempdir().unwrap();
        let capture = scratch.path().join("port.pcap");
        let changes = format!(
            "--set duration=1ms --set warm_up=0 --set pfc.xoff=30KB --set ecn.pmax=20% --set switch.trust={trust}"
        );
        let output = softrnic(&format!(
            "sim incast --run 3 {changes} --json --port s0:h1 --pcap {}",
            capture.display()
        ))
        .succeed();
        let results: Value = serde_json::from_str(&output).unwrap();
        let report = assert_legal(&capture, false);
        assert_eq!(
            [rules(&report, "warning"), rules(&report, "note")],
            [vec!["congestion", "pause"], vec![]]
        );

        let count = |filter: &str| {
            let script =
                format!("tshark -o ip.check_checksum:TRUE -r $T/port.pcap -Y '{filter}' | wc -l");
            Value::from(shell(&script, scratch.path()).succeed().trim().parse::<u64>().unwrap())
        };
        let queues = results["runs"][0]["queues"].as_array().unwrap();
        let queue =
            queues.iter().find(|queue| queue["port"] == "s0:h1" && queue["priority"] == 3).unwrap();
        assert_eq!(count("macc.cbfc.pause_time.c3 > 0"), queue["pauses"]);
        assert_eq!(
            count("infiniband.bth.opcode == 0x81 && ip.dsfield.dscp == 48"),
            results["flows"][0]["cnps"]
        );
        assert_eq!(count("_ws.malformed || ip.checksum.status != 1"), 0);
        assert_eq!(count("vlan.priority == 3") == 0, trust == "dscp");
        assert!(
            ["pauses", "cnps"].iter().all(|key| results[key].as_u64() > Some(0))
                && results["drops"] == 0
        );
    }
}

#[test]
fn a_scenario_s_words_stay_text_and_its_results_repeat() {
    let scratch = tempfile::tempdir().unwrap();
    let hostile = r#""<img src=x onerror=alert(1)>\u001b[31m""#;
    let scenario = format!(
        "softrnic-scenario = 1\ntitle = {hostile}\nabout = {hostile}\nduration = '1ms'\nlink.loss = '1%'
        variant = [{{ name = {hostile} }}, {{}}]\nflow = {{ name = {hostile}, from = 'all', to = 'all' }}"
    );
    std::fs::write(scratch.path().join("mine.toml"), scenario).unwrap();
    let script = "cd $T; softrnic sim mine.toml --all --html a.html; softrnic sim - --html b.html <mine.toml >/dev/null; cmp a.html b.html
        softrnic sim mine.toml --seed 2 --html b.html >/dev/null; ! cmp -s a.html b.html";
    let output = shell(script, scratch.path()).succeed();
    let page = std::fs::read_to_string(scratch.path().join("a.html")).unwrap();
    assert!(output.contains("<img") && !output.contains('\x1b'));
    assert!(
        !page.contains("<img") && page.matches("<polyline").count() >= 6 && !page.contains("NaN")
    );
}

#[test]
fn bad_usage_says_what_to_do() {
    assert_fails(softrnic("sim incats"), 2, "did you mean incast?");
    assert_fails(softrnic("sim incast --pcap /dev/null"), 2, "choose one with --run");
    assert_fails(
        softrnic("sim incast --run 1 --pcap /dev/null --port h1:h2"),
        2,
        "no cable joins h1 and h2",
    );
    assert_fails(softrnic("sim storm --run 1 --pcap /dev/full"), 2, "No space left");
    assert_fails(softrnic("sim /dev/zero"), 2, "above 4 MiB");
    assert_fails(softrnic("sim Cargo.lock"), 2, "Cargo.lock: line");
    let warned = softrnic("sim headroom --run 1 --set duration=1us").finish();
    assert!(warned.status == Some(0) && warned.stderr.contains("needs 90974 bytes"), "{warned:?}");
}
