//! The memory behind a region of the soft backend.

use std::sync::Arc;

use parking_lot::Mutex;
use softrnic_qp::{Lender, Memory};
use zerocopy::FromZeros;

use crate::Error;

/// A long copy lets go of the lock this often, so that it does not hold up the whole device.
const PIECE: usize = 64 << 10;

/// Shared between the program and the engine. The lock is what makes a peer's WRITE no data race.
#[derive(Clone)]
pub(super) struct Buffer {
    bytes: Arc<Bytes>,
    /// The same, under the type that a link keeps.
    lender: Arc<dyn Lender>,
}

struct Bytes(Mutex<Box<[u8]>>);

impl Lender for Bytes {
    fn lend(&self, borrower: &mut dyn FnMut(&[u8])) {
        borrower(&self.0.lock());
    }
}

impl Buffer {
    pub(super) fn zeroed(length: usize) -> Result<Self, Error> {
        let bytes =
            <[u8]>::new_box_zeroed_with_elems(length).map_err(|_| Error::OutOfMemory(length))?;
        let bytes = Arc::new(Bytes(Mutex::new(bytes)));
        Ok(Self { lender: bytes.clone(), bytes })
    }
}

impl Memory for Buffer {
    fn size(&self) -> usize {
        self.bytes.0.lock().len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        for (index, piece) in into.chunks_mut(PIECE).enumerate() {
            piece.copy_from_slice(&self.bytes.0.lock()[offset + index * PIECE..][..piece.len()]);
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            self.bytes.0.lock()[offset + index * PIECE..][..piece.len()].copy_from_slice(piece);
        }
    }

    fn update(&self, offset: usize, change: &dyn Fn(u64) -> u64) -> u64 {
        let mut bytes = self.bytes.0.lock();
        let word = bytes[offset..].first_chunk_mut().expect("the engine checked the range");
        let original = u64::from_ne_bytes(*word);
        *word = change(original).to_ne_bytes();
        original
    }

    fn lender(&self) -> Option<&Arc<dyn Lender>> {
        Some(&self.lender)
    }
}
