//! A preloaded object that shows a program the sysfs and /dev paths of softrnic's device.
//!
//! A call on a path under `/sys/class/infiniband` or `/dev/infiniband` goes to the same path under
//! `$SOFTRNIC_PATHS`. It allocates nothing, since allocators open files too.

#![expect(unsafe_code, reason = "all of it is the edge to C")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

const OURS: [&[u8]; 2] = [b"/sys/class/infiniband", b"/dev/infiniband"];

/// # Safety
/// `path` is null or a string.
unsafe fn divert<T>(path: *const c_char, call: impl FnOnce(*const c_char) -> T) -> T {
    // SAFETY: as above.
    let Some(asked) = (unsafe { bytes(path) }) else { return call(path) };
    if !OURS.iter().any(|start| asked.starts_with(start)) {
        return call(path);
    }
    // SAFETY: `getenv` returns null or a string.
    let root = unsafe { bytes(libc::getenv(c"SOFTRNIC_PATHS".as_ptr())) };
    let mut room = [MaybeUninit::uninit(); 1024];
    match root {
        Some(root) if root.len() + asked.len() < room.len() => {
            for (to, &byte) in room.iter_mut().zip(root.iter().chain(asked).chain(&[0])) {
                to.write(byte);
            }
            call(room.as_ptr().cast())
        }
        _ => call(path),
    }
}

/// # Safety
/// `text` is null, or a string that outlasts the result.
unsafe fn bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: as above.
    if text.is_null() { None } else { Some(unsafe { CStr::from_ptr(text) }.to_bytes()) }
}

/// The variadic ones are declared with their one optional argument, which x86-64 and AArch64
/// pass alike.
macro_rules! diverted {
    ($([$($name:ident)+] $signature:tt -> $result:ty;)*) => {
        $($(diverted!(@ $name $signature -> $result);)+)*
    };
    (@ $name:ident
        ($($before:ident: $first:ty,)? ; $($after:ident: $type:ty),*) -> $result:ty
    ) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($before: $first,)? path: *const c_char, $($after: $type),*
        ) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            // SAFETY: the caller was linked against the C library's function of this name and type.
            unsafe {
                if NEXT.load(Relaxed).is_null() {
                    let name = concat!(stringify!($name), "\0");
                    NEXT.store(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
                }
                let next: unsafe extern "C" fn($($first,)? *const c_char, $($type),*) -> $result =
                    std::mem::transmute_copy(&NEXT.load(Relaxed));
                divert(path, |path| next($($before,)? path, $($after),*))
            }
        }
    };
}

diverted! {
    [open open64] (; flags: c_int, mode: c_uint) -> c_int;
    [__open_2 __open64_2 access] (; flags: c_int) -> c_int;
    [openat openat64] (folder: c_int,; flags: c_int, mode: c_uint) -> c_int;
    [faccessat] (folder: c_int,; mode: c_int, flags: c_int) -> c_int;
    [fopen fopen64] (; mode: *const c_char) -> *mut c_void;
    [opendir] (;) -> *mut c_void;
    [stat stat64 lstat lstat64] (; into: *mut c_void) -> c_int;
    [fstatat fstatat64] (folder: c_int,; into: *mut c_void, flags: c_int) -> c_int;
    [statx] (folder: c_int,; flags: c_int, mask: c_uint, into: *mut c_void) -> c_int;
}
