//! Colour, for verdicts and headings. It is used only on a terminal, and never under `NO_COLOR`.

use std::sync::LazyLock;

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};

static ON_RESULTS: LazyLock<bool> =
    LazyLock::new(|| AutoStream::choice(&std::io::stdout()) != ColorChoice::Never);
static ON_LOGS: LazyLock<bool> =
    LazyLock::new(|| AutoStream::choice(&std::io::stderr()) != ColorChoice::Never);

/// A word has the same colour in every command.
fn style(word: &str) -> Style {
    match word {
        "error" | "FAIL" => AnsiColor::Red.on_default().bold(),
        "warning" | "warn" | "fail" | "skip" => AnsiColor::Yellow.on_default(),
        "pass" | "ok" => AnsiColor::Green.on_default(),
        "note" => AnsiColor::Cyan.on_default(),
        _ => Style::new(),
    }
}

fn paint_first_word(line: &str) -> String {
    let end = line.find(|letter: char| !letter.is_ascii_alphabetic()).unwrap_or(line.len());
    let (word, rest) = line.split_at(end);
    let style = style(word);
    format!("{style}{word}{style:#}{rest}")
}

/// Results, with the verdict that opens any line in its colour.
pub fn verdicts(text: &str) -> String {
    if *ON_RESULTS {
        text.split_inclusive('\n').map(paint_first_word).collect()
    } else {
        text.into()
    }
}

pub(super) fn log_line(line: String) -> String {
    if *ON_LOGS { paint_first_word(&line) } else { line }
}

pub(super) fn heading(line: &str) -> String {
    let style = if *ON_RESULTS { Style::new().bold() } else { Style::new() };
    format!("{style}{line}{style:#}")
}
