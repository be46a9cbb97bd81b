//! Completion channels.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use softrnic_link::Mailbox;

use crate::CqId;

/// Where any number of completion queues notify: `ibv_comp_channel`.
///
/// Its descriptor, for `poll` or an async runtime, is readable while a notification waits. Take
/// that with [`wait`](Self::wait), and do not read from the descriptor.
#[derive(Clone)]
pub struct CompletionChannel(pub(crate) Arc<Mailbox<CqId>>);

impl CompletionChannel {
    /// `ibv_get_cq_event`: the [`id`](crate::CompletionQueue::id) of a queue that has notified.
    pub fn wait(&self, timeout: Duration) -> Option<CqId> {
        self.0.take(timeout)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionChannel").field(&self.as_fd()).finish()
    }
}
