//! Results to standard output; progress and logs to standard error; and Ctrl-C.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Failure, Outcome};

/// Prints a result. A reader that has gone away is no failure.
pub fn print(result: impl Display) -> Outcome {
    let mut output = BufWriter::new(io::stdout().lock());
    written(writeln!(output, "{result}").and_then(|()| output.flush()))
}

/// Prints a result as one line of JSON.
pub fn print_json(result: &impl serde::Serialize) -> Outcome {
    let mut output = BufWriter::new(io::stdout().lock());
    written(write_json(&mut output, result).and_then(|()| output.flush()))
}

pub fn write_json(output: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *output, value)?;
    writeln!(output)
}

/// The outcome of writing results to standard output.
pub fn written(result: io::Result<()>) -> Outcome {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Usage(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn log(line: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings.into_iter().for_each(|warning| log(format_args!("warning: {warning}")));
}

/// Text from a peer, made safe to show: it cannot move the cursor or change colours.
pub fn printable(text: &str) -> String {
    text.chars().take(1000).map(|c| if c.is_control() { '?' } else { c }).collect()
}

/// Columns as wide as their cells. One whose title starts with `>` is set to the right.
pub fn table<const N: usize>(
    indent: &str,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    columns(indent, &titles, rows.map(Vec::from))
}

/// The same, for any number of columns.
pub fn columns(indent: &str, titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head = Vec::from_iter(titles.iter().map(|title| title.trim_start_matches('>').to_owned()));
    let rows = rows.map(|row| row.iter().map(|cell| printable(cell)).collect());
    let rows = Vec::from_iter([head].into_iter().chain(rows));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..titles.len()).map(width));
    let line = |row: &Vec<String>| {
        let cell = |column: usize| match (&row[column], widths[column]) {
            (text, width) if titles[column].starts_with('>') => format!("{text:>width$}"),
            (text, width) => format!("{text:<width$}"),
        };
        format!("{indent}{}", Vec::from_iter((0..titles.len()).map(cell)).join("  ").trim_end())
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on the first Ctrl-C asks the work to stop, and only a second ends the process.
pub fn catch_interrupts() {
    for signal in [SIGINT, SIGTERM] {
        // If these fail, the signal keeps its default action, which also stops the work.
        let _ = signal_hook::flag::register_conditional_default(signal, Arc::clone(&INTERRUPTED));
        let _ = signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED));
    }
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// A live line, drawn only on a terminal and wiped at the end.
///
/// Progress-bar crates pad their line to the terminal's width. An echoed `^C` then wraps, and the
/// wrong line is wiped.
pub struct Progress {
    /// When it was last drawn, if it is drawn at all.
    drawn: Option<Instant>,
}

impl Progress {
    const CELLS: usize = 20;
    const PERIOD: Duration = Duration::from_millis(200);

    pub fn start() -> Self {
        let capable = io::stderr().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self { drawn: capable.then(Instant::now) }
    }

    /// Now and then asks `describe` for the fraction that is done, if known, and a few words.
    pub fn update(&mut self, now: Instant, describe: impl FnOnce() -> (Option<f64>, String)) {
        if let Some(drawn) = self.drawn.as_mut().filter(|drawn| now - **drawn >= Self::PERIOD) {
            *drawn = now;
            let (fraction, message) = describe();
            Self::draw(&fraction.map_or(message.clone(), |fraction| Self::bar(fraction, &message)));
        }
    }

    /// A line that is drawn at once, and stays until it is dropped.
    pub fn now(fraction: f64, message: &str) -> Self {
        let progress = Self::start();
        progress.drawn.inspect(|_| Self::draw(&Self::bar(fraction, message)));
        progress
    }

    fn bar(fraction: f64, message: &str) -> String {
        let done = "█".repeat((fraction.min(1.0) * Self::CELLS as f64) as usize);
        format!("{done:░<0$} {1:3.0}% {message}", Self::CELLS, 100.0 * fraction)
    }

    /// Wipes the line, and writes the new one with wrapping off.
    fn draw(line: &str) {
        let _ = io::stderr().write_all(format!("\r\x1b[2K\x1b[?7l{line}\x1b[?7h").as_bytes());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn.is_some() {
            Self::draw("");
        }
    }
}
