//! Where a device's events go: to the completion queue that they concern, or to the program.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softrnic_link::EventQueue;

use crate::{CompletionChannel, CqId, Event, LinkError};

const WAITING_EVENTS: usize = 4096;

pub(crate) struct Notifications {
    wakers: Mutex<FxHashMap<CqId, CqWaker>>,
    events: EventQueue<Event>,
}

/// One notification that nobody has taken stands for any that follow it.
struct CqWaker {
    sender: Sender<()>,
    receiver: Receiver<()>,
    channel: Option<CompletionChannel>,
}

impl Notifications {
    pub(crate) fn new() -> Result<Self, LinkError> {
        Ok(Self {
            wakers: Mutex::default(),
            events: EventQueue::new().map_err(LinkError::during("create an event queue"))?,
        })
    }

    pub(crate) fn add_cq(&self, cq: CqId, channel: Option<&CompletionChannel>) {
        let (sender, receiver) = bounded(1);
        self.wakers.lock().insert(cq, CqWaker { sender, receiver, channel: channel.cloned() });
    }

    pub(crate) fn remove_cq(&self, cq: CqId) {
        if let Some(channel) = self.wakers.lock().remove(&cq).and_then(|waker| waker.channel) {
            channel.0.remove(|&waiting| waiting == cq);
        }
    }

    pub(crate) fn post(&self, event: Event) {
        if let Event::Notified(cq) | Event::CqOverrun(cq) = event
            && let Some(waker) = self.wakers.lock().get(&cq)
        {
            let _ = waker.sender.try_send(());
            if let Some(channel) = &waker.channel {
                channel.0.put_if(cq, |waiting| !waiting.contains(&cq));
            }
        }
        if !matches!(event, Event::Notified(_)) {
            self.events.put_if(event, |waiting| waiting.len() < WAITING_EVENTS);
        }
    }

    /// Blocks until the armed queue notifies, and returns whether it did in time.
    pub(crate) fn wait_for_cq(&self, cq: CqId, timeout: Duration) -> bool {
        let receiver = self.wakers.lock().get(&cq).map(|waker| waker.receiver.clone());
        receiver.is_some_and(|receiver| receiver.recv_timeout(timeout).is_ok())
    }

    pub(crate) fn wait_for_event(&self, timeout: Duration) -> Option<Event> {
        self.events.take(timeout)
    }

    pub(crate) fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
