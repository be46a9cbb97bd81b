//! The memory behind a region of the soft backend.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use softrnic_qp::{Memory, ZeroCopySource};
use zerocopy::FromZeros;

use super::PAGE;
use crate::Error;

/// A long copy lets go of the lock this often, so that it does not hold up the whole device.
const PIECE: usize = 64 << 10;

/// Shared between the program and the engine. The lock is what makes a peer's WRITE no data race.
#[derive(Clone)]
pub(super) struct Buffer {
    bytes: Arc<Bytes>,
    /// The same, under the type that a link keeps.
    source: Arc<dyn ZeroCopySource>,
}

struct Bytes(Mutex<Pages>);

/// A long region starts on a page. From where the allocator puts it, just behind the start of one,
/// some CPUs copy into the kernel's packets several times as slowly.
struct Pages {
    whole: Box<[u8]>,
    used: Range<usize>,
}

impl Pages {
    fn zeroed(length: usize) -> Option<Self> {
        let alignment = if length >= PAGE as usize / 2 { PAGE as usize } else { 1 };
        let whole = <[u8]>::new_box_zeroed_with_elems(length.checked_add(alignment - 1)?).ok()?;
        let start = whole.as_ptr().addr().wrapping_neg() % alignment;
        Some(Self { whole, used: start..start + length })
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.whole[self.used.clone()]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.whole[self.used.clone()]
    }
}

impl ZeroCopySource for Bytes {
    fn copy(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.0.lock()[offset..][..into.len()]);
    }

    fn with_bytes(&self, act: &mut dyn FnMut(&[u8])) {
        act(&self.0.lock());
    }
}

impl Buffer {
    pub(super) fn zeroed(length: usize) -> Result<Self, Error> {
        let bytes = Pages::zeroed(length).ok_or(Error::OutOfMemory(length))?;
        let bytes = Arc::new(Bytes(Mutex::new(bytes)));
        Ok(Self { source: bytes.clone(), bytes })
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

    fn zero_copy_source(&self) -> Option<&Arc<dyn ZeroCopySource>> {
        Some(&self.source)
    }
}
