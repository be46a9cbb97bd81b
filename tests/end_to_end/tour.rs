//! What the manual shows in its `console` blocks is what the commands print.

use std::path::Path;

use crate::shell;

/// Whether `actual` has the lines of `shown`, in which `...` stands for any lines.
fn matches(shown: &[&str], actual: &[&str]) -> bool {
    match shown.split_first() {
        None => actual.is_empty(),
        Some((&"...", rest)) => (0..=actual.len()).any(|skipped| matches(rest, &actual[skipped..])),
        Some((line, rest)) => actual.first() == Some(line) && matches(rest, &actual[1..]),
    }
}

#[test]
fn the_manual_s_sessions_are_true() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut commands = 0;
    for page in root
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([root.join("README.md")])
    {
        let Ok(text) = std::fs::read_to_string(&page) else { continue };
        // Each page starts in an empty folder.
        let scratch = tempfile::tempdir().unwrap();
        let blocks = text.split("```console").skip(1).map(|rest| rest.split("```").next().unwrap());
        for session in blocks.flat_map(|block| block.split("\n$ ").skip(1)) {
            let (command, shown) = session.split_once('\n').unwrap_or((session, ""));
            let finished = shell(&format!("cd $T; {{ {command}; }} 2>&1"), scratch.path()).finish();
            let (shown, actual): (Vec<_>, Vec<_>) =
                (shown.lines().collect(), finished.stdout.lines().collect());
            assert!(
                matches(&shown, &actual) && finished.status < Some(2),
                "{}: {command} prints\n{}",
                page.display(),
                finished.stdout
            );
            commands += 1;
        }
    }
    assert!(commands > 15, "{commands}");
}
