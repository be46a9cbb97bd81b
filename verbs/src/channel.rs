//! Completion channels.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use softrnic_link::EventQueue;

use crate::CqId;

/// Where any number of completion queues notify: `ibv_comp_channel`.
///
/// Its descriptor, for `poll` or an async runtime, is readable while a notification waits. Take
/// that with [`wait`](Self::wait), and do not read from the descriptor.
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// let channel = device.create_channel()?;
/// let cq = device.create_cq_on(&channel, 16)?;
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # connect_pair(&client, &server)?;
/// # let target = pd.register(8, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
/// cq.request_notify(Notify::Any)?;
/// client.post_send(&SendRequest::write(Data::Inline(b"hello"), target.remote()))?;
///
/// assert_eq!(channel.wait(Duration::from_secs(5)), Some(cq.id()));
/// assert_eq!(cq.poll(&mut Vec::new(), 16)?, 1);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct CompletionChannel(pub(crate) Arc<EventQueue<CqId>>);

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
