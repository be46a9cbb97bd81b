//! tshark reads the same fields from our frames as we do.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use softrnic::packet::*;
use softrnic_testkit::{Process, has_programs};

use crate::{frames, softrnic};

/// Each frame's values of `fields`, joined by tabs.
fn tshark(path: &Path, fields: &[&str]) -> Vec<String> {
    let mut command = Command::new("tshark");
    command.arg("-nr").arg(path).args(["-T", "fields", "-E", "occurrence=f"]);
    command.args(["-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"]);
    command.args(fields.iter().flat_map(|field| ["-e", field]));
    Process::spawn(&mut command).succeed().lines().map(String::from).collect()
}

fn decimal(number: impl Into<u64>) -> String {
    number.into().to_string()
}

type Reading = fn(&FrameView<'_>, &Headers) -> Option<String>;

/// tshark's fields, and how to get each from our own parse.
#[rustfmt::skip]
const FIELDS: &[(&str, Reading)] = &[
    ("_ws.malformed", |_, _| None),
    ("_ws.expert", |_, _| None),
    ("_ws.col.Source", |view, _| Some(view.network.source().to_string())),
    ("_ws.col.Destination", |view, _| Some(view.network.destination().to_string())),
    ("vlan.id", |view, _| view.ethernet.vlans[0].map(|vlan| decimal(vlan.id))),
    ("vlan.priority", |view, _| view.ethernet.vlans[0].map(|vlan| decimal(vlan.priority))),
    ("infiniband.bth.opcode", |_, h| Some(decimal(h.bth.opcode.0))),
    ("infiniband.bth.se", |_, h| Some(decimal(h.bth.solicited))),
    ("infiniband.bth.m", |_, h| Some(decimal(h.bth.migrated))),
    ("infiniband.bth.padcnt", |_, h| Some(decimal(h.bth.pad_count))),
    ("infiniband.bth.p_key", |_, h| Some(decimal(h.bth.pkey.0))),
    ("infiniband.bth.destqp", |_, h| Some(decimal(h.bth.dest_qp.get()))),
    ("infiniband.bth.a", |_, h| Some(decimal(h.bth.ack_request))),
    ("infiniband.bth.psn", |_, h| Some(decimal(h.bth.psn.get()))),
    ("infiniband.reth.va", |_, h| h.reth.map(|reth| reth.address).or(h.atomic.map(|atomic| atomic.address)).map(decimal)),
    ("infiniband.reth.r_key", |_, h| h.reth.map(|reth| reth.rkey.0).or(h.atomic.map(|atomic| atomic.rkey.0)).map(decimal)),
    ("infiniband.reth.dmalen", |_, h| h.reth.map(|reth| decimal(reth.length))),
    ("infiniband.atomiceth.swapdt", |_, h| h.atomic.map(|atomic| decimal(atomic.swap_or_add))),
    ("infiniband.atomiceth.cmpdt", |_, h| h.atomic.map(|atomic| decimal(atomic.compare))),
    ("infiniband.atomicacketh.origremdt", |_, h| h.original.map(decimal)),
    ("infiniband.aeth.syndrome", |_, h| h.aeth.map(|aeth| decimal(aeth.syndrome.to_byte()))),
    ("infiniband.aeth.msn", |_, h| h.aeth.map(|aeth| decimal(aeth.msn.get()))),
    ("infiniband.deth.q_key", |_, h| h.deth.map(|deth| decimal(deth.qkey.0))),
    ("infiniband.deth.srcqp", |_, h| h.deth.map(|deth| decimal(deth.source_qp.get()))),
    ("infiniband.immdt", |_, h| h.immediate.map(|data| format!("{:08x}", u32::from(data)))),
    ("infiniband.ieth", |_, h| h.invalidate.map(|rkey| format!("{:08x}", rkey.0))),
    ("infiniband.invariant.crc", |view, _| view.icrc().map(|icrc| decimal(icrc.swap_bytes()))),
];

/// Versions of tshark differ in which numbers they print in hex, and in how they print flags.
fn normalised(value: &str) -> String {
    match (value, value.strip_prefix("0x")) {
        (_, Some(hex)) => decimal(u64::from_str_radix(hex, 16).unwrap()),
        ("True" | "False", _) => decimal(value == "True"),
        _ => value.trim_start_matches("GID: ").into(),
    }
}

/// Compares every frame, and returns the opcodes that were among them.
pub fn assert_agrees(path: &Path) -> BTreeSet<Opcode> {
    let names: Vec<&str> = FIELDS.iter().map(|&(name, _)| name).collect();
    let (frames, rows) = (frames(path), tshark(path, &names));
    assert!(!frames.is_empty() && frames.len() == rows.len());
    let compare = |(index, (bytes, row)): (usize, (&Vec<u8>, &String))| {
        let view = FrameView::parse(bytes).unwrap();
        let headers = view.headers().unwrap();
        assert_eq!((view.check_icrc(), row.split('\t').count()), (IcrcVerdict::Ok, FIELDS.len()));
        for ((name, ours), theirs) in FIELDS.iter().zip(row.split('\t')) {
            assert_eq!(
                ours(&view, &headers).unwrap_or_default(),
                normalised(theirs),
                "{name} of frame {}, {}",
                index + 1,
                headers.bth.opcode
            );
        }
        headers.bth.opcode
    };
    frames.iter().zip(&rows).enumerate().map(compare).collect()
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

/// Writes frames that no queue pair sends yet to a capture.
fn capture_of(frames: &[Vec<u8>]) -> tempfile::NamedTempFile {
    let capture = tempfile::NamedTempFile::new().unwrap();
    let mut writer =
        pcap_file::pcap::PcapWriter::new(File::create(capture.path()).unwrap()).unwrap();
    for frame in frames {
        writer
            .write_packet(
                &pcap_file::pcap::PcapPacket::new(Duration::ZERO, frame.len() as u32, frame)
                    .unwrap(),
            )
            .unwrap();
    }
    capture
}

#[test]
fn frames_built_by_hand() {
    if !has_programs(&["tshark"]) {
        return;
    }
    let (source, destination) = ("fd00::1".parse().unwrap(), "fd00::2".parse().unwrap());
    let vlan = Vlan { tpid: EtherType::VLAN, priority: 3, drop_eligible: false, id: 100 };
    let ethernet = Ethernet { vlans: [Some(vlan), None], ..Ethernet::default() };
    let bth =
        Bth::new(Opcode::new(Service::Rc, Operation::SendOnlyInv), Qpn::new(0x123456), Psn::MAX);
    let mut headers = Headers::new(Bth { solicited: true, pkey: Pkey(0x8123), ..bth });
    headers.invalidate = Some(Rkey(0x0102_0304));
    let grh = Network::Grh(Grh { source, destination, ..Grh::default() });
    let frame = Frame::new(ethernet, grh, Packet::new(headers, &[0x55; 101]));
    let mut bytes = vec![0; frame.wire_len()];
    frame.emit(&mut bytes).unwrap();
    assert_agrees(capture_of(&[bytes]).path());

    let pfc = Pause::Priority { enabled: 0x88, quanta: [0, 0, 0, 300, 0, 0, 0, 65_535] };
    let (ethernet, mut bytes) = (
        Ethernet { destination: Pause::DESTINATION, ..Ethernet::default() },
        vec![0; Pause::FRAME_LEN],
    );
    pfc.emit(&ethernet, &mut bytes).unwrap();
    assert_eq!(Pause::parse(&bytes), Ok((ethernet, pfc)));
    let fields =
        ["macc.cbfc.enbv", "macc.cbfc.pause_time.c3", "macc.cbfc.pause_time.c7", "_ws.expert"];
    assert_eq!(tshark(capture_of(&[bytes]).path(), &fields), ["0x0088\t300\t65535\t"]);
}
