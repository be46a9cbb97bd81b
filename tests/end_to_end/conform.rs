//! `conform`, `agent` and `interop`, with softrnic's own engine as the device.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use softrnic::*;
use softrnic_testkit::{Process, enter_namespace, has_programs};

use crate::fabric::{Fabric, OWNING, RAW};
use crate::{assert_fails, assert_legal, decode, shell, softrnic};

pub const PFC_CASES: &[&str] = &[
    "pfc/holds-an-answer",
    "pfc/holds-read-data-and-loses-none",
    "pfc/other-priorities-go-on",
    "pfc/time-of-zero-stops-nothing",
];

#[track_caller]
pub fn report(arguments: &str, status: i32) -> Value {
    let finished = softrnic(&format!("{arguments} --json")).finish();
    let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    let failed = report["cases"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|case| case["result"] == "fail" && case["known"] != true);
    let failed =
        Vec::from_iter(failed.map(|case| format!("{}: {}", case["name"], case["message"])));
    assert_eq!(finished.status, Some(status), "{failed:#?} {}", finished.stderr);
    report
}

pub fn cases(report: &Value) -> &[Value] {
    report["cases"].as_array().unwrap()
}

pub fn names_with<'a>(report: &'a Value, result: &str) -> Vec<&'a str> {
    let cases = cases(report).iter().filter(|case| case["result"] == result);
    let mut names = Vec::from_iter(cases.map(|case| case["name"].as_str().unwrap()));
    names.sort_unstable();
    names
}

/// Returns it with the option that reaches it.
pub fn agent(arguments: &str) -> (Process, String) {
    let mut agent = softrnic(&format!("agent {arguments}"));
    let option = format!("--agent {}", agent.await_log("listening on "));
    (agent, option)
}

#[track_caller]
fn assert_all_pass(arguments: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let report = report(&format!("conform {arguments} --captures {}", scratch.path().display()), 0);
    assert_eq!(names_with(&report, "fail"), [""; 0]);
    // These need a cable of their own, which `congestion.rs` has.
    assert_eq!(names_with(&report, "skip"), if arguments.is_empty() { &[] } else { PFC_CASES });
    assert!(cases(&report).len() > 200);
}

#[test]
fn our_engine_passes_the_suite_on_virtual_time_and_through_its_agent() {
    assert_all_pass("");
    let (_agent, target) = agent("--listen 127.61.0.1:0");
    assert_all_pass(&format!("{target} --addr 127.61.0.2"));
}

#[test]
fn the_suite_runs_over_frame_links_and_ipv6() {
    let Some(mut fabric) = Fabric::switched() else { return };
    fabric.ipv6 = true;
    let [device, tester] = [0, 1].map(|side| fabric.address(side, RAW));
    let (_agent, target) = fabric.at(0, LinkKind::Raw, || {
        agent(&format!("--listen [{device}]:0 --token t --link raw --iface eth0 --addr {device}"))
    });
    fabric.at(1, OWNING[1].0, || {
        assert_all_pass(&format!("{target} --token t --link xdp --iface eth0 --addr {tester}"))
    });
}

#[test]
fn every_cell_of_the_matrix_passes_and_losses_are_real() {
    let (_agent, target) = agent("--listen 127.62.0.1:0");
    let matrix = report(&format!("interop {target} --addr 127.62.0.2 --timeout 12"), 0);
    assert_eq!(names_with(&matrix, "pass").len(), 360);
    assert!(cases(&matrix).iter().all(|cell| cell["stalled"] == false));
    for cell in cases(&matrix) {
        assert_eq!(cell["packets_lost"] != 0, cell["loss"] == "2%", "{cell}");
    }
}

#[test]
fn a_device_that_gets_nothing_through_fails_its_cells() {
    let (_agent, target) = agent("--listen 127.63.0.1:0 --fault loss=100%");
    let cells = "--transport rc --operation write --size 1 --mtus 1024 --loss 0% --timeout 8";
    let matrix = report(&format!("interop {target} --addr 127.63.0.2 {cells}"), 1);
    assert_eq!(names_with(&matrix, "fail").len(), 2);
}

#[test]
fn beyond_loopback_an_agent_needs_a_token_and_checks_it() {
    if !enter_namespace() {
        return;
    }
    assert_fails(softrnic("agent --listen 0.0.0.0"), 2, "choose a token");
    let (_agent, target) = agent("--token secret");
    assert_eq!(target, "--agent 127.0.0.1:18516");
    for token in ["", "--token secreT"] {
        assert_fails(
            softrnic(&format!("conform {target} {token}")),
            2,
            "token is missing or wrong",
        );
    }
    softrnic(&format!("conform {target} --token secret --only wire/bad-icrc")).succeed();
}

const WRONG: &str = "softrnic-script 1
case mine/right
qp rc
< WRITE_ONLY psn=0
> ACK psn=0
case mine/wrong
rule A <rule> & more.
qp rc
< WRITE_ONLY psn=1
> ACK psn=1  # \"<&>\"
";

#[test]
fn a_failure_shows_what_came_keeps_its_capture_and_can_be_known() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().display();
    std::fs::write(scratch.path().join("mine"), WRONG).unwrap();
    let arguments = format!("conform {folder}/mine --captures {folder} --junit {folder}/junit.xml");
    let wrong = &report(&arguments, 1)["cases"][1];
    assert_eq!((&wrong["line"], &wrong["expected"]), (&10.into(), &"> ACK psn=1".into()));
    assert_eq!(wrong["actual"], "> NAK psn=0 code=sequence msn=0");
    assert_eq!(decode(Path::new(wrong["capture"].as_str().unwrap())).len(), 2);
    if has_programs(&["python3"]) {
        let read = "import sys, xml.etree.ElementTree as x; r = x.parse(sys.argv[1]).getroot(); print(r.get('tests'), r.get('failures'), r[1][0].get('message'))";
        let text = shell(&format!("python3 -c \"{read}\" $T/junit.xml"), scratch.path()).succeed();
        assert!(
            text.starts_with("2 1 ") && text.contains("expected `> ACK psn=1`, but > NAK"),
            "{text}"
        );
    }

    std::fs::write(scratch.path().join("known"), "\u{feff}# ours\r\nMine/Wrong  since June\r\n")
        .unwrap();
    let text = softrnic(&format!("{arguments} --known-failures {folder}/known")).succeed();
    assert!(text.contains("1 passed, 0 failed, 1 failed as known"), "{text}");
}

#[test]
fn the_suite_can_be_shown_and_run_again_and_its_good_packets_are_legal() {
    let scratch = tempfile::tempdir().unwrap();
    let script = "softrnic conform --show --only rc/requester,cm | softrnic conform - --keep-all --captures $T | tail -1";
    let count = cases(&report("conform --list --only rc/requester,cm", 0)).len();
    let text = shell(script, scratch.path()).succeed();
    assert!(text.contains(&format!(" {count} passed, 0 failed")), "{text}");
    assert_legal(&scratch.path().join("cm-listener-peer-disconnects.pcap"), false);
    assert_fails(softrnic("conform --only nothing"), 2, "no case's name starts with");
    assert_fails(softrnic("conform README.md"), 2, "README.md:");
    assert_fails(softrnic("conform /dev/zero"), 2, "above 256 MiB");
}

/// One queue pair and one region, set up by hand as on an FPGA.
pub struct BareResponder {
    qp: QueuePair,
    region: MemoryRegion,
    tester: Endpoint,
}

impl BareResponder {
    pub fn new(net: u8, length: usize) -> Self {
        let device = Device::open(&DeviceOptions::default().addr([127, net, 0, 1])).unwrap();
        let (pd, cq) = (device.alloc_pd().unwrap(), device.create_cq(64).unwrap());
        let qp = pd.create_qp(QpType::Rc, &cq, &cq).unwrap();
        let mut tester = qp.endpoint();
        (tester.gid, tester.mtu) = (std::net::IpAddr::from([127, net, 0, 2]).into(), Mtu::B1024);
        (tester.qpn, tester.psn) = (packet::Qpn::new(0x11), packet::Psn::new(7));
        qp.connect(&tester).unwrap();
        Self { qp, region: pd.register(length, Access::all()).unwrap(), tester }
    }

    pub fn options(&self) -> String {
        let (own, remote) = (self.qp.endpoint(), self.region.remote());
        format!(
            "--addr {} --peer {} --qpn {} --psn 7 --va {} --rkey {} --length {}",
            self.tester.gid,
            own.gid,
            own.qpn,
            remote.address,
            remote.rkey.0,
            self.region.len()
        )
    }

    fn reset(&self) {
        self.qp.modify(&QpAttributes::new(QpState::Reset)).unwrap();
        self.qp.connect(&self.tester).unwrap();
    }

    /// Gives `work` a command for `--reset`, and obeys that meanwhile.
    pub fn with_reset<T: Send>(&self, work: impl FnOnce(&str) -> T + Send) -> T {
        let scratch = tempfile::tempdir().unwrap();
        let (command, signal) = (scratch.path().join("reset"), scratch.path().join("signal"));
        let script = format!("touch {0}; while [ -e {0} ]; do sleep 0.005; done", signal.display());
        std::fs::write(&command, script).unwrap();
        softrnic_testkit::run(&format!("chmod +x {}", command.display()));
        std::thread::scope(|scope| {
            let tester = scope.spawn(|| work(command.to_str().unwrap()));
            while !tester.is_finished() {
                if signal.exists() {
                    self.reset();
                    std::fs::remove_file(&signal).unwrap();
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            tester.join().unwrap()
        })
    }
}

#[test]
fn a_bare_responder_is_tested_as_far_as_the_wire_shows_and_the_rest_is_skipped() {
    let (responder, scratch) = (BareResponder::new(64, 8192), tempfile::tempdir().unwrap());
    let arguments = format!(
        "conform {} --quiet 30ms --captures {}",
        responder.options(),
        scratch.path().display()
    );
    let without_reset = report(&arguments, 0);
    assert_eq!(names_with(&without_reset, "fail"), [""; 0]);
    assert!(
        cases(&without_reset)
            .iter()
            .all(|case| case["result"] == "pass" || case["message"].is_string())
    );
    assert!(
        cases(&without_reset)
            .iter()
            .any(|case| case["result"] == "pass" && case["message"].is_string())
    );
    assert_fails(softrnic(&format!("{arguments} --only cm,uc")), 1, "nothing could be tested");
    // Its PSN has moved on.
    assert_fails(
        softrnic(&format!("{arguments} --psn 900000").replace("--psn 7 ", "")),
        1,
        "a sequence NAK: it expects PSN",
    );

    let with_reset =
        responder.with_reset(|reset| report(&format!("{arguments} --reset {reset}"), 0));
    assert_eq!(names_with(&with_reset, "fail"), [""; 0]);
    let passed = [&without_reset, &with_reset].map(|report| names_with(report, "pass").len());
    println!("{passed:?} pass");
    assert!(passed[0] >= 30 && passed[1] >= passed[0] + 15, "{passed:?}");
}
