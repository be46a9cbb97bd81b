//! Every header as a table of named fields.
//!
//! `decode --json` prints these fields, `explain` annotates them and `craft` sets them, so the
//! three agree on names and places.

mod cm;
mod network;
mod transport;
mod value;

pub(crate) use cm::{MESSAGES, message_headers};
pub(crate) use network::{ETHER_TYPE, GRH, INNER_VLAN, IPV4, IPV6, MACS, UDP, VLAN};
pub(crate) use transport::{BTH, extensions, syndrome_meaning};
pub(crate) use value::{Style, Value};

use softrnic_packet::{EtherType, Network, Pause};

use crate::dissect::{Content, Roce, Sighting};

pub(crate) struct Header {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    pub(crate) fields: &'static [Field],
}

pub(crate) struct Field {
    /// Empty for bits that nobody would ask for by name.
    pub(crate) key: &'static str,
    pub(crate) bits: usize,
    pub(crate) style: Style,
    meaning: Meaning,
}

enum Meaning {
    Fixed(&'static str),
    OfValue(fn(u64) -> String),
}

const fn field(key: &'static str, bits: usize, style: Style, meaning: &'static str) -> Field {
    Field { key, bits, style, meaning: Meaning::Fixed(meaning) }
}

/// A field whose meaning depends on its value.
const fn coded(key: &'static str, bits: usize, style: Style, meaning: fn(u64) -> String) -> Field {
    Field { key, bits, style, meaning: Meaning::OfValue(meaning) }
}

const fn unused(bits: usize, why: &'static str) -> Field {
    field("", bits, if bits > 32 { Style::Bytes } else { Style::Hex }, why)
}

const fn reserved(bits: usize) -> Field {
    unused(bits, "reserved")
}

impl Header {
    pub(crate) fn len(&self) -> usize {
        self.fields.iter().map(|field| field.bits).sum::<usize>() / 8
    }

    pub(crate) fn places(&'static self) -> impl Iterator<Item = Place> {
        self.fields.iter().scan(0, |end, field| {
            *end += field.bits;
            Some(Place { field, first_bit: *end - field.bits })
        })
    }
}

/// A field, and where it is in its header.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) field: &'static Field,
    pub(crate) first_bit: usize,
}

impl Place {
    /// The bytes that it touches.
    pub(crate) fn bytes(self) -> std::ops::Range<usize> {
        self.first_bit / 8..(self.first_bit + self.field.bits).div_ceil(8)
    }

    /// How far the field is from the end of its last byte, and its mask when it is not.
    fn alignment(self) -> (usize, u64) {
        (
            8 * self.bytes().end - self.first_bit - self.field.bits,
            u64::MAX >> (64 - self.field.bits),
        )
    }

    /// Its value, unless `header` ends before it does.
    pub(crate) fn read(self, header: &[u8]) -> Option<Value<'_>> {
        let bytes = header.get(self.bytes())?;
        if !self.field.style.is_number() {
            return Some(Value::Bytes(bytes));
        }
        let (shift, mask) = self.alignment();
        Some(Value::Number(big_endian(bytes) >> shift & mask))
    }

    /// Numbers are cut to the field's width, and bytes fill it from its start.
    pub(crate) fn write(self, header: &mut [u8], value: Value<'_>) {
        let target = &mut header[self.bytes()];
        match value {
            Value::Bytes(bytes) => target.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from),
            Value::Number(number) => {
                let (shift, mask) = self.alignment();
                let word = big_endian(target) & !(mask << shift) | (number & mask) << shift;
                target.copy_from_slice(&word.to_be_bytes()[8 - target.len()..]);
            }
        }
    }

    pub(crate) fn meaning(self, value: Value<'_>) -> String {
        match (&self.field.meaning, value) {
            (Meaning::OfValue(meaning), Value::Number(number)) => meaning(number),
            (Meaning::OfValue(_), Value::Bytes(_)) => String::new(),
            (Meaning::Fixed(meaning), _) => (*meaning).into(),
        }
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// A header of one packet.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub(crate) header: &'static Header,
    /// Fewer than the header has, if the packet was cut.
    pub(crate) bytes: &'a [u8],
}

impl<'a> Layer<'a> {
    pub(crate) fn values(self) -> impl Iterator<Item = (Place, Value<'a>)> {
        self.header.places().map_while(move |place| Some((place, place.read(self.bytes)?)))
    }
}

/// The headers of a packet, in wire order. Those of a CM message count, and cover its payload.
pub(crate) fn layers<'a>(sighting: &Sighting<'a>) -> Vec<Layer<'a>> {
    let mut layers = Vec::new();
    let mut cut = |mut bytes: &'a [u8], headers: &[&'static Header]| {
        for header in headers {
            let (own, rest) = bytes.split_at(header.len().min(bytes.len()));
            if !own.is_empty() {
                layers.push(Layer { header, bytes: own });
            }
            bytes = rest;
        }
    };
    cut(sighting.ethernet, network::ethernet(sighting.ethernet.len()));
    match sighting.content {
        Content::Roce(roce) => {
            cut(roce.network, network_headers(&roce.view.network));
            cut(roce.view.datagram, &transport_headers(roce));
        }
        Content::Pause(_, Pause::Link { .. }, bytes) => cut(bytes, &[&network::PAUSE]),
        Content::Pause(_, Pause::Priority { .. }, bytes) => cut(bytes, &[&network::PFC]),
        Content::Broken(_, EtherType::ROCE_V1, bytes) => cut(bytes, &[&GRH, &BTH]),
        Content::Broken(_, EtherType::IPV6, bytes) => cut(bytes, &[&IPV6, &UDP, &BTH]),
        Content::Broken(_, _, bytes @ [0x45, ..]) => cut(bytes, &[&IPV4, &UDP, &BTH]),
        Content::Broken(_, _, bytes) => cut(bytes, &[&IPV4]),
        _ => {}
    }
    layers
}

fn network_headers(network: &Network) -> &'static [&'static Header] {
    match network {
        Network::Udp(envelope) if envelope.is_ipv4() => &[&IPV4, &UDP],
        Network::Udp(_) => &[&IPV6, &UDP],
        Network::Grh(_) => &[&GRH],
    }
}

fn transport_headers(roce: &Roce<'_>) -> Vec<&'static Header> {
    let mut headers = vec![&BTH];
    let Ok(parsed) = roce.headers else { return headers };
    headers.extend(extensions(parsed.bth.opcode));
    if let Some(Ok(mad)) = roce.mad() {
        headers.extend(message_headers(mad.message.name(), mad.ip_header().is_some()));
    }
    headers
}
