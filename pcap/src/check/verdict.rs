//! What can be said only of the capture as a whole.

use super::findings::{At, Findings};
use super::report::Report;
use super::rule::Rule;
use super::{Checker, closing};
use crate::ReadError;

impl Checker {
    /// `ending` is why the capture was not read to its end, if it was not.
    pub fn finish(mut self, ending: Option<&ReadError>) -> Report {
        self.note_extent(ending);
        if self.table.directions.iter().any(|direction| direction.flow.has_progressed()) {
            self.findings = excuse_rewritten_ports(self.findings);
        }
        let (connections, directions) =
            closing::close(self.table, self.echoes.count == 0, &mut self.findings);
        let mut findings = self.findings.0;
        findings.sort_by_key(|finding| (finding.severity, finding.frame));
        let seconds =
            self.times.map_or(0.0, |[_, earliest, latest]| (latest - earliest).as_secs_f64());
        Report {
            frames: self.frames,
            packets: self.packets,
            seconds,
            connections,
            findings,
            directions,
        }
    }

    fn note_extent(&mut self, ending: Option<&ReadError>) {
        let at = At::capture(self.frames);
        if let Some(error) = ending {
            let rule = if matches!(error, ReadError::Cut | ReadError::Interrupted) {
                Rule::FileCut
            } else {
                Rule::FileDamaged
            };
            self.findings
                .add(rule, at, || format!("the file is checked as far as this frame: {error}"));
        }
        if self.packets + self.pauses == 0 {
            self.findings.add(Rule::NoRoce, At::capture(0), || crate::no_roce(self.frames));
        }
    }
}

/// Behind a NAT no request gets through. If some did, only the sniffer's copies were rewritten.
fn excuse_rewritten_ports(findings: Findings) -> Findings {
    let mut excused = Findings::default();
    for mut finding in findings.0 {
        if finding.diagnosis.as_deref() == Some("source-port") {
            finding.rule = Rule::IcrcMirrored;
        }
        excused.merge(finding, None);
    }
    excused
}
