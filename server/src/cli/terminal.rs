//! Writing to standard output.

use std::io::{ErrorKind, Write};

use serde_json::Value;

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

/// A line for each member of an object that has something to say, and fits on one.
pub(crate) fn properties(object: &Value) -> String {
    let members = object
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value[0].is_object());
    let lines = members.map(|(name, value)| vec![name.clone(), cell(value)]);
    aligned(&lines.filter(|line| !line[1].is_empty()).collect::<Vec<_>>())
}

pub(crate) fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => {
            format!("{:.3}", number.as_f64().unwrap_or_default())
        }
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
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
