//! Fixtures for softrnic's tests. Whatever goes wrong in them panics, and so fails the test.

mod lab;
mod namespace;
mod process;
mod skip;
pub mod traffic;

pub use lab::{Job, Lab};
pub use namespace::enter_namespace;
pub use process::{Finished, Process, run};
pub use skip::{has_programs, skip};
