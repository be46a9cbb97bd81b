//! Packets as lines of text or JSON.

mod filter;
mod json;
mod line;

pub use filter::{Filter, OpcodePattern};
pub use json::Json;
pub use line::Line;
