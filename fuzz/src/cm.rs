//! The connection manager's target: calls, time, and messages that are late, doubled or changed.

use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use softrnic_packet::cm::{CommId, Mad};
use softrnic_packet::{Packet, Qkey};
use softrnic_qp::{Access, CmOptions, QpAttributes, QpState, QpType, UserManagedQp};

use crate::rig::{Parcel, Rig, Setup};

const PAIRS: [QpType; 4] = [QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud];
const PORT: u16 = 7;
const MOST_IN_FLIGHT: usize = 64;
/// The BTH and the DETH.
const BEFORE_THE_MAD: usize = 20;

#[derive(Clone, Copy, Debug, Arbitrary)]
enum Call {
    Listen,
    StopListening,
    Connect { user_managed: bool, data: u8 },
    Accept { user_managed: bool, data: u8 },
    Reject(u8),
    TakeRequest,
    ReportReady,
    ReportTraffic,
    Disconnect,
    Close,
    Reset,
    Stop,
}

#[derive(Clone, Copy, Debug, Arbitrary)]
enum Action {
    Call {
        side: bool,
        pair: u8,
        connection: u8,
        call: Call,
    },
    Exchange,
    Transmit(bool),
    Deliver(u8),
    Duplicate(u8),
    /// To its own sender.
    Reflect(u8),
    Lose(u8),
    Change {
        which: u8,
        at: u8,
        byte: u8,
    },
    Wait(u8),
}

struct Play {
    rig: Rig,
    connections: [Vec<CommId>; 2],
    in_flight: Vec<Parcel>,
}

/// Each message round-trips, and once the program has closed its connections, none is left.
pub fn cm(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let mut play = Play {
        rig: Rig::new(input.arbitrary::<Setup>().unwrap()),
        connections: Default::default(),
        in_flight: Vec::new(),
    };
    play.rig.confuse();
    for side in 0..2 {
        for (pair, qp_type) in PAIRS.into_iter().enumerate() {
            play.rig.nodes[side].create_pair(qp_type, 0, pair == 1);
            play.call(side, pair, None, Call::Reset);
            play.call(side, pair, None, Call::Listen);
        }
    }
    while !input.is_empty()
        && let Ok(action) = input.arbitrary()
    {
        play.act(action);
    }
    play.finish();
}

impl Play {
    fn call(&mut self, side: usize, pair: usize, id: Option<CommId>, call: Call) {
        let listener = (self.rig.nodes[1 - side].gid.ip(), PORT).into();
        let node = &mut self.rig.nodes[side];
        let known = &mut self.connections[side];
        let qp_type = PAIRS[pair];
        let own =
            UserManagedQp { qp_type, qpn: node.qpn(pair), qkey: Qkey(1), has_srq: false, port: 9 };
        let engine = &mut node.engine;
        let options = |length: u8| CmOptions::with_private_data(&[5; 256][..length.into()]);
        match (call, id) {
            (Call::Listen, _) => _ = engine.listen(qp_type, PORT, 3),
            (Call::StopListening, _) => engine.stop_listening(qp_type, PORT),
            (Call::Connect { user_managed: true, data }, _) => {
                known.extend(engine.connect_user_managed(own, listener, &options(data)))
            }
            (Call::Connect { data, .. }, _) => {
                known.extend(engine.connect(own.qpn, listener, &options(data)))
            }
            (Call::TakeRequest, _) if pair == 1 => {
                known.extend(engine.next_request_user_managed(qp_type, PORT))
            }
            (Call::TakeRequest, _) => known.extend(engine.next_request(qp_type, PORT)),
            (Call::Accept { user_managed: true, data }, Some(id)) => {
                _ = engine.terms(id);
                _ = engine.accept_user_managed(id, own, &options(data));
            }
            (Call::Accept { data, .. }, Some(id)) => _ = engine.accept(id, own.qpn, &options(data)),
            (Call::Reject(data), Some(id)) => _ = engine.reject(id, options(data).private_data),
            (Call::ReportReady, Some(id)) => engine.report_ready(id),
            (Call::ReportTraffic, Some(id)) => engine.report_traffic(id),
            (Call::Disconnect, Some(id)) => engine.disconnect(id),
            (Call::Close, Some(id)) => {
                engine.close(id);
                known.retain(|&other| other != id);
            }
            (Call::Stop, _) => node.modify(pair, &QpAttributes::new(QpState::Error)).unwrap(),
            (Call::Reset, _) => {
                let init = QpAttributes::new(QpState::Init).pkey_index(0);
                let init = if qp_type == QpType::Ud {
                    init.qkey(own.qkey)
                } else {
                    init.access(Access::all())
                };
                node.modify(pair, &QpAttributes::new(QpState::Reset)).unwrap();
                node.modify(pair, &init).unwrap();
            }
            (_, None) => {}
        }
    }

    fn transmit(&mut self, side: usize) {
        let parcels = self.rig.transmit(side, MOST_IN_FLIGHT - self.in_flight.len());
        for payload in parcels.iter().map(|parcel| Packet::parse(&parcel.bytes).unwrap().payload) {
            assert_eq!(Mad::parse(payload).unwrap().to_bytes(), payload);
        }
        self.in_flight.extend(parcels);
    }

    fn act(&mut self, action: Action) {
        let index = |which: u8| usize::from(which).checked_rem(self.in_flight.len());
        match action {
            Action::Call { side, pair, connection, call } => {
                let known = &self.connections[usize::from(side)];
                let id = usize::from(connection)
                    .checked_rem(known.len())
                    .map(|index| known[known.len() - 1 - index]);
                self.call(side.into(), usize::from(pair) % PAIRS.len(), id, call);
            }
            Action::Exchange => {
                self.transmit(0);
                self.transmit(1);
                for parcel in self.in_flight.drain(..) {
                    self.rig.deliver(&parcel);
                }
            }
            Action::Transmit(side) => self.transmit(side.into()),
            Action::Deliver(which) if let Some(index) = index(which) => {
                self.rig.deliver(&self.in_flight.remove(index))
            }
            Action::Duplicate(which) if let Some(index) = index(which) => {
                self.rig.deliver(&self.in_flight[index])
            }
            Action::Reflect(which) if let Some(index) = index(which) => {
                self.in_flight[index].to ^= 1
            }
            Action::Lose(which) if let Some(index) = index(which) => {
                _ = self.in_flight.remove(index)
            }
            Action::Change { which, at, byte } if let Some(index) = index(which) => {
                let mad = &mut self.in_flight[index].bytes[BEFORE_THE_MAD..];
                mad[usize::from(at)] = byte;
                if let Ok(mad) = Mad::parse(mad) {
                    assert_eq!(Mad::parse(&mad.to_bytes()), Ok(mad));
                }
            }
            Action::Wait(bits) => self.rig.wait(Duration::from_millis(1 << (bits % 18))),
            _ => {}
        }
    }

    fn finish(mut self) {
        for (node, known) in self.rig.nodes.iter_mut().zip(self.connections) {
            for qp_type in PAIRS {
                node.engine.stop_listening(qp_type, PORT);
            }
            for id in known {
                node.engine.close(id);
            }
        }
        // An MRA can stretch a wait to 73 s, and a time-wait follows.
        for _ in 0..3 {
            self.rig.wait(Duration::from_secs(80));
        }
        assert_eq!(self.rig.next_deadline(), None);
        assert!(self.rig.nodes.iter().all(|node| node.engine.connections() == 0));
        self.rig.check();
    }
}
