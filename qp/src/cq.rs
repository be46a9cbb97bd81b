//! Completion queues.

use std::collections::VecDeque;
use std::ops::Range;

use crate::error::within;
use crate::{Completion, Error, Event, Status, limits};

/// Names a completion queue within its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(#[doc(hidden)] pub u64);

/// Which completion an armed queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Notify {
    /// A solicited receive, or any failure.
    Solicited,
    /// Any completion.
    Any,
}

pub(crate) struct CompletionQueue {
    /// Each with its number among all of the device's completions.
    entries: VecDeque<(u64, Completion)>,
    depth: usize,
    armed: Option<Notify>,
    overrun: bool,
}

impl CompletionQueue {
    pub(crate) fn new(depth: u32) -> Self {
        Self { entries: VecDeque::new(), depth: depth as usize, armed: None, overrun: false }
    }

    /// Arming for any completion is not narrowed by arming for solicited ones afterwards.
    pub(crate) fn arm(&mut self, notify: Notify) {
        self.armed = self.armed.max(Some(notify));
    }

    pub(crate) fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    pub(crate) fn resize(&mut self, depth: u32) -> Result<(), Error> {
        let least = self.entries.len().max(1) as u32;
        within("the completion queue's depth", depth, least..=limits::CQ_DEPTH)?;
        self.depth = depth as usize;
        Ok(())
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&Completion) -> bool) {
        self.entries.retain(|(_, entry)| keep(entry));
    }

    pub(crate) fn has_overrun(&self) -> bool {
        self.overrun
    }

    pub(crate) fn is_idle(&self, shown: u64) -> bool {
        self.entries.front().map_or(!self.overrun, |&(number, _)| number >= shown)
    }

    fn count_before(&self, number: u64) -> usize {
        self.entries.partition_point(|&(other, _)| other < number)
    }

    /// The program may have armed the queue and found it empty while these were hidden.
    pub(crate) fn show(&mut self, id: CqId, numbers: &Range<u64>) -> Option<Event> {
        let has_any = self.count_before(numbers.start) < self.count_before(numbers.end);
        self.armed.take_if(|_| has_any).map(|_| Event::Notified(id))
    }

    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        id: CqId,
        number: u64,
        entry: Completion,
        solicited: bool,
    ) -> Option<Event> {
        if self.overrun {
            return None;
        }
        if self.entries.len() == self.depth {
            self.overrun = true;
            return Some(Event::CqOverrun(id));
        }
        self.entries.push_back((number, entry));
        let urgent = solicited || entry.status != Status::Success;
        self.armed.take_if(|armed| urgent || *armed == Notify::Any).map(|_| Event::Notified(id))
    }

    /// What was queued before an overrun is still handed out; the error comes after it.
    pub(crate) fn poll(
        &mut self,
        into: &mut Vec<Completion>,
        most: usize,
        shown: u64,
    ) -> Result<usize, Error> {
        if self.overrun && self.entries.is_empty() {
            return Err(Error::CqOverrun);
        }
        let count =
            most.min(if shown == u64::MAX { self.entries.len() } else { self.count_before(shown) });
        into.extend(self.entries.drain(..count).map(|(_, entry)| entry));
        Ok(count)
    }
}
