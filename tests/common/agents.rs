//! Devices for `conform`, `interop`, `replay` and `fuzz` to test, and those commands' reports.

use std::time::Duration;

use serde_json::Value;
use softrnic::*;
use softrnic_testkit::Process;

use super::softrnic;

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

pub const KNOWN_OF_RXE: &str = "conform/known/rxe-6.12.txt";

pub fn known_failures_of_rxe() -> Vec<String> {
    let text = std::fs::read_to_string(KNOWN_OF_RXE).unwrap();
    let mut names =
        Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')).map(String::from));
    names.sort();
    names
}
