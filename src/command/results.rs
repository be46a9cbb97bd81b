//! The results of cases or cells: counting them, JSON and JUnit.

use std::fmt::Write;
use std::path::Path;

use serde::Serialize;
use softrnic_conform::Verdict;

use crate::capture::unwritable;
use crate::failure::{Failure, Outcome};

#[derive(Serialize)]
pub struct Entry<Detail> {
    pub name: String,
    pub result: Verdict,
    /// What went wrong, or why it was skipped.
    pub message: Option<String>,
    pub seconds: f64,
    #[serde(flatten)]
    pub detail: Detail,
    /// Why its failure does not count, if it does not.
    #[serde(skip)]
    pub excuse: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Results<Detail> {
    pub target: String,
    pub cases: Vec<Entry<Detail>>,
    /// Why the run ended early.
    pub error: Option<String>,
}

impl<Detail> Results<Detail> {
    pub fn new(target: String) -> Self {
        Self { target, cases: Vec::new(), error: None }
    }

    fn count(&self, result: Verdict, excuse: Option<&str>) -> usize {
        self.cases
            .iter()
            .filter(|case| {
                case.result == result && (result != Verdict::Fail || case.excuse == excuse)
            })
            .count()
    }

    pub fn summary(&self) -> String {
        let rare = [
            (self.count(Verdict::Fail, Some("known")), "failed as known"),
            (self.count(Verdict::Fail, Some("advisory")), "failed but advisory"),
            (self.count(Verdict::Skip, None), "skipped"),
        ];
        let rare = rare
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!(", {count} {what}"));
        format!(
            "{}: {} passed, {} failed{}",
            self.target,
            self.count(Verdict::Pass, None),
            self.count(Verdict::Fail, None),
            String::from_iter(rare)
        )
    }

    pub fn outcome(&self) -> Outcome {
        match &self.error {
            Some(error) => Err(Failure::Found(error.clone())),
            None if self.count(Verdict::Fail, None) > 0 => Err(Failure::Reported),
            None if self.count(Verdict::Skip, None) == self.cases.len() => {
                Err(Failure::Found("nothing could be tested".into()))
            }
            None => Ok(()),
        }
    }

    /// A failure that does not count is written as skipped, so that it does not fail a build.
    pub fn write_junit(&self, suite: &str, path: &Path) -> Outcome {
        let (tests, failures) = (self.cases.len(), self.count(Verdict::Fail, None));
        let (skipped, errors) =
            (tests - failures - self.count(Verdict::Pass, None), usize::from(self.error.is_some()));
        let mut xml = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"{suite}\" tests=\"{}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\">\n",
            tests + errors
        );
        for case in &self.cases {
            let (class, name) = case.name.rsplit_once('/').unwrap_or((suite, &case.name));
            let message = escaped(case.message.as_deref().unwrap_or_default());
            let body = match (case.result, case.excuse) {
                (Verdict::Pass, _) => String::new(),
                (Verdict::Fail, None) => format!("<failure message=\"{message}\"/>"),
                (Verdict::Fail, Some(excuse)) => {
                    format!("<skipped message=\"{excuse} failure: {message}\"/>")
                }
                (Verdict::Skip, _) => format!("<skipped message=\"{message}\"/>"),
            };
            let [class, name] = [&class.replace('/', "."), name].map(escaped);
            let _ = writeln!(
                xml,
                "  <testcase classname=\"{class}\" name=\"{name}\" time=\"{:.3}\">{body}</testcase>",
                case.seconds
            );
        }
        xml.extend(self.error.iter().map(|error| format!("  <testcase classname=\"{suite}\" name=\"run\"><error message=\"{}\"/></testcase>\n", escaped(error))));
        std::fs::write(path, xml + "</testsuite>\n").map_err(|cause| unwritable(path, cause))
    }
}

fn escaped(text: &str) -> String {
    let escape = |letter: char| match letter {
        '<' | '>' | '&' | '"' => format!("&#{};", u32::from(letter)),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => " ".into(),
        _ => letter.into(),
    };
    text.chars().map(escape).collect()
}
