//! Captures of RoCE traffic: reading, writing, decoding and checking them.
//!
//! ```text
//! file ── Reader ── Record ── dissect ── Sighting ─┬─ decode     a line, or JSON
//!                                                  ├─ explain    each field, and the ICRC
//!                                                  └─ check ──── html
//! ```
//!
//! Nothing here uses the transport engine, so that it can catch the engine's mistakes.

#![forbid(unsafe_code)]

pub mod check;
mod craft;
pub mod decode;
mod dissect;
mod dump;
mod explain;
pub mod hex;
pub mod html;
mod icrc;
mod layout;
mod read;
mod shape;
pub mod units;
mod words;
mod write;

pub use craft::{CraftError, Seal, add_fcs, craft, opcode_names};
pub use dissect::{Content, Number, Roce, Sighting, Unreadable, dissect, no_roce};
pub use dump::Dump;
pub use explain::Explanation;
pub use icrc::Mistake;
pub use read::{LinkType, ReadError, Reader, Record};
pub use shape::{FieldType, Reading, Shape};
pub use words::{hint, parse_number};
pub use write::{Writer, append, made_up_mac};
