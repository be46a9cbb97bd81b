//! Files that the user names, where `-` is a standard stream.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::failure::{Failure, Outcome};
use crate::terminal;

/// A file's name, made safe to show.
pub fn name(path: &Path) -> String {
    if is_standard(path) {
        "standard input".into()
    } else {
        terminal::printable(&path.to_string_lossy())
    }
}

pub fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// Whether writing to `output` would destroy `input`.
pub fn is_same_file(output: &Path, input: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
    let input = if is_standard(input) { Path::new("/dev/stdin") } else { input };
    identity(output).is_some_and(|output| identity(input) == Some(output))
}

pub fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::Usage(format!("cannot read {}: {cause}", name(path)))
}

pub fn unwritable(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::Usage(format!("cannot write {}: {cause}", name(path)))
}

/// The bytes of a file or of standard input, and how many there are if that is known.
pub fn open(path: &Path) -> Outcome<(Box<dyn Read>, Option<u64>)> {
    if is_standard(path) {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
    let size = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
    Ok((Box::new(file), size))
}

/// A file that a person has written.
pub fn read_text(path: &Path, most_bytes: usize) -> Outcome<String> {
    let text = take_text(open(path)?.0, most_bytes).map_err(|cause| unreadable(path, cause))?;
    text.ok_or_else(|| unreadable(path, format!("it is above {} MiB", most_bytes >> 20)))
}

/// UTF-8, or the UTF-16 that Windows' editors and shells write. Nothing, if it is too long.
pub fn take_text(input: impl Read, most_bytes: usize) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    input.take(most_bytes as u64 + 1).read_to_end(&mut bytes)?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    Ok(match bytes[..] {
        _ if bytes.len() > most_bytes => None,
        [0xff, 0xfe, ..] => Some(utf16(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => Some(utf16(u16::from_be_bytes)),
        _ => Some(String::from_utf8_lossy(&bytes).into()),
    })
}

/// A file for a result. It is opened before the work, so that a wrong path does not cost a long run,
/// and emptied after it, so that a failed run does not cost the last result.
pub struct Output<'a> {
    pub path: &'a Path,
    file: File,
}

impl<'a> Output<'a> {
    /// `input` is what the command reads, and `noun` what that is.
    pub fn open(path: &'a Path, input: &Path, noun: &str) -> Outcome<Self> {
        if is_same_file(path, input) {
            return Err(unwritable(path, format!("that is the {noun} itself")));
        } else if is_standard(path) {
            return Err(Failure::Usage(
                "name a file in place of -, since the results go to standard output".into(),
            ));
        }
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self { path, file: file.map_err(|cause| unwritable(path, cause))? })
    }

    pub fn emptied(self) -> BufWriter<File> {
        // A pipe or a device has no length to set.
        let _ = self.file.set_len(0);
        BufWriter::new(self.file)
    }

    pub fn write(self, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Outcome {
        let (path, mut file) = (self.path, self.emptied());
        let written = fill(&mut file).and_then(|()| io::Write::flush(&mut file));
        written.map_err(|cause| unwritable(path, cause))
    }
}
