//! Many processes on one address, under default settings: overload, slow, stopped and dead peers.
//!
//! The peers are copies of this program. `SOFTRNIC_LOAD_SCALE` multiplies the 600 MB that each test
//! of `load` moves, and holds in memory. `SOFTRNIC_TEST_SEED` picks the bytes.

/// Makes a module of tests, which calls `$test` on each of the links.
macro_rules! on_links {
    ($name:ident, [$($case:ident: $link:ident),*], $test:expr) => {
        mod $name {
            use super::*;
            $(#[test]
            fn $case() {
                $test(&crate::host::Host::new(crate::node::Link::$link));
            })*
        }
    };
}

mod dead;
mod host;
mod load;
mod node;
mod peer;
mod slow;
