//! Capture files of RoCE traffic.

#![forbid(unsafe_code)]

mod write;

pub use write::Writer;
