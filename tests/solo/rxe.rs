//! One quick exchange with Linux's rxe. The rest are in `tests/third_party/`.

use softrnic_testkit::Lab;

use crate::{alone, assert_legal, softrnic};

#[test]
fn rxe_s_pingpong_echoes_every_byte() {
    let _alone = alone();
    let Some(lab) = Lab::start() else { return };
    let (capture, both) = (lab.folder().join("wire.pcap"), "-n 50 -s 9001");
    let server = lab.spawn(&format!("ibv_rc_pingpong -e -g 1 {both}"));
    lab.await_listener(18515);
    let ours = format!("--addr {} --verify --pcap {}", Lab::HOST, capture.display());
    let output = softrnic(&format!("pingpong rc {} {both} {ours}", Lab::GUEST)).succeed();
    assert!(server.succeed().contains("50 iters in") && output.contains("every byte came back"));
    assert_legal(&capture, false);
}
