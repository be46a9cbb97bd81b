//! How a command fails, and the exit status that says so.

use std::fmt;
use std::process::ExitCode;

use crate::terminal;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// The work ran, and found a failure: status 1.
    Found(String),
    /// The same, and the result has said so.
    Reported,
    /// The work could not start as it was asked for: status 2.
    Usage(String),
}

/// Says what has gone wrong, if anything, and returns the exit status.
pub fn conclude(outcome: Outcome) -> ExitCode {
    let interrupted = terminal::interrupted_status();
    let status = match &outcome {
        Ok(()) => 0,
        Err(Failure::Found(_) | Failure::Reported) => 1,
        Err(Failure::Usage(_)) => 2,
    };
    match outcome {
        Ok(()) | Err(Failure::Reported) => {}
        Err(failure) => terminal::log(format_args!("error: {failure}")),
    }
    if interrupted.is_some() {
        terminal::warn(["interrupted: the results are of what had run"]);
    }
    ExitCode::from(interrupted.unwrap_or(status))
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Found(message) | Self::Usage(message) => f.write_str(message),
            Self::Reported => Ok(()),
        }
    }
}

impl From<softrnic::Error> for Failure {
    fn from(error: softrnic::Error) -> Self {
        match error {
            softrnic::Error::Failed(_)
            | softrnic::Error::Timeout(_)
            | softrnic::Error::NotConnected { .. }
            | softrnic::Error::Link(softrnic::LinkError::Unreachable { .. }) => {
                Self::Found(error.to_string())
            }
            _ => Self::Usage(error.to_string()),
        }
    }
}

impl From<softrnic::PostError> for Failure {
    fn from(error: softrnic::PostError) -> Self {
        error.cause.into()
    }
}
