//! Where a device's events go: to the completion queue that they concern, or to the program.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softrnic_link::EventQueue;

use crate::{CompletionChannel, CqId, Event, LinkError};

const WAITING_EVENTS: usize = 4096;

pub(crate) struct Notices {
    bells: Mutex<FxHashMap<CqId, Bell>>,
    events: EventQueue<Event>,
}

/// One notification that nobody has taken stands for any that follow it.
struct Bell {
    rope: Sender<()>,
    ear: Receiver<()>,
    channel: Option<CompletionChannel>,
}

impl Notices {
    pub(crate) fn new() -> Result<Self, LinkError> {
        Ok(Self {
            bells: Mutex::default(),
            events: EventQueue::new().map_err(LinkError::during("create an event queue"))?,
        })
    }

    pub(crate) fn add_cq(&self, cq: CqId, channel: Option<&CompletionChannel>) {
        let (rope, ear) = bounded(1);
        self.bells.lock().insert(cq, Bell { rope, ear, channel: channel.cloned() });
    }

    pub(crate) fn remove_cq(&self, cq: CqId) {
        if let Some(channel) = self.bells.lock().remove(&cq).and_then(|bell| bell.channel) {
            channel.0.remove(|&waiting| waiting == cq);
        }
    }

    pub(crate) fn post(&self, event: Event) {
        if let Event::Notified(cq) | Event::CqOverrun(cq) = event
            && let Some(bell) = self.bells.lock().get(&cq)
        {
            let _ = bell.rope.try_send(());
            if let Some(channel) = &bell.channel {
                channel.0.put_if(cq, |waiting| !waiting.contains(&cq));
            }
        }
        if !matches!(event, Event::Notified(_)) {
            self.events.put_if(event, |waiting| waiting.len() < WAITING_EVENTS);
        }
    }

    /// Blocks until the armed queue notifies, and returns whether it did in time.
    pub(crate) fn wait_for_cq(&self, cq: CqId, timeout: Duration) -> bool {
        let ear = self.bells.lock().get(&cq).map(|bell| bell.ear.clone());
        ear.is_some_and(|ear| ear.recv_timeout(timeout).is_ok())
    }

    pub(crate) fn wait_for_event(&self, timeout: Duration) -> Option<Event> {
        self.events.take(timeout)
    }

    pub(crate) fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
