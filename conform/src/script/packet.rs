//! The kinds of packet that a script names.

use softrnic_packet::{Opcode, Operation, Service};
use softrnic_pcap::{FieldType, Shape};

use super::grammar::Type;
use super::{Mistake, Word};

#[derive(Clone, Copy)]
pub struct PacketKind {
    pub shape: Shape,
    /// One opcode is three kinds, by its syndrome.
    pub answer: Option<Answer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Ack,
    RnrNak,
    Nak,
}

impl Answer {
    const ALL: [Self; 3] = [Self::Ack, Self::RnrNak, Self::Nak];
    /// By their place in the syndrome.
    pub const NAK_CODES: &[&str] =
        &["sequence", "invalid_request", "remote_access", "remote_operation"];

    /// As a script has it.
    const fn name(self) -> &'static str {
        match self {
            Self::Ack => "ACK",
            Self::RnrNak => "RNR_NAK",
            Self::Nak => "NAK",
        }
    }

    /// The top three bits of its syndrome, in their place.
    pub(crate) const fn top_bits(self) -> u8 {
        match self {
            Self::Ack => 0x00,
            Self::RnrNak => 0x20,
            Self::Nak => 0x60,
        }
    }

    /// What a script calls the other five.
    pub(crate) const fn field(self) -> &'static str {
        match self {
            Self::Ack => "credits",
            Self::RnrNak => "timer",
            Self::Nak => "code",
        }
    }

    pub fn of(syndrome: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|answer| answer.top_bits() == syndrome & 0xe0)
    }
}

const ACKNOWLEDGE: Opcode = Opcode::new(Service::Rc, Operation::Acknowledge);

impl PacketKind {
    /// A name without a service is of the queue pair's.
    pub(super) fn parse(word: Word<'_>, service: &str) -> Result<Self, Mistake> {
        let answer = Answer::ALL.into_iter().find(|answer| word.is(answer.name()));
        let name = answer.map_or(word.text, |_| "RC_ACK");
        let shape = Shape::parse(&format!("{service}_{name}"))
            .or_else(|_| Shape::parse(name))
            .map_err(|_| {
                let prefix = format!("{}_", service.to_uppercase());
                let names = Shape::names()
                    .map(|name| name.strip_prefix(&prefix).map_or(name.clone(), String::from));
                word.unknown(
                    "packet",
                    ["NAK", "RNR_NAK"].map(String::from).into_iter().chain(names),
                )
            })?;
        Ok(Self {
            shape,
            answer: answer.or((shape.opcode() == ACKNOWLEDGE).then_some(Answer::Ack)),
        })
    }

    /// As `craft` knows it.
    pub fn shape_name(self) -> String {
        self.shape
            .message()
            .map_or(self.shape.opcode().0.to_string(), |message| format!("CM_{message}"))
    }

    /// As a script would have it.
    pub fn name(self) -> String {
        match (self.answer, self.shape.message()) {
            (Some(answer), _) => answer.name().into(),
            (_, Some(_)) => self.shape_name(),
            _ => self.shape.opcode().to_string().trim_start_matches("RC_").into(),
        }
    }

    pub fn operation(self) -> Option<Operation> {
        if self.shape.message().is_some() {
            return None;
        }
        self.shape.opcode().split().map(|(_, operation)| operation)
    }

    pub fn is_cnp(self) -> bool {
        self.shape.opcode() == Opcode::CNP
    }

    pub fn is_response(self) -> bool {
        self.operation().is_some_and(|operation| operation.kind().is_response())
    }

    pub(super) fn fields(self) -> impl Iterator<Item = (&'static str, Type)> {
        let of_headers = self.shape.fields().map(|(name, kind)| match (name, kind) {
            ("psn" | "va", FieldType::Number(bits)) => (name, Type::Relative(bits)),
            (_, FieldType::Number(bits)) => (name, Type::Number(bits)),
            (_, FieldType::Address) => (name, Type::Word(&["tester", "device"])),
            (_, FieldType::Bytes(length)) => (name, Type::Data(length)),
        });
        let code = |answer| {
            if answer == Answer::Nak { Type::Word(Answer::NAK_CODES) } else { Type::Number(5) }
        };
        of_headers.chain(self.answer.map(|answer| (answer.field(), code(answer))))
    }
}
