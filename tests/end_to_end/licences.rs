//! Nothing that users build comes under a licence that asks more of them than a notice.

use std::process::Command;

use softrnic_testkit::Process;
use spdx::{Expression, LicenseReq, ParseMode};

const PERMISSIVE: [&str; 8] =
    ["0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Zlib"];

fn is_permissive(licence: &str) -> bool {
    let is_listed =
        |one: &LicenseReq| one.license.id().is_some_and(|id| PERMISSIVE.contains(&id.name));
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|choice| choice.evaluate(is_listed))
}

#[test]
fn every_dependency_is_permissive() {
    assert!(is_permissive("GPL-2.0-only OR MIT") && !is_permissive("GPL-2.0-only AND MIT"));
    let arguments = "tree --locked --workspace --prefix none --no-dedupe -f {l}|{p}".split(' ');
    let tree = Process::spawn(Command::new(env!("CARGO")).args(arguments)).succeed();
    let crates = Vec::from_iter(tree.lines().filter_map(|line| line.split_once('|')));
    let others = Vec::from_iter(crates.iter().filter(|(licence, _)| !is_permissive(licence)));
    assert!(crates.len() > 100 && others.is_empty(), "{others:#?}");
}
