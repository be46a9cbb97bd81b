//! Tests that this machine cannot run say so by name.

use std::env;
use std::fs::File;
use std::io::{self, Write};

/// Reports that the current test is skipped. With `SOFTRNIC_NO_SKIP` set, it fails instead.
pub fn skip(reason: &str) {
    let line = format!("skipped {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    assert!(env::var_os("SOFTRNIC_NO_SKIP").is_none(), "SOFTRNIC_NO_SKIP is set, but {line}");
    // Not `eprint!`, which the test harness would hide.
    io::stderr().write_all(line.as_bytes()).unwrap();
    if let Some(log) = env::var_os("SOFTRNIC_SKIP_LOG") {
        File::options().append(true).open(log).unwrap().write_all(line.as_bytes()).unwrap();
    }
}

/// Whether all of `programs` are installed. If not, the test is reported as skipped.
pub fn has_programs(programs: &[&str]) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let missing =
        programs.iter().find(|name| !env::split_paths(&path).any(|dir| dir.join(name).is_file()));
    if let Some(name) = missing {
        skip(&format!("{name} is not installed"));
    }
    missing.is_none()
}
