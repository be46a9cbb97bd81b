//! One identifier of rdma_cm, and the queue pair that follows it.

use super::Shared;
use crate::abi::*;
use crate::system::library::{Handle, check};
use crate::{CmOptions, CmPeer, CmState, Ending, Error, QpType, Qpn, Refusal, RejectReason};

/// As the soft backend has it. Linux would take 655 ms.
const MIN_RNR_TIMER: u8 = 12;

/// An `rdma_conn_param` that owns its private data.
#[derive(Default)]
pub(super) struct Parameters {
    qpn: Qpn,
    has_srq: bool,
    private_data: Vec<u8>,
    /// What we serve, and what we initiate.
    pub(super) depths: [u8; 2],
    retries: [u8; 2],
}

fn length_of(private_data: &[u8]) -> Result<u8, Error> {
    Ok(private_data
        .len()
        .try_into()
        .map_err(|_| Refusal::Invalid("the private data is too long"))?)
}

impl Parameters {
    pub(super) fn new(
        qpn: Qpn,
        has_srq: bool,
        options: &CmOptions<'_>,
        rd_atomic: u8,
    ) -> Result<Self, Error> {
        length_of(options.private_data)?;
        let depths = [options.responder_resources, options.initiator_depth]
            .map(|depth| depth.min(rd_atomic));
        Ok(Self {
            qpn,
            has_srq,
            private_data: options.private_data.into(),
            depths,
            retries: [options.retry_cnt, options.rnr_retry],
        })
    }

    fn lend(&self) -> rdma_conn_param {
        rdma_conn_param {
            private_data: self.private_data.as_ptr(),
            private_data_len: self.private_data.len() as u8,
            responder_resources: self.depths[0],
            initiator_depth: self.depths[1],
            flow_control: 1,
            retry_count: self.retries[0],
            rnr_retry_count: self.retries[1],
            srq: self.has_srq.into(),
            qp_num: self.qpn.get(),
        }
    }
}

pub(super) struct Connection {
    pub(super) id: Handle<rdma_cm_id>,
    pub(super) state: CmState,
    pub(super) peer: CmPeer,
    /// Our RC queue pair, until the connection ends.
    pub(super) qpn: Option<Qpn>,
    /// Until a request is accepted, the depths that it asks for.
    parameters: Parameters,
}

/// Calls the library on a connection's identifier.
macro_rules! rdma {
    ($cm:ident.$function:ident($connection:ident $(, $argument:expr)*)) => {
        // SAFETY: the identifier lasts as long as its connection, and the arguments outlive the
        // call.
        check(stringify!($function), unsafe { ($cm.library.$function)($connection.id.get() $(, $argument)*) })
    };
}

impl Connection {
    pub(super) fn new(
        id: Handle<rdma_cm_id>,
        state: CmState,
        peer: CmPeer,
        parameters: Parameters,
    ) -> Self {
        Self { id, state, peer, qpn: None, parameters }
    }

    pub(super) fn resolve_route(&self, cm: &Shared) -> Result<(), Error> {
        rdma!(cm.rdma_resolve_route(self, super::RESOLVE_MS))
    }

    pub(super) fn connect(&self, cm: &Shared) -> Result<(), Error> {
        rdma!(cm.rdma_connect(self, &self.parameters.lend()))
    }

    pub(super) fn establish(&mut self, cm: &Shared) -> Result<(), Error> {
        self.bring_up(cm).and_then(|()| rdma!(cm.rdma_establish(self)))?;
        self.state = CmState::Established;
        Ok(())
    }

    fn bring_up(&self, cm: &Shared) -> Result<(), Error> {
        let objects = cm.context.objects.read();
        let qp = objects.qps.get(self.qpn.ok_or(Refusal::NoSuch("queue pair"))?)?;
        [IBV_QPS_RTR, IBV_QPS_RTS].into_iter().try_for_each(|qp_state| {
            let (mut set, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
            rdma!(cm.rdma_init_qp_attr(self, &raw mut set, &raw mut mask))?;
            set.max_dest_rd_atomic = set.max_dest_rd_atomic.min(self.parameters.depths[0]);
            set.max_rd_atomic = set.max_rd_atomic.min(self.parameters.depths[1]);
            set.min_rnr_timer = MIN_RNR_TIMER;
            cm.context.modify(qp, (set, mask))
        })
    }

    fn require_request(&self) -> Result<(), Error> {
        let is_open = self.state == CmState::Requested;
        Ok(is_open
            .then_some(())
            .ok_or(Refusal::Invalid("the request has been answered or withdrawn"))?)
    }

    pub(super) fn accept(
        &mut self,
        cm: &Shared,
        qp_type: QpType,
        mut parameters: Parameters,
    ) -> Result<(), Error> {
        self.require_request()?;
        if qp_type != self.peer.qp_type {
            return Err(Refusal::Invalid("the QP is of another type than the peer's").into());
        }
        parameters.depths =
            [0, 1].map(|way| parameters.depths[way].min(self.parameters.depths[way]));
        self.qpn = (qp_type != QpType::Ud).then_some(parameters.qpn);
        self.parameters = parameters;
        if self.qpn.is_some() {
            self.bring_up(cm)?;
        }
        rdma!(cm.rdma_accept(self, &self.parameters.lend()))?;
        self.state = if self.qpn.is_some() { CmState::Accepting } else { CmState::Established };
        Ok(())
    }

    pub(super) fn reject(&mut self, cm: &Shared, private_data: &[u8]) -> Result<(), Error> {
        let length = self.require_request().and_then(|()| length_of(private_data))?;
        rdma!(cm.rdma_reject(self, private_data.as_ptr(), length))?;
        self.end(cm, Ending::Rejected(RejectReason::BY_PROGRAM));
        Ok(())
    }

    pub(super) fn disconnect(&mut self, cm: &Shared) {
        match self.state {
            CmState::Requested => _ = self.reject(cm, &[]),
            CmState::Disconnecting | CmState::Ended(_) => {}
            _ if self.qpn.is_some() && self.hang_up(cm).is_ok() => {
                self.end(cm, Ending::Disconnected);
                self.state = CmState::Disconnecting;
            }
            _ => self.end(cm, Ending::Disconnected),
        }
    }

    /// Sends a DREQ, or the DREP that is owed.
    pub(super) fn hang_up(&self, cm: &Shared) -> Result<(), Error> {
        rdma!(cm.rdma_disconnect(self))
    }

    pub(super) fn end(&mut self, cm: &Shared, ending: Ending) {
        let objects = cm.context.objects.read();
        if let Some(Ok(qp)) = self.qpn.take().map(|qpn| objects.qps.get(qpn)) {
            // Any queue pair can go to ERROR.
            let _ = cm.context.modify(
                qp,
                (ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE),
            );
        }
        self.state = CmState::Ended(ending);
    }
}
