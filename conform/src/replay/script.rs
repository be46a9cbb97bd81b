//! Writing a flow as a case of a script.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use softrnic_packet::{Kind, Mtu, Opcode, Service, Syndrome};
use softrnic_pcap::hex;

use super::compare::{Answer, answers};
use super::flows::{Flow, Recorded};
use super::layout::{Layout, takes_receive, target};
use crate::agent::LARGEST_REGION;

/// The most receives that are posted at once.
const DEPTH: usize = 16_384;

#[derive(Clone, Copy)]
pub struct Style {
    /// Whether each packet waits for its recorded time.
    pub is_paced: bool,
    /// Whether the recorded answers are expected. Without that, the case only listens.
    pub expects: bool,
    /// For a responder with no agent: its MTU. It has to post its own receives.
    pub bare: Option<Mtu>,
}

struct Writer<'a> {
    flow: &'a Flow,
    layout: Layout,
    style: Style,
    text: String,
    /// The index of each request that is the first to get a receive, from the last to the first.
    wanting: Vec<usize>,
    /// How many of them, from the end, have been posted for.
    posted: usize,
    /// By PSN, those that have not been expected yet.
    answers: BTreeMap<i32, Vec<Answer>>,
    /// The next PSN that the responder expects, as far as the requests show.
    frontier: i32,
}

/// It fails if the flow needs more than a script can have.
pub fn write_case(flow: &Flow, name: &str, style: Style) -> Result<String, String> {
    let mut layout = Layout::of(flow);
    if layout.size > LARGEST_REGION {
        return Err(format!(
            "it touches {} bytes of memory, and a region here has 1 GiB at most",
            layout.size
        ));
    }
    let is_segmented = flow
        .requests
        .iter()
        .chain(&flow.responses)
        .any(|packet| !packet.operation.position().ends());
    layout.mtu = style.bare.filter(|&mtu| !is_segmented && mtu > layout.mtu).unwrap_or(layout.mtu);
    let mut seen = HashSet::new();
    let is_served = |index: &usize| !layout.lost.contains(index) && !layout.unready.contains(index);
    let wants = |index: &usize| {
        takes_receive(&flow.requests[*index])
            && (flow.service != Service::Rc || seen.insert(flow.requests[*index].psn()))
    };
    let mut wanting: Vec<_> = (0..flow.requests.len()).filter(is_served).filter(wants).collect();
    wanting.reverse();
    let mut by_psn = BTreeMap::<_, Vec<_>>::new();
    answers(flow, layout.mtu)
        .into_iter()
        .for_each(|answer| by_psn.entry(answer.psn).or_default().push(answer));
    let mut writer = Writer {
        flow,
        layout,
        style,
        text: String::new(),
        wanting,
        posted: 0,
        answers: by_psn,
        frontier: 0,
    };
    writer.write(name);
    Ok(writer.text)
}

impl Writer<'_> {
    fn line(&mut self, line: std::fmt::Arguments<'_>) {
        writeln!(self.text, "{line}").expect("a string has room");
    }

    fn write(&mut self, name: &str) {
        let (flow, Layout { mtu, size, .. }) = (self.flow, &self.layout);
        let (service, depth) =
            (flow.service.to_string().to_lowercase(), self.wanting.len().clamp(64, DEPTH));
        self.text = format!(
            "case {name}\nrule The requests of {} get the answers that QP {} at {} gave.\nsource A capture, from frame {}\nqp {service} mtu={mtu} size={size} depth={depth}\n",
            flow.requester,
            flow.qpn,
            flow.responder,
            flow.first_frame()
        );
        for (index, request) in flow.requests.iter().enumerate() {
            if self.layout.lost.contains(&index) {
                self.line(format_args!("# Frame {} was lost on its way.", request.frame));
                continue;
            }
            self.prepare(index, request);
            if self.style.is_paced {
                self.line(format_args!(
                    "at {}us",
                    request
                        .time
                        .saturating_sub(flow.requests[0].time)
                        .as_micros()
                        .min(3_600_000_000)
                ));
            }
            self.inject(request);
            self.expect(index, request);
        }
        self.line(format_args!("wait 200ms"));
    }

    /// Receives are posted ahead, so as not to slow the replay, but not beyond an RNR NAK.
    fn prepare(&mut self, index: usize, request: &Recorded) {
        if self.style.bare.is_some() {
            return;
        }
        if self.wanting.last() == Some(&index) {
            if self.posted == 0 {
                let next_rnr = self
                    .layout
                    .unready
                    .iter()
                    .copied()
                    .filter(|&unready| unready > index)
                    .min()
                    .unwrap_or(usize::MAX);
                self.posted = self
                    .wanting
                    .iter()
                    .rev()
                    .take(DEPTH)
                    .take_while(|&&later| later < next_rnr)
                    .count();
                let (length, count) = (self.layout.receive_length, self.posted);
                self.line(format_args!("post recv len={length} count={count}"));
            }
            self.wanting.pop();
            self.posted -= 1;
        }
        if request.headers.invalidate.is_some() {
            self.line(format_args!("post bind len=1\ncompletion send"));
        }
    }

    fn inject(&mut self, request: &Recorded) {
        let (headers, psn) = (&request.headers, self.flow.relative(request.psn()));
        let mut fields = format!("psn={psn} ack_request={}", u8::from(headers.bth.ack_request));
        let mut add = |name: &str, value: Option<String>| {
            fields.extend(value.map(|value| format!(" {name}={value}")))
        };
        add("solicited", headers.bth.solicited.then(|| "1".into()));
        match target(headers) {
            Some(_) if self.layout.is_refused(self.flow, request) => {
                add("rkey", Some("rkey+1".into()))
            }
            place => add(
                "va",
                place.map(|(rkey, range)| self.layout.offset(rkey, range.start).to_string()),
            ),
        }
        add("dma_len", headers.reth.map(|reth| reth.length.to_string()));
        add("swap_or_add", headers.atomic.map(|atomic| format!("{:#x}", atomic.swap_or_add)));
        add("compare", headers.atomic.map(|atomic| format!("{:#x}", atomic.compare)));
        add("immediate", headers.immediate.map(|data| format!("{:#x}", u32::from(data))));
        add("len", Some(request.length.to_string()));
        add(
            "data",
            (!request.payload.is_empty())
                .then(|| format!("hex:{}", hex::join(&request.payload, ""))),
        );
        self.line(format_args!(
            "< {} {fields}  # frame {}",
            name(headers.bth.opcode),
            request.frame
        ));
    }

    /// What this request drew. An ACK that was not asked for is the responder's to leave out.
    fn expect(&mut self, index: usize, request: &Recorded) {
        let psn = self.flow.relative(request.psn());
        let (is_ahead, is_unready) = (psn > self.frontier, self.layout.unready.contains(&index));
        let end = self.flow.end_of(request, self.layout.mtu);
        let is_new = psn == self.frontier && !is_unready;
        let is_drawn = |answer: &Answer| match answer.syndrome {
            Some(Syndrome::Nak(softrnic_packet::Nak::Sequence)) => is_ahead,
            Some(Syndrome::Rnr(_)) => is_unready,
            _ if answer.repeat.is_some() => answer.repeat == Some(request.frame),
            _ => is_new && (!answer.is_ack() || request.headers.bth.ack_request),
        };
        let psns = if is_ahead { self.frontier..self.frontier + 1 } else { psn..end.max(psn + 1) };
        let drawn = self
            .answers
            .range_mut(psns)
            .filter_map(|(_, answers)| Some(answers.remove(answers.iter().position(is_drawn)?)));
        let drawn = Vec::from_iter(drawn.filter(|_| self.style.expects));
        if self.style.expects
            && is_new
            && matches!(request.operation.kind(), Kind::Read | Kind::Atomic)
            && drawn.len() < (end - psn) as usize
            && !drawn.iter().any(Answer::is_refusal)
        {
            self.line(format_args!(
                "allow ATOMIC_ACK|{READ_RESPONSES} psn={psn}..{}  # not all were recorded",
                end - 1
            ));
        }
        for answer in drawn {
            self.line(format_args!("> {answer}  # frame {}", answer.frame));
        }
        if self.style.expects && psn < self.frontier && self.flow.service == Service::Rc {
            self.line(format_args!(
                "allow ACK|ATOMIC_ACK|{READ_RESPONSES} psn={psn}..{}",
                self.frontier - 1
            ));
        }
        self.frontier = if is_new { end } else { self.frontier };
    }
}

const READ_RESPONSES: &str =
    "READ_RESPONSE_FIRST|READ_RESPONSE_MIDDLE|READ_RESPONSE_LAST|READ_RESPONSE_ONLY";

pub(super) fn name(opcode: Opcode) -> String {
    opcode
        .to_string()
        .split_once('_')
        .map_or(opcode.0.to_string(), |(_, operation)| operation.into())
}
