//! Fuzz targets, and a whole-system simulation. Each is a plain function that panics at a finding.
//!
//! `fuzz/run` puts a target under libFuzzer. The tests replay each corpus and each past finding.

#![forbid(unsafe_code)]

mod cm;
mod engine;
mod parsers;
#[cfg(test)]
mod replay;
mod rig;
pub mod seeds;
mod system;

pub use cm::cm;
pub use engine::engine;
pub use parsers::{capture, frame, hex, scenario, script};
pub use system::simulate;

/// Makes a program of a target: libFuzzer's under cargo-fuzz, and otherwise one that runs the files
/// that it is given.
#[macro_export]
macro_rules! entry {
    ($target:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$target(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            std::env::args_os()
                .skip(1)
                .try_for_each(|path| std::fs::read(path).map(|input| $crate::$target(&input)))
        }
    };
}
