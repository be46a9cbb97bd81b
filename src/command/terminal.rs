//! Results to standard output; progress and logs to standard error; and Ctrl-C.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Failure, Outcome};

/// Prints a result. A reader that has gone away is no failure.
pub fn print(result: impl Display) -> Outcome {
    match writeln!(io::stdout(), "{result}") {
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
pub struct Progress {
    bar: ProgressBar,
    drawn: Instant,
}

impl Progress {
    const STEPS: f64 = 1000.0;
    const PERIOD: Duration = Duration::from_millis(200);

    pub fn start() -> Self {
        // Short of 80 columns, so that an echoed ^C does not wrap and leave the line behind.
        let style = ProgressStyle::with_template("{bar:20} {percent:>3}% {msg:44!}");
        let bar = ProgressBar::new(Self::STEPS as u64)
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, drawn: Instant::now() }
    }

    /// Now and then asks `describe` for the fraction that is done and a few words.
    pub fn update(&mut self, now: Instant, describe: impl FnOnce() -> (f64, String)) {
        if now - self.drawn >= Self::PERIOD && !self.bar.is_hidden() {
            let (fraction, message) = describe();
            self.bar.set_position((fraction * Self::STEPS) as u64);
            self.bar.set_message(message);
            self.drawn = now;
        }
    }
}
