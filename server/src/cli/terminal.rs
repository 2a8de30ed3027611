//! Writing to standard output.

use std::io::{ErrorKind, Write};

use serde_json::Value;

use crate::Failure;

/// If nobody reads the output any more, as after `| head`, the command is done.
pub(crate) fn print(bytes: impl AsRef<[u8]>) -> Result<(), Failure> {
    let mut output = std::io::stdout();
    let written = output.write_all(bytes.as_ref());
    match written.and_then(|()| output.flush()) {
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
        let lengths = lines.iter().map(|line| line[column].chars().count());
        lengths.max().unwrap_or(0).min(u8::MAX.into())
    };
    let widths: Vec<_> = (0..lines.first().map_or(0, Vec::len)).map(width).collect();
    let mut text = String::new();
    for line in &lines {
        let cells = line.iter().zip(&widths);
        let padded = cells.map(|(cell, width)| format!("{cell:width$}  "));
        text += padded.collect::<String>().trim_end();
        text.push('\n');
    }
    text
}

/// A line for each member of an object, except for empty ones and lists of objects.
pub(crate) fn properties(object: &Value) -> String {
    let mut lines = Vec::new();
    for (name, value) in object.as_object().into_iter().flatten() {
        let text = cell(value);
        if !text.is_empty() && !value[0].is_object() {
            lines.push(vec![name.clone(), text]);
        }
    }
    aligned(&lines)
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
    let escape = |next: char| match next.is_control() {
        true => next.escape_debug().to_string(),
        false => next.into(),
    };
    text.chars().map(escape).collect()
}
