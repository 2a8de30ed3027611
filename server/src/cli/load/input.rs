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
        let (name, file) = if is_standard {
            let file = io::stdin().as_fd().try_clone_to_owned().map(File::from);
            ("standard input".to_owned(), file)
        } else {
            (path.display().to_string(), File::open(path))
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
        if self.can_be_read_again() {
            return Ok(());
        }
        let copied = tempfile::tempfile()
            .and_then(|mut copy| Ok((Some(io::copy(&mut self.file, &mut copy)?), copy)));
        let (name, advice) = (&self.name, "set TMPDIR, or create the table first");
        (self.bytes, self.file) = copied.map_err(|error| {
            format!("cannot keep {name} in a temporary file ({error}); {advice}")
        })?;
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
    let reader = std::thread::spawn(move || {
        while let Some(part) = parts.next() {
            let part = part.map(|part| (part, parts.bytes_read()));
            if sender.send(part).is_err() {
                break;
            }
        }
    });
    // A crash of the reader must not pass for the end of the file.
    let crash = std::iter::once_with(move || reader.join().err());
    let crash = crash
        .flatten()
        .map(|_| Err(Error::Malformed("its reader crashed".into())));
    receiver.into_iter().chain(crash)
}

/// Counts the error's line from the start of the file, and not from that of `part`.
pub(super) fn with_file_line(mut error: Error, part: &Part) -> Error {
    if let Error::Syntax { line, .. } = &mut error {
        *line += part.line_shift;
    }
    error
}
