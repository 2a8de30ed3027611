//! Standard input and output.

use std::io::{ErrorKind, IsTerminal, Read, Write};
use std::path::Path;

use serde_json::Value;

use crate::Failure;
use crate::messages::printable;

/// If nobody reads the output any more, as after `| head`, the command goes on to its own exit code.
pub(crate) fn print(bytes: impl AsRef<[u8]>) -> Result<(), Failure> {
    match write(bytes.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// For a command that only prints a long answer. It is done once nobody reads that.
pub(crate) fn print_or_exit(bytes: impl AsRef<[u8]>) -> Result<(), Failure> {
    match write(bytes.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => Ok(outcome?),
    }
}

fn write(bytes: &[u8]) -> std::io::Result<()> {
    let mut output = std::io::stdout();
    output.write_all(bytes)?;
    output.flush()
}

pub(crate) fn read_bytes(file: &Path) -> std::io::Result<Vec<u8>> {
    if file.as_os_str() != "-" {
        return std::fs::read(file);
    }
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn read_text(file: &Path) -> std::io::Result<String> {
    std::io::read_to_string(&read_bytes(file)?[..])
}

/// Whether the answer is yes.
pub(crate) fn ask(question: &str) -> Result<bool, Failure> {
    print(question)?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !std::io::stdin().is_terminal() {
        print("\n")?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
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

/// A line with these fields for each item, and nothing if there are no items.
pub(crate) fn listing(items: &Value, fields: &[&str]) -> String {
    titled_listing(
        items,
        fields.iter().map(|name| name.to_uppercase()).collect(),
        |item| fields.iter().map(|name| cell(&item[name])).collect(),
    )
}

pub(crate) fn titled_listing(
    items: &Value,
    titles: Vec<String>,
    line: impl Fn(&Value) -> Vec<String>,
) -> String {
    match items.as_array().filter(|items| !items.is_empty()) {
        Some(items) => aligned(&Vec::from_iter(
            std::iter::once(titles).chain(items.iter().map(line)),
        )),
        None => String::new(),
    }
}

/// The texts that are not empty, with a blank line between them.
pub(crate) fn paragraphs(texts: impl IntoIterator<Item = String>) -> String {
    let texts: Vec<_> = texts.into_iter().filter(|text| !text.is_empty()).collect();
    texts.join("\n")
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
