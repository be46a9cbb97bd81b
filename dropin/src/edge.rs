//! Crossing the edge: how failures become `errno`, and how our objects are shown to C.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, io, ptr};

use libc::{EBUSY, EINVAL, EIO, ENOMEM, EOPNOTSUPP};
use softrnic_verbs::{Error, LinkError, PostError, Refusal};

use crate::host::Host;
use crate::remarks::note_trouble;

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) enum Failure {
    Plain(c_int, &'static str),
    Verbs(Error),
    System(io::Error),
}

pub(crate) const fn invalid(reason: &'static str) -> Failure {
    Failure::Plain(EINVAL, reason)
}

pub(crate) const fn unsupported(reason: &'static str) -> Failure {
    Failure::Plain(EOPNOTSUPP, reason)
}

pub(crate) fn require(condition: bool, otherwise: Failure) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub(crate) fn given<T>(argument: Option<T>) -> Outcome<T> {
    argument.ok_or(invalid("an argument is null"))
}

impl Failure {
    pub(crate) fn errno(&self) -> c_int {
        match self {
            Self::Plain(errno, _) => *errno,
            Self::System(error) => error.raw_os_error().unwrap_or(EIO),
            Self::Verbs(Error::Refused(Refusal::InUse(_))) => EBUSY,
            Self::Verbs(Error::Refused(Refusal::TooMany { .. } | Refusal::QueueFull { .. })) => {
                ENOMEM
            }
            Self::Verbs(Error::Refused(Refusal::PortInUse(_))) => libc::EADDRINUSE,
            Self::Verbs(Error::Refused(Refusal::CqOverrun)) => libc::EOVERFLOW,
            Self::Verbs(Error::Refused(_)) => EINVAL,
            Self::Verbs(Error::Link(LinkError::Unreachable { .. })) => libc::EHOSTUNREACH,
            Self::Verbs(_) => EIO,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(_, reason) => reason.fmt(f),
            Self::Verbs(error) => error.fmt(f),
            Self::System(error) => error.fmt(f),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Verbs(error)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Verbs(refusal.into())
    }
}

impl From<PostError> for Failure {
    fn from(error: PostError) -> Self {
        Self::Verbs(error.cause)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

/// `pthread_cancel` would unwind through our locks.
fn without_cancelling<T>(act: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, former: &mut c_int) -> c_int;
    }
    let mut former = 0;
    pthread_setcancelstate(DISABLE, &mut former);
    let result = act();
    pthread_setcancelstate(former, &mut 0);
    result
}

/// A panic has printed its message, and goes no further.
pub(crate) fn without_panic<T>(call: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or(Err(Failure::Plain(EIO, "this is a bug in softrnic")))
}

/// Sets `errno` on failure.
pub(crate) fn attempt<T>(call: impl FnOnce() -> Outcome<T>) -> Result<T, c_int> {
    let path = std::any::type_name_of_val(&call);
    without_cancelling(|| without_panic(call)).map_err(|failure| {
        let errno = failure.errno();
        if ![libc::EAGAIN, libc::EINTR].contains(&errno) {
            let name = path.rsplit("::").nth(1).unwrap_or(path);
            without_cancelling(|| note_trouble(format_args!("{name}: {failure}")));
        }
        nix::errno::Errno::set_raw(errno);
        errno
    })
}

/// For the calls that return 0 or an `errno`.
pub(crate) fn or_errno(call: impl FnOnce() -> Outcome) -> c_int {
    attempt(call).err().unwrap_or(0)
}

pub(crate) fn or_minus_one(call: impl FnOnce() -> Outcome) -> c_int {
    attempt(call).map_or(-1, |()| 0)
}

pub(crate) fn or_null<T>(call: impl FnOnce() -> Outcome<*mut T>) -> *mut T {
    attempt(call).unwrap_or(ptr::null_mut())
}

/// # Safety
/// The caller's word for `count` items, unless that is 0.
pub(crate) unsafe fn slice<'a, T>(start: *const T, count: impl TryInto<usize>) -> Outcome<&'a [T]> {
    match count.try_into().map_err(|_| invalid("a count is below 0"))? {
        0 => Ok(&[]),
        _ if start.is_null() => Err(invalid("a list is null")),
        // SAFETY: as above.
        count => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// A C structure, and behind it what we keep. The program has a pointer to its start.
#[repr(C)]
pub(crate) struct Handle<C, Own> {
    pub(crate) c: UnsafeCell<C>,
    pub(crate) host: &'static Host,
    pub(crate) own: Own,
}

/// Reads a field of a handle's C structure.
macro_rules! get {
    ($handle:expr, $($field:ident).+) => {{
        let c = $handle.c.get();
        #[allow(unused_unsafe, reason = "it is also used within unsafe blocks")]
        // SAFETY: the handle is alive, and a program does not change a field while it calls us. As
        // in rdma-core, two calls on one queue pair at once may both store its state.
        let value = unsafe { (*c).$($field).+ };
        value
    }};
}

/// Writes one, as the real libraries do during the same call.
macro_rules! set {
    ($handle:expr, $($field:ident).+ = $value:expr) => {{
        let c = $handle.c.get();
        let value = $value;
        // SAFETY: as for `get`.
        unsafe { (*c).$($field).+ = value };
    }};
}

pub(crate) use {get, set};

impl<C, Own> Handle<C, Own> {
    pub(crate) const fn new(host: &'static Host, c: C, own: Own) -> Self {
        Self { c: UnsafeCell::new(c), host, own }
    }

    /// Gives it to the program.
    pub(crate) fn share(self) -> *mut Self {
        Box::into_raw(Box::new(self))
    }

    /// As a field of a C structure has it.
    pub(crate) const fn pointer<T>(&self) -> *mut T {
        ptr::from_ref(self).cast_mut().cast()
    }

    pub(crate) fn live(handle: Option<&Self>) -> Outcome<&Self> {
        let handle = given(handle)?;
        let inherited =
            Failure::Plain(EIO, "that object was made before fork: open the device again");
        require(handle.host.is_ours(), inherited).map(|()| handle)
    }

    /// # Safety
    /// The caller's word that `field` is null or such a handle.
    pub(crate) unsafe fn at<'a, T>(field: *mut T) -> Outcome<&'a Self> {
        // SAFETY: as above.
        Self::live(unsafe { field.cast::<Self>().as_ref() })
    }

    /// Frees it, if `end` succeeds.
    ///
    /// # Safety
    /// The caller's word that `handle` is null or from [`Self::share`].
    pub(crate) unsafe fn destroy(handle: *mut Self, end: impl FnOnce(&Self) -> Outcome) -> Outcome {
        // SAFETY: as above.
        unsafe { end(Self::at(handle)?).map(|()| drop(Box::from_raw(handle))) }
    }
}

impl<C, Own> Deref for Handle<C, Own> {
    type Target = Own;

    fn deref(&self) -> &Own {
        &self.own
    }
}
