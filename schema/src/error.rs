//! Why a definition or a schema cannot be used.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// It is wrong by itself.
    #[error("{0}")]
    Invalid(String),
    /// It contradicts the table as it is.
    #[error("{0}")]
    Conflict(String),
    /// The stored settings cannot be read.
    #[error("{0}")]
    Damaged(String),
}

/// Cuts a user's text to a length that fits in a message.
pub fn shorten(text: &str) -> String {
    const MAX_CHARS: usize = 64;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
