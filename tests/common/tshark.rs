//! Comparing `softrnic decode` with tshark.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use softrnic::packet::Gid;
use softrnic_testkit::Process;

use crate::decode;

/// Our keys, each with tshark's fields for it. `@` stands for `infiniband.`.
pub const FIELDS: &str = "
    epoch frame.time_epoch; src_mac eth.src; dst_mac eth.dst
    vlan vlan.id; vlan_priority vlan.priority; vlan_dei vlan.dei
    src ip.src ipv6.src @grh.sgid; dst ip.dst ipv6.dst @grh.dgid; ttl ip.ttl ipv6.hlim @grh.hoplmt
    ip_len ip.len ipv6.plen @grh.paylen; flow_label ipv6.flow @grh.flowlabel
    dscp ip.dsfield.dscp ipv6.tclass.dscp; ecn ip.dsfield.ecn ipv6.tclass.ecn
    ip_id ip.id; dont_fragment ip.flags.df; ip_checksum ip.checksum
    src_port udp.srcport; dst_port udp.dstport; udp_len udp.length; udp_checksum udp.checksum
    opcode @bth.opcode; solicited @bth.se; migrated @bth.m; pad_count @bth.padcnt; version @bth.tver
    pkey @bth.p_key; dest_qp @bth.destqp; ack_request @bth.a; reserved8 @bth.reserved7; psn @bth.psn
    va @reth.va; rkey @reth.r_key; dma_len @reth.dmalen; qkey @deth.q_key; src_qp @deth.srcqp
    swap_or_add @atomiceth.swapdt; compare @atomiceth.cmpdt; original @atomicacketh.origremdt
    syndrome @aeth.syndrome; msn @aeth.msn; immediate @immdt; invalidate_rkey @ieth
    icrc_value @invariant.crc
    quanta macc.pause_time; priorities macc.cbfc.enbv; quanta3 macc.cbfc.pause_time.c3; quanta7 macc.cbfc.pause_time.c7
    mad_version @mad.baseversion; mad_class @mad.mgmtclass; mad_class_version @mad.classversion
    mad_method @mad.method; mad_status @mad.status; mad_transaction @mad.transactionid
    mad_attribute @mad.attributeid; mad_modifier @mad.attributemodifier
    cm_local_id @cm.req @cm.rep @cm.rtu.localcommid @cm.rej.localcommid @cm.dreq.localcommid @cm.drsp.localcommid
    cm_remote_id @cm.rep.remotecommid @cm.rtu.remotecommid @cm.rej.remotecommid @cm.dreq.remotecommid @cm.drsp.remotecommid
    cm_guid @cm.req.localcaguid @cm.rep.localcaguid; cm_qp @cm.req.localqpn @cm.rep.localqpn
    cm_responder_resources @cm.req.responderres @cm.rep.respres; cm_initiator_depth @cm.req.initdepth @cm.rep.initdepth
    cm_starting_psn @cm.req.startpsn @cm.rep.startpsn; cm_flow_control @cm.req.e2eflowctrl @cm.rep.e2eflowctrl
    cm_rnr_retry_count @cm.req.rnrretrcount @cm.rep.rnrretrcount; cm_srq @cm.req.srq @cm.rep.srq
    cm_remote_response_timeout @cm.req.remoteresptout; cm_local_response_timeout @cm.req.localresptout
    cm_transport @cm.req.transpsvctype; cm_retry_count @cm.req.retrcount; cm_pkey @cm.req.pkey
    cm_mtu_code @cm.req.pppmtu; cm_max_retries @cm.req.maxcmretr
    cm_local_gid @cm.req.prim_localgid @cm.req.prim_localgid_ipv4; cm_remote_gid @cm.req.prim_remotegid @cm.req.prim_remotegid_ipv4
    cm_traffic_class @cm.req.prim_tfcclass; cm_hop_limit @cm.req.prim_hoplim
    cm_service_level @cm.req.prim_sl; cm_subnet_local @cm.req.prim_subnetlocal; cm_ack_timeout @cm.req.prim_localacktout
    cm_ack_delay @cm.rep.tgtackdelay; cm_failover @cm.rep.failoveracc; cm_remote_qp @cm.req.remoteqpneecn
    cm_about @cm.rej.msgrej; cm_reason @cm.rej.reason; cm_dst_port @cm.req.serviceid.dport
    cm_ip_version @cm.req.ip_cm.ipv; cm_src_port @cm.req.ip_cm.sport
    cm_src @cm.req.ip_cm.sip4 @cm.req.ip_cm.sip6; cm_dst @cm.req.ip_cm.dip4 @cm.req.ip_cm.dip6";

/// Pairs of our key and tshark's field.
pub fn fields() -> Vec<(&'static str, String)> {
    let entries = FIELDS.split([';', '\n']).filter_map(|entry| entry.trim().split_once(' '));
    entries
        .flat_map(|(key, names)| {
            names.split(' ').map(move |name| (key, name.replace('@', "infiniband.")))
        })
        .collect()
}

/// Each frame's values of `fields`. tshark goes by the lower port, and so takes 69 for TFTP.
pub fn tshark<'a>(path: &Path, fields: impl Iterator<Item = &'a str>) -> Vec<Vec<String>> {
    let mut command = Command::new("tshark");
    command.arg("-nr").arg(path).args([
        "-T",
        "fields",
        "-E",
        "occurrence=f",
        "--disable-protocol",
        "tftp",
    ]);
    command.args(["-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"]);
    command.args(fields.flat_map(|field| ["-e", field]));
    let output = Process::spawn(&mut command).succeed();
    output.lines().map(|line| line.split('\t').map(String::from).collect()).collect()
}

/// Versions of tshark differ in which numbers they print in hex, and in how they print flags.
pub fn normalised(value: &str) -> String {
    match (value, value.strip_prefix("0x"), value.parse::<Gid>()) {
        (_, Some(hex), _) => u64::from_str_radix(hex, 16).unwrap().to_string(),
        (.., Ok(address)) => address.to_string(),
        ("True" | "true", ..) => "1".into(),
        ("False" | "false", ..) => "0".into(),
        _ => value.into(),
    }
}

pub fn as_tshark_has_it(key: &str, value: &Value) -> String {
    match (key, value.as_u64()) {
        ("immediate" | "invalidate_rkey", Some(word)) => format!("{word:08x}"),
        ("icrc_value", Some(icrc)) => (icrc as u32).swap_bytes().to_string(),
        _ => normalised(&value.as_str().map_or_else(|| value.to_string(), String::from)),
    }
}

/// Compares each field that tshark has for a frame, and returns how often each key was compared.
pub fn compare(path: &Path, lines: &[Value]) -> BTreeMap<&'static str, usize> {
    let (fields, mut compared) = (fields(), BTreeMap::new());
    let rows = tshark(path, fields.iter().map(|(_, name)| name.as_str()));
    for line in lines {
        let row = &rows[line["frame"].as_u64().unwrap() as usize - 1];
        // tshark reads DC as RD, and takes the last bytes of a truncated frame for its ICRC.
        let is_odd = line["icrc"] == "truncated"
            || line["opcode_name"].as_str().is_some_and(|name| name.contains("0x"));
        for ((key, name), theirs) in fields.iter().zip(row).filter(|(_, theirs)| !theirs.is_empty())
        {
            if !(is_odd && line[key].is_null()) {
                assert_eq!(
                    as_tshark_has_it(key, &line[key]),
                    normalised(theirs),
                    "{name} in {}: {line}",
                    path.display()
                );
                *compared.entry(*key).or_default() += 1;
            }
        }
    }
    compared
}

/// For frames that we made: tshark has every transport field too, and no complaint. Returns the
/// opcodes that were among them.
pub fn assert_agrees(path: &Path) -> BTreeSet<u64> {
    let (lines, complaints) =
        (decode(path), tshark(path, ["_ws.malformed", "_ws.expert"].into_iter()));
    assert!(!lines.is_empty() && lines.iter().all(|line| line["icrc"] == "ok"));
    assert_eq!(complaints, vec![vec![""; 2]; lines.len()]);
    let compared = compare(path, &lines);
    for (key, _) in
        fields().iter().filter(|(_, name)| name.starts_with("infiniband") && !name.contains("grh"))
    {
        let ours = lines.iter().filter(|line| !line[key].is_null()).count();
        assert_eq!(compared.get(key).copied().unwrap_or(0), ours, "{key}");
    }
    lines.iter().map(|line| line["opcode"].as_u64().unwrap()).collect()
}
