//! What the handshake's messages say, and the queue pair attributes that follow from them.

use softrnic_packet::cm::{CommId, Message, Rej, RejectReason, Rep, Req, ServiceId, SidrRep};
use softrnic_packet::{Gid, Mtu, Psn, Qpn};

use super::Way;
use super::connection::{CmOptions, RESPONSE_TIMEOUT, RETRIES};
use crate::config::Partition;
use crate::{Config, QpAttributes, QpState, QpType, Route, limits};

/// What a REJ or MRA is about.
pub(super) const ABOUT_REQ: u8 = 0;
pub(super) const ABOUT_REP: u8 = 1;
pub(super) const ABOUT_NEITHER: u8 = 2;

/// 0.64 ms. Linux asks for 655 ms, which makes one RNR look like a hang.
const MIN_RNR_TIMER: u8 = 12;

/// RC and UC share TCP's port space, and UD has UDP's.
pub fn service(qp_type: QpType, port: u16) -> ServiceId {
    if qp_type == QpType::Ud { ServiceId::udp(port) } else { ServiceId::tcp(port) }
}

/// Linux tells adapters apart by this, when it looks for stale connections.
fn guid(gid: Gid) -> u64 {
    let bits = u128::from_be_bytes(gid.0);
    (bits >> 64) as u64 ^ bits as u64
}

/// Our own queue pair, as a handshake names it.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) qpn: Qpn,
    pub(crate) qp_type: QpType,
    pub(crate) qkey: softrnic_packet::Qkey,
    pub(crate) has_srq: bool,
    pub(crate) partition: Partition,
    /// If the program moves the queue pair itself: the port that it says it has.
    pub(crate) user_port: Option<u16>,
}

pub(super) fn req(
    port: &Config,
    route: Route,
    local: Local,
    psn: Psn,
    options: &CmOptions<'_>,
) -> Req {
    let mut req = Req::default();
    req.guid = guid(port.gid);
    req.qp = local.qpn;
    req.starting_psn = psn;
    req.srq = local.has_srq;
    req.transport = (local.qp_type == QpType::Uc).into();
    req.flow_control = true;
    req.responder_resources = options.responder_resources;
    req.initiator_depth = options.initiator_depth;
    req.ack_timeout = options.timeout;
    req.retry_count = options.retry_cnt;
    req.rnr_retry_count = options.rnr_retry;
    req.remote_response_timeout = RESPONSE_TIMEOUT;
    req.local_response_timeout = RESPONSE_TIMEOUT;
    req.max_retries = RETRIES;
    req.mtu_code = port.mtu.code();
    req.local_gid = port.gid;
    req.remote_gid = route.gid;
    req.flow_label = route.flow_label;
    req.traffic_class = route.traffic_class;
    req.hop_limit = route.hop_limit;
    req.service_level = route.service_level;
    req
}

/// Each READ depth is the lesser of what one end wants and the other serves.
pub(super) fn rep(
    port: &Config,
    req: &Req,
    local: Local,
    psn: Psn,
    options: &CmOptions<'_>,
) -> Rep {
    let mut rep = Rep::default();
    rep.guid = guid(port.gid);
    rep.qp = local.qpn;
    rep.starting_psn = psn;
    rep.srq = local.has_srq;
    rep.responder_resources = options.responder_resources.min(req.initiator_depth);
    rep.initiator_depth = options.initiator_depth.min(req.responder_resources);
    rep.remote_id = req.local_id;
    rep.rnr_retry_count = options.rnr_retry;
    rep.flow_control = true;
    rep
}

/// The refusal of `request`, or of an answer to it.
pub(super) fn refusal(
    request: &Message,
    [local_id, remote_id]: [CommId; 2],
    about: u8,
    reason: RejectReason,
) -> Message {
    if let Message::SidrReq(req) = request {
        let mut rep = SidrRep::default();
        rep.request_id = req.request_id;
        rep.service_id = req.service_id;
        rep.status = if reason == RejectReason::NO_LISTENER {
            SidrRep::NO_SERVICE
        } else {
            SidrRep::REJECTED
        };
        return Message::SidrRep(rep);
    }
    let mut rej = Rej::default();
    rej.local_id = local_id;
    rej.remote_id = remote_id;
    rej.about = about;
    rej.reason = reason;
    Message::Rej(rej)
}

/// The moves to RTR and RTS. The PSN that an end names is the one that it expects.
pub(super) fn attributes(
    req: &Req,
    rep: &Rep,
    way: Way,
    is_active: bool,
) -> Box<[QpAttributes; 2]> {
    let (serves, initiates) = (
        rep.responder_resources.min(req.initiator_depth),
        rep.initiator_depth.min(req.responder_resources),
    );
    let (dest_qpn, [rq_psn, sq_psn], depths, rnr_retry) = match is_active {
        true => (
            rep.qp,
            [req.starting_psn, rep.starting_psn],
            [req.responder_resources, serves],
            rep.rnr_retry_count,
        ),
        false => {
            (req.qp, [rep.starting_psn, req.starting_psn], [serves, initiates], req.rnr_retry_count)
        }
    };
    let [theirs, ours] = depths.map(|depth| depth.min(limits::RD_ATOMIC));
    let mtu = req.mtu().unwrap_or(Mtu::B256);
    let rtr = QpAttributes::new(QpState::Rtr)
        .pkey_index(way.partition.index)
        .route(way.route)
        .path_mtu(mtu)
        .dest_qpn(dest_qpn)
        .rq_psn(rq_psn);
    let rts = QpAttributes::new(QpState::Rts).sq_psn(sq_psn);
    Box::new(match req.transport {
        0 => [
            rtr.max_dest_rd_atomic(theirs).min_rnr_timer(MIN_RNR_TIMER),
            rts.max_rd_atomic(ours)
                .timeout(req.ack_timeout)
                .retry_cnt(req.retry_count)
                .rnr_retry(rnr_retry),
        ],
        _ => [rtr, rts],
    })
}
