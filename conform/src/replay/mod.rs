//! Replaying a capture: the requests of each connection are fed to a responder, and its answers are
//! compared with the recorded ones.
//!
//! A flow becomes a script, and that is what runs. So whatever can be replayed can also be kept.

mod compare;
mod flows;
mod layout;
mod script;

pub use self::compare::{Comparison, Difference, compare};
pub use self::flows::{Flow, Flows};
pub use self::script::{Style, write_case};
