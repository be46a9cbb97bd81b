//! Fixtures for softrnic's tests. Whatever goes wrong in them panics, and so fails the test.

mod lab;
mod namespace;
mod process;
mod skip;
mod tasks;
mod terminal;
pub mod traffic;

pub use lab::{Job, Lab};
pub use namespace::{Host, enter_namespace};
pub use process::{Finished, Process, run, wait_until};
pub use skip::{has_programs, skip};
pub use tasks::{is_asleep, this_thread};
pub use terminal::terminal_output;

/// The middle one of a benchmark's rounds.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
