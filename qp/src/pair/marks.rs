//! A queue pair's part in ECN: answering marked packets, and hearing the peer's answers.

use softrnic_packet::{Bth, Kind, Network};

use super::Arrival;
use super::core::Core;
use crate::congestion::PendingCnp;
use crate::engine::Shared;
use crate::error::require;
use crate::{DropReason, QpState, QpType, Route};

/// Beyond this, CNPs are lost, as when their priority is paused.
const MOST_UNSENT: usize = 4096;

impl Core {
    /// For a packet that has been admitted, whatever then becomes of it.
    pub(super) fn note_mark(&mut self, arrival: &Arrival<'_>, shared: &mut Shared) {
        if !matches!(arrival.network, Network::Udp(envelope) if envelope.traffic_class & 3 == 3) {
            return;
        }
        self.count(shared, |all| &mut all.marks_received);
        // A responder has no window. It is the requester that decides how much it sends.
        if arrival.operation.kind() == Kind::ReadResponse {
            self.shrink_window(shared);
        }
        let (route, qpn) = match arrival.packet.headers.deth {
            None => (self.path.route, self.path.dest_qpn),
            Some(deth) => {
                let back = Route::to(arrival.network.source()).between(self.qpn, deth.source_qp);
                // A whole group must not answer at once, nor anyone answer a stranger.
                let is_owed = Some(deth.qkey) == self.attributes.qkey
                    && !arrival.network.destination().is_multicast()
                    && back.check(shared.config.gid).is_ok();
                if !is_owed {
                    return;
                }
                (back, deth.source_qp)
            }
        };
        self.notifier
            .owe(PendingCnp { route, qpn, pkey: self.path.pkey }, &shared.config.congestion);
        self.notify(shared);
    }

    pub(super) fn notify(&mut self, shared: &mut Shared) {
        if let Some(pending) = self.notifier.take_due(shared.now, &shared.config.congestion)
            && shared.pending_cnps.len() < MOST_UNSENT
        {
            shared.pending_cnps.push_back(pending);
            self.count(shared, |all| &mut all.cnps_sent);
        }
    }

    pub(super) fn hear_cnp(
        &mut self,
        network: &Network,
        bth: &Bth,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let is_connected = !matches!(self.state(), QpState::Reset | QpState::Init | QpState::Error);
        require(is_connected, DropReason::WrongState)?;
        require(self.path.pkey.admits(bth.pkey), DropReason::BadPkey)?;
        let is_peer = self.init.qp_type == QpType::Ud || network.source() == self.path.route.gid;
        require(is_peer, DropReason::WrongPeer)?;
        self.count(shared, |all| &mut all.cnps_received);
        tracing::debug!(qp = %self.qpn, "CNP received");
        self.throttle.hear_cnp(shared.now, &shared.config);
        self.shrink_window(shared);
        Ok(())
    }

    fn shrink_window(&self, shared: &mut Shared) {
        if let Some(path) = self.path_id.filter(|_| shared.config.congestion.reacts_to_marks()) {
            shared.paths[path].on_congestion(shared.now);
        }
    }
}
