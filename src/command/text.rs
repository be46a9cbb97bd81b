//! Reading a file that a person has written.

use std::io::Read;
use std::path::Path;

use crate::capture::{self, unreadable};
use crate::failure::Outcome;

/// Windows' editors and shells also write UTF-16.
pub fn read(path: &Path, most_bytes: usize) -> Outcome<String> {
    let mut bytes = Vec::new();
    let mut input = capture::open(path)?.0.take(most_bytes as u64 + 1);
    input.read_to_end(&mut bytes).map_err(|cause| unreadable(path, cause))?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    match bytes[..] {
        _ if bytes.len() > most_bytes => {
            Err(unreadable(path, format!("it is above {} MiB", most_bytes >> 20)))
        }
        [0xff, 0xfe, ..] => Ok(utf16(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => Ok(utf16(u16::from_be_bytes)),
        _ => Ok(String::from_utf8_lossy(&bytes).into()),
    }
}
