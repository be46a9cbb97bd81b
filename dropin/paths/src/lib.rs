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
    // SAFETY: as above; and `getenv` returns null or a string.
    let [asked, root] = unsafe {
        let bytes =
            |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_bytes());
        let asked = bytes(path).filter(|asked| OURS.iter().any(|start| asked.starts_with(start)));
        [asked, asked.and_then(|_| bytes(libc::getenv(c"SOFTRNIC_PATHS".as_ptr())))]
    };
    let mut room = [MaybeUninit::uninit(); 1024];
    match root.zip(asked).filter(|(root, asked)| root.len() + asked.len() < room.len()) {
        Some((root, asked)) => {
            room.iter_mut()
                .zip(root.iter().chain(asked).chain(&[0]))
                .for_each(|(to, &byte)| _ = to.write(byte));
            call(room.as_ptr().cast())
        }
        None => call(path),
    }
}

/// The variadic ones are declared with their one optional argument, which x86-64 and AArch64 pass alike.
macro_rules! diverted {
    ($([$($name:ident)+] $signature:tt -> $result:ty;)*) => { $($(diverted!(@ $name $signature -> $result);)+)* };
    (@ $name:ident ($($before:ident: $first:ty,)? ; $($after:ident: $type:ty),*) -> $result:ty) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($before: $first,)? path: *const c_char, $($after: $type),*) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            // SAFETY: the caller was linked against the C library's function of this name and type.
            unsafe {
                if NEXT.load(Relaxed).is_null() {
                    NEXT.store(libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()), Relaxed);
                }
                let next: unsafe extern "C" fn($($first,)? *const c_char, $($type),*) -> $result = std::mem::transmute_copy(&NEXT.load(Relaxed));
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
