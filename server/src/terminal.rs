//! Writing to standard output.

use std::io::{ErrorKind, Write};

use crate::Failure;

/// If nobody reads the output any more, as after `| head`, the command is done.
pub(crate) fn print(bytes: impl AsRef<[u8]>) -> Result<(), Failure> {
    let mut output = std::io::stdout();
    match output
        .write_all(bytes.as_ref())
        .and_then(|()| output.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => Ok(outcome?),
    }
}

/// Lines whose cells are in columns.
pub(crate) fn aligned(lines: &[Vec<String>]) -> String {
    let lines: Vec<Vec<_>> = lines
        .iter()
        .map(|line| line.iter().map(|cell| printable(cell)).collect())
        .collect();
    let width = |column: usize| {
        lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(u8::MAX.into())
    };
    let widths: Vec<_> = (0..lines.first().map_or(0, Vec::len)).map(width).collect();
    let padded = lines.iter().map(|line| {
        let cells: String = line
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", cells.trim_end())
    });
    padded.collect()
}

/// Control characters in users' text must not reach a terminal.
pub(crate) fn printable(text: &str) -> String {
    let escape = |next: char| {
        if next.is_control() {
            next.escape_debug().to_string()
        } else {
            next.into()
        }
    };
    text.chars().map(escape).collect()
}
