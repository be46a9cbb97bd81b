//! Modifying and querying a queue pair.

use std::ffi::c_int;

use softrnic_verbs::abi::*;
use softrnic_verbs::{Access, Backend, Psn, Qkey, QpAttributes, QpState, Qpn};

use super::address::read_route;
use super::qp::Qp;
use super::query::{PORT, check_port};
use crate::edge::{Outcome, get, given, invalid, or_errno, require, set, unsupported};

impl Qp {
    pub(crate) fn modify(&self, change: &QpAttributes) -> Outcome {
        self.host.device.modify_qp(self.qpn, change)?;
        if change.state == QpState::Reset {
            self.discard_completions();
        }
        set!(self, qp_base.state = convert::state_code(change.state));
        Ok(())
    }

    /// Brings the C structure up to date.
    pub(crate) fn refresh_state(&self) -> Outcome {
        set!(self, qp_base.state = convert::state_code(self.state()?));
        Ok(())
    }

    fn state(&self) -> Outcome<QpState> {
        Ok(self.host.device.query_qp(self.qpn)?.state)
    }
}

/// With the mask of what is set.
pub(crate) fn describe_change(from: QpState, change: &QpAttributes) -> (ibv_qp_attr, u32) {
    convert::attributes(from, change, convert::Source { port: PORT, gid_index: 0 })
}

fn read_change(qp: &Qp, asked: &ibv_qp_attr, mask: u32) -> Outcome<QpAttributes> {
    let has = |bit| mask & bit != 0;
    require(
        !has(IBV_QP_ALT_PATH | IBV_QP_CAP),
        unsupported("there is no alternate path or resizing"),
    )?;
    require(
        !has(IBV_QP_STATE) || asked.qp_state <= IBV_QPS_ERR,
        invalid("there is no such state"),
    )?;
    if has(IBV_QP_PORT) {
        check_port(asked.port_num)?;
    }
    let state = if has(IBV_QP_STATE) { convert::state(asked.qp_state) } else { qp.state()? };
    let mut change = QpAttributes::new(state);
    let needs_port = change.state == QpState::Init && qp.state()? == QpState::Reset;
    require(has(IBV_QP_PORT) || !needs_port, invalid("the move to INIT also needs IBV_QP_PORT"))?;
    change.pkey_index = has(IBV_QP_PKEY_INDEX).then_some(asked.pkey_index);
    change.access =
        has(IBV_QP_ACCESS_FLAGS).then_some(Access::from_bits_truncate(asked.qp_access_flags));
    change.qkey = has(IBV_QP_QKEY).then_some(Qkey(asked.qkey));
    change.route = has(IBV_QP_AV).then(|| read_route(qp.host, &asked.ah_attr)).transpose()?;
    change.path_mtu = has(IBV_QP_PATH_MTU)
        .then(|| convert::mtu(asked.path_mtu).ok_or(invalid("there is no such path MTU")))
        .transpose()?;
    change.dest_qpn = has(IBV_QP_DEST_QPN).then_some(Qpn::new(asked.dest_qp_num));
    change.rq_psn = has(IBV_QP_RQ_PSN).then_some(Psn::new(asked.rq_psn));
    change.sq_psn = has(IBV_QP_SQ_PSN).then_some(Psn::new(asked.sq_psn));
    change.max_dest_rd_atomic = has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(asked.max_dest_rd_atomic);
    change.max_rd_atomic = has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(asked.max_rd_atomic);
    change.min_rnr_timer = has(IBV_QP_MIN_RNR_TIMER).then_some(asked.min_rnr_timer);
    change.timeout = has(IBV_QP_TIMEOUT).then_some(asked.timeout);
    change.retry_cnt = has(IBV_QP_RETRY_CNT).then_some(asked.retry_cnt);
    change.rnr_retry = has(IBV_QP_RNR_RETRY).then_some(asked.rnr_retry);
    change.rate_limit = has(IBV_QP_RATE_LIMIT).then_some(asked.rate_limit);
    Ok(change)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Option<&Qp>, asked: Option<&ibv_qp_attr>, mask: u32) -> c_int {
    or_errno(|| Qp::live(qp).and_then(|qp| qp.modify(&read_change(qp, given(asked)?, mask)?)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Option<&Qp>,
    into: Option<&mut ibv_qp_attr>,
    _mask: u32,
    init: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    or_errno(|| {
        let qp = Qp::live(qp)?;
        let now = qp.host.device.query_qp(qp.qpn)?;
        let (described, _) = describe_change(now.state, &now);
        *given(into)? = ibv_qp_attr {
            cur_qp_state: described.qp_state,
            cap: qp.capacity,
            port_num: PORT,
            ..described
        };
        set!(qp, qp_base.state = described.qp_state);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = get!(qp, qp_base);
        *given(init)? = ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq: srq.cast(),
            cap: qp.capacity,
            qp_type,
            sq_sig_all: qp.signals_all.into(),
        };
        Ok(())
    })
}
