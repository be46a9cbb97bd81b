//! librdmacm. The engine agrees each connection's terms, and this moves the queue pairs when the
//! real library does: in the program's own calls.

mod addresses;
mod connect;
mod endpoint;
mod events;
mod id;
mod multicast;
mod queues;
mod registry;

pub(crate) use self::registry::Registry;
