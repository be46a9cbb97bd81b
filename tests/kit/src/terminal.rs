//! A pseudo-terminal. script(1) would do, but now and then loses the end of its child's output.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::pty::{posix_openpt, ptsname_r, unlockpt};

/// Gives `write` the path of a new terminal, and returns all that was written to it.
pub fn terminal_output(write: impl FnOnce(&str)) -> String {
    let mut master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    let path = ptsname_r(&master).unwrap();
    let slave = File::options().write(true).custom_flags(OFlag::O_NOCTTY.bits()).open(&path);
    let reader = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        // A terminal's end of file, once nobody has it open.
        let end = master.read_to_end(&mut bytes).unwrap_err();
        assert_eq!(end.raw_os_error(), Some(Errno::EIO as i32));
        bytes
    });
    write(&path);
    drop(slave.unwrap());
    String::from_utf8(reader.join().unwrap()).unwrap()
}
