//! Made-up traffic of any length, for what needs a large capture.

use softrnic_packet::*;

const PACKETS_PER_WRITE: u32 = 16;
const LOSS_PERIOD: u32 = 20_011;
/// How far the sender gets before the NAK reaches it.
const IN_FLIGHT: u32 = 40;

/// Gives `emit` at least `frames` frames of one RC connection, each with its index. They are
/// WRITEs in packets of `mtu` bytes, or empty ones for 0, and now and then one is lost.
pub fn lossy_writes(frames: u64, mtu: u32, mut emit: impl FnMut(u64, &[u8])) {
    let payload = vec![0x5a; mtu as usize];
    let mut bytes = vec![0; mtu as usize + 100];
    let ends = [1, 2].map(|host| Gid::from(std::net::Ipv4Addr::new(192, 0, 2, host)));
    let (mut index, mut next) = (0, 0);
    while index < frames {
        for headers in exchange(next, mtu) {
            let from = usize::from(headers.aeth.is_some());
            let mut envelope = Envelope::new(ends[from], ends[1 - from]);
            envelope.identification = index as u16;
            let packet = Packet::new(headers, if from == 0 { &payload } else { &[] });
            let length =
                Frame::new(Ethernet::default(), Network::Udp(envelope), packet).emit(&mut bytes);
            emit(index, &bytes[..length.unwrap()]);
            index += 1;
        }
        next += 1;
    }
}

/// The nth packet, with its ACK if it asks for one. One that is lost goes twice.
fn exchange(n: u32, mtu: u32) -> Vec<Headers> {
    let length = if mtu == 0 { 1 } else { PACKETS_PER_WRITE };
    let request = |n: u32| {
        let operation = match Position::new(n.is_multiple_of(length), n % length == length - 1) {
            Position::First => Operation::WriteFirst,
            Position::Middle => Operation::WriteMiddle,
            Position::Last => Operation::WriteLast,
            Position::Only => Operation::WriteOnly,
        };
        let mut headers = headers(operation, n);
        headers.bth.ack_request = n % PACKETS_PER_WRITE == PACKETS_PER_WRITE - 1;
        headers.reth = operation.position().starts().then_some(Reth {
            address: 0,
            rkey: Rkey(1),
            length: length * mtu,
        });
        headers
    };
    let response = |syndrome, arrived: u32| {
        let mut headers = headers(Operation::Acknowledge, n);
        headers.aeth = Some(Aeth { syndrome, msn: Msn::new(arrived / length) });
        headers
    };
    let mut packets = Vec::new();
    if n % LOSS_PERIOD == LOSS_PERIOD - 1 {
        packets.extend((n..n + IN_FLIGHT).map(request));
        packets.push(response(Syndrome::Nak(Nak::Sequence), n));
    }
    packets.push(request(n));
    if request(n).bth.ack_request {
        packets.push(response(Syndrome::Ack(Credits::UNKNOWN), n + 1));
    }
    packets
}

fn headers(operation: Operation, n: u32) -> Headers {
    Headers::new(Bth::new(Opcode::new(Service::Rc, operation), Qpn::new(0x11), Psn::new(n)))
}
