//! Writes key files: from the key columns of some fragments, or by merging other key files.

use futures::TryStreamExt;

use super::file::{Header, KeyFile};
use super::source::KeySource;
use crate::fragment::keys::{StoredKeys, stream_keys};
use crate::sorted_file::{Digest, Entry, MergeError, Writer};
use crate::{Base, Result};

/// A key file that is being written. Its header has no fragments yet.
pub(super) struct Target {
    pub(super) writer: Writer<u32>,
    pub(super) header: Header,
}

/// A key file to merge, and for each of its fragments whether to keep it.
pub(super) struct MergeInput<'a> {
    pub(super) file: &'a KeyFile,
    pub(super) kept: Vec<bool>,
}

/// Sorts at most `capacity` entries at a time. Fragments with more rows than that are read several times.
pub(super) async fn from_fragments(
    Target {
        mut writer,
        mut header,
    }: Target,
    base: &Base,
    sources: &[KeySource],
    capacity: usize,
) -> Result<()> {
    let mut floor = None;
    loop {
        let pass = Pass::read(base, sources, floor, capacity).await?;
        writer.write(&pass.entries).await?;
        (floor, header.fragments) = (pass.ceiling, pass.fragments);
        if floor.is_none() {
            return writer.finish(header).await;
        }
    }
}

pub(super) async fn merge(
    Target {
        mut writer,
        mut header,
    }: Target,
    inputs: &[MergeInput<'_>],
) -> std::result::Result<(), MergeError> {
    // For each input and each of its fragments, the number of its first row in the output.
    let (mut first_rows, mut next_row) = (vec![Vec::new(); inputs.len()], 0);
    for (MergeInput { file, kept }, first_rows) in inputs.iter().zip(&mut first_rows) {
        for (fragment @ (_, rows), is_kept) in file.header.fragments.iter().zip(kept) {
            first_rows.push(is_kept.then_some(next_row));
            if *is_kept {
                header.fragments.push(*fragment);
                next_row += rows;
            }
        }
    }
    let renumber = |input: usize, entry: Entry<u32>| {
        let row = inputs[input].file.locate(entry.value);
        Some(first_rows[input][row.slot]? + row.offset)
    };
    let files: Vec<_> = inputs.iter().map(|input| &input.file.rows).collect();
    writer.merge(&files, renumber).await?;
    Ok(writer.finish(header).await?)
}

/// The lowest entries of some fragments above a floor, sorted.
struct Pass {
    entries: Vec<Entry<u32>>,
    /// The last of `entries`, if higher ones were left out.
    ceiling: Option<Entry<u32>>,
    fragments: Vec<(u128, u32)>,
}

impl Pass {
    async fn read(
        base: &Base,
        sources: &[KeySource],
        floor: Option<Entry<u32>>,
        capacity: usize,
    ) -> Result<Self> {
        let rows: usize = sources.iter().map(|source| source.rows).sum();
        let mut pass = Self {
            entries: Vec::with_capacity(rows.min(capacity)),
            ceiling: None,
            fragments: Vec::new(),
        };
        let mut next_row = 0;
        for source in sources {
            let (fragment, first_row) = (source.open(base)?, next_row);
            let mut batches = stream_keys(&fragment, base.layout()).await?;
            while let Some(stored) = batches.try_next().await? {
                pass.add(&stored, next_row, floor, capacity);
                next_row += stored.keys.rows();
            }
            pass.fragments.push((source.identity, next_row - first_row));
        }
        pass.entries.sort_unstable();
        Ok(pass)
    }

    fn add(
        &mut self,
        stored: &StoredKeys,
        first_row: u32,
        floor: Option<Entry<u32>>,
        capacity: usize,
    ) {
        for index in stored.rows() {
            let key = stored.keys.get(index);
            let (digest, value) = (Digest::of(key), first_row + index);
            let entry = Entry { digest, value };
            if self.entries.len() == capacity {
                let (_, middle, _) = self.entries.select_nth_unstable(capacity / 2);
                self.ceiling = Some(*middle);
                self.entries.truncate(capacity / 2 + 1);
            }
            if Some(entry) > floor && self.ceiling.is_none_or(|ceiling| entry < ceiling) {
                self.entries.push(entry);
            }
        }
    }
}
