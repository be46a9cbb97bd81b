//! Which cases run, and which are known to fail.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use softrnic_conform::script::{self, Case, LONGEST_SCRIPT};
use softrnic_conform::suite;

use super::Arguments;
use crate::capture;
use crate::failure::{Failure, Outcome};
use crate::terminal::{self, printable};

pub struct Chosen {
    pub file: String,
    /// The whole of that file.
    pub text: Rc<str>,
    pub case: Case,
}

pub fn cases(scripts: &[PathBuf], only: &[String]) -> Outcome<Vec<Chosen>> {
    let mut files = scripts
        .iter()
        .map(|path| Ok((capture::name(path), read_text(path)?)))
        .collect::<Outcome<Vec<_>>>()?;
    if scripts.is_empty() {
        files.extend(suite::FILES.iter().map(|&(name, text)| (name.into(), text.into())));
    }
    let mut all = Vec::new();
    for (file, text) in files {
        let (cases, text) = (
            script::parse(&text).map_err(|mistake| {
                Failure::Usage(format!("{file}:{}", printable(&mistake.to_string())))
            })?,
            Rc::from(text),
        );
        all.extend(cases.into_iter().map(|case| Chosen {
            file: file.clone(),
            text: Rc::clone(&text),
            case,
        }));
    }
    let only: Vec<_> = only.iter().map(|start| start.to_lowercase()).collect();
    // A whole name means that case alone, though others may start with it.
    let is_whole: Vec<_> =
        only.iter().map(|name| all.iter().any(|one| one.case.name == *name)).collect();
    let picks = |index: usize, name: &str| {
        name == only[index] || !is_whole[index] && name.starts_with(&only[index])
    };
    if let Some(index) =
        (0..only.len()).find(|&index| !all.iter().any(|one| picks(index, &one.case.name)))
    {
        return Err(Failure::Usage(format!(
            "no case's name starts with {:?}: see --list",
            only[index]
        )));
    }
    all.retain(|one| only.is_empty() || (0..only.len()).any(|index| picks(index, &one.case.name)));
    Ok(all)
}

/// Windows' editors and shells also write UTF-16.
fn read_text(path: &Path) -> Outcome<String> {
    let mut bytes = Vec::new();
    capture::open(path)?
        .0
        .take(LONGEST_SCRIPT as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| capture::unreadable(path, cause))?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    match bytes[..] {
        _ if bytes.len() > LONGEST_SCRIPT => Err(capture::unreadable(path, "it is above 256 MiB")),
        [0xff, 0xfe, ..] => Ok(utf16(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => Ok(utf16(u16::from_be_bytes)),
        _ => Ok(String::from_utf8_lossy(&bytes).into()),
    }
}

/// A name is the first word of its line.
pub fn known_failures(
    path: &Path,
    cases: &[Chosen],
    arguments: &Arguments,
) -> Outcome<HashSet<String>> {
    let text = read_text(path)?.to_lowercase();
    let words = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| line.split('#').next()?.split_whitespace().next());
    let names: HashSet<_> = words.map(String::from).collect();
    if arguments.only.is_empty() {
        let unknown =
            names.iter().filter(|&name| !cases.iter().any(|one| one.case.name == *name)).take(20);
        terminal::warn(unknown.map(|name| {
            format!("{} names {}, which is no case here", capture::name(path), printable(name))
        }));
    }
    Ok(names)
}
