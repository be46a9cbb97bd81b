//! PAUSE and PFC frames, on their way from a link to its engine.

use std::collections::VecDeque;

use softrnic_packet::Pause;

use crate::PauseFrame;

/// More than one call of `receive` can bring.
const MOST: usize = 1024;

#[derive(Default)]
pub(crate) struct Pauses(VecDeque<PauseFrame>);

impl Pauses {
    /// Returns whether `frame` is one.
    pub(crate) fn hear(&mut self, frame: &[u8]) -> bool {
        let is_pause = Pause::parse(frame)
            .is_ok_and(|(ethernet, _)| ethernet.destination == Pause::DESTINATION);
        if is_pause && self.0.len() < MOST {
            // A virtual link does not pad what it is given.
            self.0.push_back(std::array::from_fn(|index| frame.get(index).copied().unwrap_or(0)));
        }
        is_pause
    }

    pub(crate) fn take(&mut self) -> Option<PauseFrame> {
        self.0.pop_front()
    }
}
