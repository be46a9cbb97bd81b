//! Completion queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{Backend, Owned};
use crate::{Completion, CompletionChannel, CqId, Error, Notify};

/// A wait polls until it has been idle for this long, and then sleeps. Waking costs tens of
/// microseconds, which would double a round trip.
const SPIN: Duration = Duration::from_micros(200);

/// A wait reads the clock once in this many polls that find nothing.
const POLLS_PER_CLOCK: u32 = 16;

/// A completion queue: `ibv_cq`. It can notify without a [`CompletionChannel`] too.
///
/// ```
/// # use std::time::Duration;
/// # use softrnic_verbs::*;
/// # let device = Device::open(&DeviceOptions::default())?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(16)?;
/// # let client = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # let server = pd.create_qp(QpType::Rc, &cq, &cq)?;
/// # connect_pair(&client, &server)?;
/// # let target = pd.register(8, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
/// let write = SendRequest::write(Data::Inline(b"hello"), target.remote());
/// client.post_send_list(&[write.id(1), write.id(2).unsignaled(), write.id(3)])?;
///
/// let mut completions = Vec::new();
/// while completions.len() < 2 {
///     assert!(cq.wait(&mut completions, 16, Duration::from_secs(5))? > 0);
/// }
/// // Unlike `wait_one`, `wait` and `poll` leave each status to the caller.
/// assert!(completions.iter().all(|done| done.status == Status::Success));
/// assert_eq!([completions[0].id, completions[1].id], [1, 3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(crate) Arc<Owned<CqId>>);

impl CompletionQueue {
    pub(crate) fn new(
        backend: &Arc<dyn Backend>,
        depth: u32,
        channel: Option<&CompletionChannel>,
    ) -> Result<Self, Error> {
        let id = backend.create_cq(depth)?;
        backend.notifications().add_cq(id, channel);
        Ok(Self(Arc::new(Owned::new(backend, id, |backend, id| {
            backend.notifications().remove_cq(id);
            backend.destroy_cq(id)
        }))))
    }

    /// Its name on a channel, and in events.
    pub fn id(&self) -> CqId {
        self.0.id
    }

    /// `ibv_resize_cq`, to no less than it holds.
    pub fn resize(&self, depth: u32) -> Result<(), Error> {
        self.0.backend.resize_cq(self.0.id, depth)
    }

    /// `ibv_poll_cq`: appends up to `most` completions without blocking, and returns how many.
    pub fn poll(&self, into: &mut Vec<Completion>, most: usize) -> Result<usize, Error> {
        Ok(self.0.backend.poll_cq(self.0.id, into, most)?.completions)
    }

    /// As [`poll`](Self::poll), but waits up to `timeout` for the first. It returns 0 after that.
    pub fn wait(
        &self,
        into: &mut Vec<Completion>,
        most: usize,
        timeout: Duration,
    ) -> Result<usize, Error> {
        let (mut start, mut last_busy, mut idle_polls) = (None, None, 0_u32);
        loop {
            let polled = self.0.backend.poll_cq(self.0.id, into, most)?;
            if polled.completions > 0 || most == 0 {
                return Ok(polled.completions);
            }
            idle_polls = if polled.moved_packets { 0 } else { idle_polls.wrapping_add(1) };
            if !idle_polls.is_multiple_of(POLLS_PER_CLOCK) && !timeout.is_zero() {
                continue;
            }
            let now = Instant::now();
            let left = timeout.saturating_sub(now - *start.get_or_insert(now));
            if left.is_zero() {
                return Ok(0);
            } else if polled.moved_packets {
                last_busy = Some(now);
            } else if now - *last_busy.get_or_insert(now) >= SPIN {
                self.0.backend.await_completions(self.0.id, left);
            }
        }
    }

    /// Waits for one completion, and turns a failure or a timeout into an error.
    pub fn wait_one(&self, timeout: Duration) -> Result<Completion, Error> {
        let mut completions = Vec::new();
        self.wait(&mut completions, 1, timeout)?;
        let completion = completions.pop().ok_or(Error::Timeout(timeout))?;
        completion.ok().map_err(|_| Error::Failed(completion))
    }

    /// `ibv_req_notify_cq`: asks for one notification, when the next such completion comes.
    pub fn request_notify(&self, notify: Notify) -> Result<(), Error> {
        self.0.backend.arm_cq(self.0.id, notify)
    }

    /// `ibv_get_cq_event`: sleeps until a notification, and returns whether one came in time.
    pub fn wait_notification(&self, timeout: Duration) -> bool {
        self.0.backend.stop_polling();
        self.0.backend.notifications().wait_for_cq(self.0.id, timeout)
    }
}
