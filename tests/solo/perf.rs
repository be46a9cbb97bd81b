//! `softrnic perf` on every service. It takes a UC or UD message for lost after 20 ms.

use crate::{alone, perf};

const TESTS: [&str; 7] = [
    "send --size 5001",
    "write --size 5001",
    "read --size 5001",
    "atomic",
    "send --size 5001 --transport uc",
    "write --size 5001 --transport uc",
    "send --transport ud",
];

#[test]
fn every_operation_delivers_all_on_a_clean_link() {
    let _alone = alone();
    for test in TESTS {
        for mode in [
            "--qps 3",
            "--cm --qps 3 --mtu 1024",
            "--latency",
            "--mtu 256 --link udp --socket-buffer 208K",
        ] {
            let report = perf(&format!("{test} {mode} --iters 1000 --verify"));
            assert!(report["verified"] == true && report["sent"] == 1000, "{report}");
            // A latency test gives up on a UC or UD message that a busy machine holds for too long.
            assert!(
                report["delivered"] == 1000 || mode == "--latency" && test.contains("transport"),
                "{report}"
            );
            assert!(report["gbps"].as_f64() > Some(0.0) && report["mpps"].as_f64() > Some(0.0));
            let latency = &report["latency_us"];
            assert_eq!(
                latency["p50"].as_f64() > Some(0.0)
                    && latency["p99"].as_f64() >= latency["p50"].as_f64(),
                mode == "--latency"
            );
        }
    }
}

#[test]
fn under_faults_rc_delivers_all_and_the_others_deliver_only_whole_messages() {
    let _alone = alone();
    for test in TESTS {
        let faults = "loss=2%,dup=0.2%,reorder=1%,corrupt=1%,delay=50us";
        let report =
            perf(&format!("{test} --iters 1000 --qps 2 --verify --fault {faults} --seed 3"));
        let reliable = !test.contains("transport");
        assert_eq!(report["verified"], true);
        assert_eq!(
            (report["delivered"] == 1000, report["retransmits"] != 0),
            (reliable, reliable),
            "{report}"
        );
        let bad_icrcs = ["client", "server"].map(|side| report[side]["drops"]["bad_icrc"].as_u64());
        assert!(
            bad_icrcs != [None, None]
                && report["client"]["drops"]["injected_loss"].as_u64() > Some(0),
            "{report}"
        );
    }
}
