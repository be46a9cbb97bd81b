//! tshark reads the same fields from a frame as `softrnic decode` does.

use std::collections::BTreeSet;

use softrnic::packet::{Ethernet, Pause};
use softrnic_testkit::has_programs;

use crate::common::tshark::*;
use crate::{captures_in, decode, public_captures, rxe_captures, shell, softrnic};

#[test]
fn captures_of_rxe_and_of_hardware() {
    if !has_programs(&["tshark"]) {
        return;
    }
    for path in [Some(rxe_captures()), public_captures()]
        .iter()
        .flatten()
        .flat_map(|folder| captures_in(folder))
    {
        let lines = decode(&path);
        let with_bth = tshark(&path, ["infiniband.bth.psn"].into_iter())
            .iter()
            .filter(|row| row[..] != [""])
            .count();
        assert_eq!(
            lines.iter().filter(|line| line["psn"].is_u64()).count(),
            with_bth,
            "{}",
            path.display()
        );
        assert_eq!(compare(&path, &lines)["epoch"], lines.len());
    }
}

#[test]
fn our_captures_of_every_operation() {
    if !has_programs(&["tshark"]) {
        return;
    }
    let (capture, mut opcodes) = (tempfile::NamedTempFile::new().unwrap(), BTreeSet::new());
    for test in [
        "send --size 2501",
        "send --size 2502 --verify --fault loss=5%",
        "send --size 100",
        "write --size 2503 --addr ::1",
        "write --size 2500 --verify",
        "write --size 0",
        "read --size 2500 --fault loss=5%",
        "read --size 7",
        "atomic",
        "send --size 2500 --transport uc",
        "write --size 100 --transport uc",
        "send --size 100 --transport ud",
    ] {
        softrnic(&format!("perf {test} --mtu 1024 --iters 20 --pcap {}", capture.path().display()))
            .succeed();
        println!("{test}");
        opcodes.extend(assert_agrees(capture.path()));
    }
    assert_eq!(opcodes.len(), 24, "{opcodes:?}");
}

/// tshark 4.0 reads the word with the flow label and the packet rate one byte early, so those two
/// are not compared with it. Linux derives the source port from the label, which shows who is right.
#[test]
fn the_flow_label_in_a_req_gives_rxe_s_source_port() {
    let lines = decode(&rxe_captures().join("cm-rping.pcap"));
    let label = lines[0]["cm_flow_label"].as_u64().unwrap();
    assert_eq!(lines[3]["src_port"], 0xc000 | (label & 0x3fff ^ label >> 14));
}

#[test]
fn crafted_frames() {
    if !has_programs(&["tshark"]) {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let script = "
        craft() { softrnic craft --pcap $T/made.pcap --append \"$@\"; }
        craft SEND_ONLY_INV protocol=rocev1 src=fd00::1 vlan=100 vlan_priority=3 flow_label=0x12345 psn=0xffffff \\
            solicited=1 pkey=0x8123 invalidate_rkey=0x01020304 payload=55 payload_len=101
        craft COMPARE_SWAP dscp=26 ecn=2 va=0x1122334455667788 rkey=9 swap_or_add=1 compare=2 --fcs
        craft CM_REQ cm_local_id=1 cm_guid=2 cm_qp=3 cm_responder_resources=4 cm_initiator_depth=5 cm_transport=1 \\
            cm_remote_response_timeout=6 cm_flow_control=1 cm_starting_psn=7 cm_local_response_timeout=8 cm_retry_count=5 \\
            cm_rnr_retry_count=6 cm_max_retries=9 cm_srq=1 cm_traffic_class=12 \\
            cm_hop_limit=13 cm_service_level=14 cm_subnet_local=1 cm_ack_timeout=15 cm_src_port=16
        craft CM_REP cm_remote_id=1 cm_ack_delay=21 cm_failover=2 cm_flow_control=1 cm_rnr_retry_count=5 cm_srq=1
        craft CM_REJ cm_about=1 cm_reason=28";
    shell(script, scratch.path()).succeed();
    assert_eq!(assert_agrees(&scratch.path().join("made.pcap")).len(), 3);
}

#[test]
fn pfc() {
    if !has_programs(&["tshark"]) {
        return;
    }
    let pfc = Pause::Priority { enabled: 0x88, quanta: [0, 0, 0, 300, 0, 0, 0, 65_535] };
    let (ethernet, mut bytes) = (
        Ethernet { destination: Pause::DESTINATION, ..Ethernet::default() },
        [0; Pause::FRAME_LEN],
    );
    pfc.emit(&ethernet, &mut bytes).unwrap();
    assert_eq!(Pause::parse(&bytes), Ok((ethernet, pfc)));
    let capture = tempfile::NamedTempFile::new().unwrap();
    softrnic_pcap::Writer::new(capture.as_file())
        .unwrap()
        .write(Default::default(), &bytes)
        .unwrap();
    let compared = compare(capture.path(), &decode(capture.path()));
    assert_eq!(["priorities", "quanta3", "quanta7"].map(|key| compared[key]), [1; 3]);
    let line = softrnic(&format!("decode {}", capture.path().display())).succeed();
    assert!(
        line.ends_with("PFC  priority 3: stop for 300 quanta, priority 7: stop for 65535 quanta\n"),
        "{line}"
    );
}
