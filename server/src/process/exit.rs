//! The failures that have exit codes of their own. Wrong usage is 2, and any other failure 1.

use std::fmt;

use reqwest::StatusCode;

use crate::Failure;

const UNHEALTHY: u8 = 3;
const REFUSED: u8 = 4;

#[derive(Debug)]
struct Coded(u8, String);

impl fmt::Display for Coded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Coded {}

pub(crate) fn code_of(failure: &Failure) -> u8 {
    failure.downcast_ref().map_or(1, |Coded(code, _)| *code)
}

pub(crate) fn is_refusal(failure: &Failure) -> bool {
    code_of(failure) == REFUSED
}

pub(crate) fn unhealthy(message: String) -> Failure {
    Coded(UNHEALTHY, message).into()
}

/// A server's error. The status is `None` if no answer came.
pub(crate) fn answered(status: Option<StatusCode>, message: String) -> Failure {
    match status {
        Some(StatusCode::UNAUTHORIZED) => {
            let message = format!("{message} (this command sends MEMWAL_TOKEN or --token)");
            Coded(REFUSED, message).into()
        }
        Some(StatusCode::FORBIDDEN) => Coded(REFUSED, message).into(),
        _ => message.into(),
    }
}

/// The same failure, with advice after it.
pub(crate) fn with_advice(failure: &Failure, advice: &str) -> Failure {
    Coded(code_of(failure), format!("{failure}; {advice}")).into()
}
