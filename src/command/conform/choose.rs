//! Which cases run, and which are known to fail.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use softrnic_conform::script::{self, Case, LONGEST_SCRIPT};
use softrnic_conform::suite;

use super::Arguments;
use crate::failure::{Failure, Outcome};
use crate::file;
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
        .map(|path| Ok((file::name(path), file::read_text(path, LONGEST_SCRIPT)?)))
        .collect::<Outcome<Vec<_>>>()?;
    if scripts.is_empty() {
        files.extend(suite::FILES.iter().map(|&(name, text)| (name.into(), text.into())));
    }
    let mut all = Vec::new();
    for (file, text) in files {
        let cases = script::parse(&text).map_err(|mistake| {
            Failure::Usage(format!("{file}:{}", printable(&mistake.to_string())))
        })?;
        let text = Rc::from(text);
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

/// A name is the first word of its line.
pub fn known_failures(
    path: &Path,
    cases: &[Chosen],
    arguments: &Arguments,
) -> Outcome<HashSet<String>> {
    let text = file::read_text(path, LONGEST_SCRIPT)?.to_lowercase();
    let words = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| line.split('#').next()?.split_whitespace().next());
    let names: HashSet<_> = words.map(String::from).collect();
    if arguments.only.is_empty() {
        let unknown =
            names.iter().filter(|&name| !cases.iter().any(|one| one.case.name == *name)).take(20);
        terminal::warn(unknown.map(|name| {
            format!("{} names {}, which is no case here", file::name(path), printable(name))
        }));
    }
    Ok(names)
}
