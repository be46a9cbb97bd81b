//! The stateful target: verbs calls, time, and packets that are honest, changed or made up.

use std::collections::VecDeque;
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use softrnic_packet::{
    Aeth, AtomicEth, Bth, Deth, Extension, Headers, Msn, Opcode, Packet, Pause, Reth, Rkey,
    Syndrome,
};
use softrnic_qp::{
    Access, Bind, Data, QpAttributes, QpState, QpType, Remote, SendOp, SendRequest, Sge, WindowType,
};

use crate::rig::{Parcel, QKEY, Region, Rig, Setup, Terms};

/// Each with its domain, and whether it has the shared queue.
const PAIRS: [(QpType, usize, bool); 6] = [
    (QpType::Rc, 0, false),
    (QpType::Rc, 0, true),
    (QpType::Rc, 1, false),
    (QpType::Uc, 0, false),
    (QpType::Uc, 1, true),
    (QpType::Ud, 0, false),
];
const MOST_IN_FLIGHT: usize = 256;
/// Of a packet that is made up or resized: well beyond the largest MTU.
const MOST_BYTES: u64 = 5000;

/// A queue pair at one of the nodes.
#[derive(Clone, Copy, Debug, Arbitrary)]
struct Who(u8);

impl Who {
    fn side(self) -> usize {
        usize::from(self.0 & 1)
    }

    fn pair(self) -> usize {
        usize::from(self.0 >> 1) % PAIRS.len()
    }
}

/// A number near where mistakes are made.
#[derive(Clone, Copy, Debug, Arbitrary)]
enum Amount {
    Small(u8),
    Words(u8),
    Mtus(u8, i8),
    Region(i8),
    Huge(u8, i8),
}

/// A range, under the key of a region or a window.
#[derive(Clone, Copy, Debug, Arbitrary)]
struct Place {
    key: u8,
    offset: Amount,
    length: Amount,
}

#[derive(Clone, Copy, Debug, Arbitrary)]
enum Work {
    Send,
    SendInvalidating(u8),
    Write(Place),
    Read(Place),
    FetchAdd(Place),
    CompareSwap(Place),
    AtomicWrite(Place),
    Bind { key: u8, access: u8, zero_based: bool },
    Invalidate(u8),
}

#[derive(Clone, Copy, Debug, Arbitrary)]
enum Action {
    Post {
        who: Who,
        work: Work,
        local: Place,
        flags: u8,
    },
    PostRecv(Who, Place),
    /// Both nodes send, and all that is in flight arrives.
    Exchange,
    Transmit(Who, u8),
    Deliver(u8),
    Duplicate(u8),
    Lose(u8),
    Mark(u8),
    Change {
        which: u8,
        at: u8,
        bits: u8,
    },
    Resize(u8, Amount),
    Forge {
        who: Who,
        opcode: u8,
        psn: i8,
        place: Place,
        length: Amount,
        syndrome: u8,
    },
    Wait(u8),
    Pause(Who, u8),
    Modify(Who, u8),
    Reconnect(Who, Terms),
    Deregister(Who, u8),
}

impl Action {
    /// Whether the traffic after it makes no sense to a sniffer.
    fn confuses(self) -> bool {
        matches!(
            self,
            Self::Change { .. } | Self::Resize(..) | Self::Forge { .. } | Self::Reconnect(..)
        )
    }
}

struct Play {
    rig: Rig,
    mtu: u64,
    windows: [[Rkey; 2]; 2],
    in_flight: VecDeque<Parcel>,
}

/// `rig/` says what has to hold.
pub fn engine(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let Ok((setup, terms)) = input.arbitrary() else { return };
    let mut play = Play::new(setup, terms);
    while !input.is_empty()
        && let Ok(action) = input.arbitrary()
    {
        play.act(action);
    }
    play.rig.finish();
}

impl Play {
    fn new(setup: Setup, terms: Terms) -> Self {
        let mut rig = Rig::new(setup);
        let mtu = u64::from(setup.mtu().bytes());
        let contents = vec![7; 4 * mtu as usize];
        let all = Access::all();
        // The first few share their addresses, so that only the key tells them apart.
        let regions = [
            (0, 0x1000, all),
            (1, 0x1000, all),
            (0, 0x1000, Access::REMOTE_READ | Access::MW_BIND),
            (0, 0x1000, all - Access::REMOTE_READ - Access::REMOTE_ATOMIC - Access::MW_BIND),
            (0, 0, Access::LOCAL_WRITE | Access::MW_BIND),
            (0, u64::MAX - 4 * mtu, all),
        ];
        let windows = rig.nodes.each_mut().map(|node| {
            for (domain, address, access) in regions {
                node.register(domain, address, &contents, access).unwrap();
            }
            for (qp_type, domain, has_srq) in PAIRS {
                node.create_pair(qp_type, domain, has_srq);
            }
            [WindowType::One, WindowType::Two].map(|kind| node.create_window(kind))
        });
        for pair in 0..PAIRS.len() {
            rig.connect(pair, Terms { withheld: 0, ..terms });
        }
        Self { rig, mtu, windows, in_flight: VecDeque::new() }
    }

    fn number(&self, amount: Amount) -> u64 {
        match amount {
            Amount::Small(number) => number.into(),
            Amount::Words(words) => 8 * u64::from(words % 8),
            Amount::Mtus(mtus, more) => {
                (u64::from(mtus % 6) * self.mtu).saturating_add_signed((more / 32).into())
            }
            Amount::Region(more) => (4 * self.mtu).wrapping_add_signed((more / 8).into()),
            Amount::Huge(bits, more) => 1_u64
                .unbounded_shl([31, 32, 63, 64][usize::from(bits % 4)])
                .wrapping_add_signed(more.into()),
        }
    }

    fn region(&self, side: usize, key: u8) -> &Region {
        let regions = self.rig.nodes[side].regions();
        &regions[usize::from(key & 15) % regions.len()]
    }

    /// One of two keys, of one of the two windows.
    fn window(&self, side: usize, key: u8) -> Rkey {
        Rkey(self.windows[side][usize::from(key >> 4 & 1)].0 ^ u32::from(key >> 5 & 1))
    }

    fn sge(&self, side: usize, place: Place) -> Sge {
        self.region(side, place.key)
            .sge(self.number(place.offset), self.number(place.length) as u32)
    }

    fn remote(&self, side: usize, place: Place) -> Remote {
        let remote = self.region(side, place.key).remote(self.number(place.offset));
        match place.key >> 6 {
            2 => Remote { rkey: self.window(side, place.key), ..remote },
            3 if place.key == u8::MAX => Remote { rkey: Rkey(remote.rkey.0 ^ 1), ..remote },
            _ => remote,
        }
    }

    fn operation(&self, side: usize, work: Work, local: Sge) -> SendOp {
        let remote = |place| self.remote(1 - side, place);
        match work {
            Work::Send | Work::SendInvalidating(_) => SendOp::Send,
            Work::Write(place) => SendOp::Write(remote(place)),
            Work::Read(place) => SendOp::Read(remote(place)),
            Work::FetchAdd(place) => SendOp::FetchAdd { remote: remote(place), add: 1 },
            Work::CompareSwap(place) => SendOp::CompareSwap {
                remote: remote(place),
                compare: u64::from_ne_bytes([7; 8]),
                swap: 1,
            },
            Work::AtomicWrite(place) => {
                SendOp::AtomicWrite { remote: remote(place), value: [9; 8] }
            }
            Work::Invalidate(key) => SendOp::Invalidate(self.window(side, key)),
            Work::Bind { key, access, zero_based } => {
                let mut bind = Bind::new(
                    self.window(side, key),
                    local.lkey,
                    local.address,
                    local.length.into(),
                    Access::from_bits_truncate(access.into()),
                );
                bind.zero_based = zero_based;
                SendOp::Bind(bind)
            }
        }
    }

    fn post(&mut self, who: Who, work: Work, local: Place, flags: u8) {
        let (side, pair) = (who.side(), who.pair());
        let flag = |bit: u8| flags >> bit & 1 == 1;
        let inline = [3; 256];
        let mut whole = self.sge(side, local);
        let op = self.operation(side, work, whole);
        if matches!(op, SendOp::FetchAdd { .. } | SendOp::CompareSwap { .. }) {
            whole.length = 8;
        }
        let half = whole.length / 2;
        let halves = [
            Sge { length: half, ..whole },
            Sge {
                address: whole.address.wrapping_add(half.into()),
                length: whole.length - half,
                ..whole
            },
        ];
        let data = match op {
            SendOp::Bind(_) | SendOp::Invalidate(_) | SendOp::AtomicWrite { .. } => Data::EMPTY,
            _ if flag(0) && flag(1) => {
                Data::Inline(&inline[..whole.length as usize % inline.len()])
            }
            _ if flag(0) => Data::List(&halves),
            _ => Data::One(whole),
        };
        let mut request = SendRequest::new(op, data);
        request.signaled = !flag(2);
        request.solicited = flag(3);
        request.fence = flag(4);
        request.immediate =
            (flag(5) && matches!(work, Work::Send | Work::Write(_))).then_some(5.into());
        if let Work::SendInvalidating(key) = work {
            request.invalidate = Some(self.window(1 - side, key));
        }
        if PAIRS[pair].0 == QpType::Ud {
            request.destination = Some(self.rig.destination(side, pair));
        }
        let _ = self.rig.nodes[side].post_send(pair, request);
    }

    /// It has the headers that its opcode calls for, and a PSN near the connection's first.
    fn forge(
        &self,
        who: Who,
        opcode: u8,
        psn: i8,
        place: Place,
        length: Amount,
        syndrome: u8,
    ) -> Parcel {
        let (to, pair) = (who.side(), who.pair());
        let node = &self.rig.nodes[to];
        let service = match node.qp_type(pair) {
            QpType::Uc => 0x20,
            QpType::Ud => 0x60,
            _ => 0,
        };
        // Mostly of the queue pair's own service, and now and then from the CNP's opcode on.
        let opcode =
            Opcode(if opcode < 0xf0 { service | opcode & 0x1f } else { 0x81 + opcode % 0x10 * 7 });
        let first = node.engine.query_qp(node.qpn(pair)).unwrap().sq_psn.unwrap_or_default();
        let bth = Bth::new(opcode, node.qpn(pair), first + i32::from(psn / 4).cast_unsigned());
        let mut headers = Headers::new(Bth { ack_request: psn % 2 == 0, ..bth });
        let Remote { address, rkey } = self.remote(to, place);
        let has = |extension| opcode.carries(extension);
        headers.reth = has(Extension::Reth).then_some(Reth {
            address,
            rkey,
            length: self.number(place.length) as u32,
        });
        headers.atomic = has(Extension::AtomicEth).then_some(AtomicEth {
            address,
            rkey,
            swap_or_add: 1,
            compare: 0,
        });
        headers.aeth = has(Extension::Aeth)
            .then_some(Aeth { syndrome: Syndrome::from_byte(syndrome), msn: Msn::new(0) });
        headers.original = has(Extension::AtomicAckEth).then_some(0);
        headers.immediate = has(Extension::ImmDt).then_some(1.into());
        headers.deth = has(Extension::Deth).then_some(Deth {
            qkey: QKEY,
            reserved: 0,
            source_qp: self.rig.nodes[1 - to].qpn(pair),
        });
        headers.invalidate = has(Extension::Ieth).then_some(rkey);
        headers.flush = has(Extension::Feth).then_some(0);
        let payload = vec![0xee; self.number(length).min(MOST_BYTES) as usize];
        let packet = Packet::new(headers, &payload);
        let mut bytes = vec![0; packet.wire_len()];
        packet.emit(&mut bytes).unwrap();
        Parcel { to, traffic_class: syndrome, bytes }
    }

    fn transmit(&mut self, side: usize, most: usize) {
        let room = MOST_IN_FLIGHT.saturating_sub(self.in_flight.len());
        self.in_flight.extend(self.rig.transmit(side, most.min(room)));
    }

    fn exchange(&mut self) {
        self.transmit(0, 16);
        self.transmit(1, 16);
        for parcel in self.in_flight.drain(..) {
            self.rig.deliver(&parcel);
        }
    }

    fn parcel(&mut self, which: u8) -> Option<&mut Parcel> {
        let index = usize::from(which).checked_rem(self.in_flight.len())?;
        self.in_flight.get_mut(index)
    }

    fn take(&mut self, which: u8) -> Option<Parcel> {
        self.in_flight.remove(usize::from(which).checked_rem(self.in_flight.len())?)
    }

    fn modify(&mut self, who: Who, choice: u8) {
        use QpState::{Error, Init, Reset, Rts, Sqd};
        let change = match choice % 8 {
            5 => QpAttributes::new(Rts).access(Access::from_bits_truncate(u32::from(choice >> 3))),
            6 => QpAttributes::new(Rts).rate_limit(u32::from(choice >> 3) * 1000),
            7 => QpAttributes::new(Sqd)
                .max_rd_atomic(choice >> 3 & 3)
                .max_dest_rd_atomic(choice >> 5),
            index => QpAttributes::new([Reset, Init, Rts, Sqd, Error][usize::from(index)]),
        };
        let _ = self.rig.nodes[who.side()].modify(who.pair(), &change);
    }

    fn act(&mut self, action: Action) {
        if action.confuses() {
            self.rig.confuse();
        }
        match action {
            Action::Post { who, work, local, flags } => self.post(who, work, local, flags),
            Action::PostRecv(who, place) => {
                let sge = self.sge(who.side(), place);
                let _ = self.rig.nodes[who.side()].post_recv(who.pair(), &[sge]);
            }
            Action::Exchange => self.exchange(),
            Action::Transmit(who, most) => self.transmit(who.side(), usize::from(most % 16)),
            Action::Deliver(which) => {
                if let Some(parcel) = self.take(which) {
                    self.rig.deliver(&parcel);
                }
            }
            Action::Duplicate(which) => {
                if let Some(parcel) = self.parcel(which).cloned() {
                    self.rig.deliver(&parcel);
                }
            }
            Action::Lose(which) => _ = self.take(which),
            Action::Mark(which) => {
                if let Some(parcel) = self.parcel(which) {
                    parcel.traffic_class |= 3;
                }
            }
            Action::Change { which, at, bits } => {
                if let Some(parcel) = self.parcel(which)
                    && let Some(byte) = parcel.bytes.get_mut(usize::from(at % 48))
                {
                    *byte ^= bits;
                }
            }
            Action::Resize(which, length) => {
                let length = self.number(length).min(MOST_BYTES) as usize;
                if let Some(parcel) = self.parcel(which) {
                    parcel.bytes.resize(length, 0);
                }
            }
            Action::Forge { who, opcode, psn, place, length, syndrome } => {
                self.rig.deliver(&self.forge(who, opcode, psn, place, length, syndrome))
            }
            Action::Wait(bits) => self.rig.wait(Duration::from_micros(1 << (bits % 21))),
            Action::Pause(who, quanta) => self.rig.nodes[who.side()]
                .engine
                .handle_pause(self.rig.now, Pause::Link { quanta: u16::from(quanta) << 8 }),
            Action::Modify(who, choice) => self.modify(who, choice),
            Action::Reconnect(who, terms) => self.rig.connect(who.pair(), terms),
            Action::Deregister(who, key) => {
                let node = &mut self.rig.nodes[who.side()];
                node.deregister(usize::from(key) % node.regions().len());
            }
        }
    }
}
