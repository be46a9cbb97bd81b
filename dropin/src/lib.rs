//! `libibverbs.so.1` and `librdmacm.so.1` in one object, over the soft backend.
//!
//! It translates, and the engine decides. `symbols.map` gives each symbol its version.
//!
//! Every entry trusts its caller as the real libraries do: a pointer is null or what the manual
//! page says, and nothing is used after it has been destroyed. An argument is therefore declared as
//! an `Option` of a reference wherever it can be, and "the caller's word" is the reason for the
//! rest.

#![expect(unsafe_code, reason = "all of it is the edge to C")]

mod cm;
mod edge;
mod fork;
mod host;
mod queue;
mod remarks;
mod unsupported;
mod verbs;
