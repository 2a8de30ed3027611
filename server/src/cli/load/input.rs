//! The files and pipes that a load reads.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc;

use memwal_decode::{Constants, Error, Part, Parts, ReadOptions};

use crate::Failure;

pub(super) struct Input {
    pub(super) name: String,
    /// The columns that its path holds.
    pub(super) constants: Constants,
    file: File,
    /// `None` for a pipe.
    pub(super) bytes: Option<u64>,
}

impl Input {
    pub(super) fn open(path: &Path) -> Result<Self, Failure> {
        let is_standard = path == Path::new("-");
        let name = if is_standard {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        let file = if is_standard {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let (metadata, file) = file
            .and_then(|file| Ok((file.metadata()?, file)))
            .map_err(|error| format!("{name}: {error}"))?;
        // A script may already have read from standard input, so it is never rewound.
        Ok(Self {
            name,
            constants: super::paths::partition_values(path)?,
            file,
            bytes: (metadata.is_file() && !is_standard).then_some(metadata.len()),
        })
    }

    pub(super) fn can_be_read_again(&self) -> bool {
        self.bytes.is_some()
    }

    pub(super) fn unread(&self, problem: impl std::fmt::Display) -> String {
        format!("{}: {problem}; nothing was written", self.name)
    }

    /// Copies a pipe to a temporary file.
    pub(super) fn keep(&mut self) -> Result<(), Failure> {
        if !self.can_be_read_again() {
            let copied = tempfile::tempfile()
                .and_then(|mut copy| Ok((Some(io::copy(&mut self.file, &mut copy)?), copy)));
            let advice = |error| {
                format!(
                    "cannot keep {} in a temporary file ({error}); set TMPDIR, or create the table first",
                    self.name
                )
            };
            (self.bytes, self.file) = copied.map_err(advice)?;
        }
        Ok(())
    }

    pub(super) fn parts(&self, options: &ReadOptions, part_bytes: usize) -> Result<Parts, Failure> {
        let file = self.file.try_clone()?;
        let parts = match self.can_be_read_again() {
            true => Parts::of_file(file, options, part_bytes),
            false => Parts::of_stream(file, options, part_bytes),
        };
        Ok(parts.map_err(|error| format!("{}: {error}", self.name))?)
    }
}

/// Cuts the next part while the caller works on this one. Each comes with the bytes read so far.
pub(super) fn read_ahead(mut parts: Parts) -> impl Iterator<Item = Result<(Part, u64), Error>> {
    let (sender, receiver) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        while let Some(part) = parts.next()
            && sender
                .send(part.map(|part| (part, parts.bytes_read())))
                .is_ok()
        {}
    });
    receiver.into_iter()
}

/// A message about a whole part names a line of that part.
pub(super) fn with_file_lines(message: &str, part: &Part) -> String {
    let shifted = message.rsplit_once("at line ").and_then(|(before, rest)| {
        let (line, after) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
        Some(format!(
            "{before}at line {}{after}",
            line.parse::<usize>().ok()? + part.line_shift
        ))
    });
    shifted.unwrap_or_else(|| message.into())
}
