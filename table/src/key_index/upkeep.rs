//! Keeps a table's key files few, and its resident keys within their memory.
//!
//! Files are tiered by size, so each entry is rewritten a few times in all, and a lookup probes few files.
//! Two processes may do this side by side: at worst one deletes a file that has to be written again.

use std::sync::Arc;

use memwal_memory::PoolName;
use tokio::sync::Mutex;

use super::KeyIndex;
use super::file::Header;
use super::resident::{MAX_ROWS, MIN_BYTES_PER_ROW};
use super::source::KeySource;
use super::write::{self, MergeInput, Target};
use crate::sorted_file::{Entry, MergeError, Width, Writer};
use crate::{Base, Result};

/// This many files are merged when the largest has at most this many times the rows of the smallest.
const TIER_FACTOR: usize = 4;
const MAX_FILES_PER_MERGE: usize = 16;
/// Bounds the work of one merge. Row numbers in a file have 32 bits.
const MAX_FILE_ROWS: usize = 1 << 30;
/// A sort must keep some entries and leave others out, however little memory it has.
const MIN_SORTED_ENTRIES: usize = 4;

/// Writes, merges and deletes the key files of one table. Writing does not wait for a long merge.
#[derive(Debug)]
pub struct KeyFileUpkeep {
    index: Arc<KeyIndex>,
    writing: Mutex<()>,
    merging: Mutex<()>,
}

/// The rows of a key file, and those among them whose fragments it still answers for.
#[derive(Clone, Copy)]
struct Size {
    rows: usize,
    needed: usize,
}

impl KeyFileUpkeep {
    pub fn new(index: Arc<KeyIndex>) -> Self {
        Self {
            index,
            writing: Mutex::default(),
            merging: Mutex::default(),
        }
    }

    /// If memory is short, covers every fragment of `base` with a key file.
    pub async fn write_files(&self, base: &Base) -> Result<()> {
        let _writing = self.writing.lock().await;
        if !base.layout().is_keyed() || !self.needs_files(base).await? {
            return Ok(());
        }
        let (files, memory) = (
            &self.index.files,
            self.index.memory.pool(PoolName::KeySorts),
        );
        files.list().await?;
        let (_, uncovered) = files.current().assign(&KeySource::all(base));
        let mut rest = uncovered.as_slice();
        let capacity =
            (memory.limit_bytes() / size_of::<Entry<u32>>()).clamp(MIN_SORTED_ENTRIES, MAX_ROWS);
        while !rest.is_empty() {
            let some;
            (some, rest) = rest.split_at(leading_within(rest, capacity));
            let rows = capacity.min(some.iter().map(|source| source.rows).sum());
            let _memory = memory.admit_long(rows * size_of::<Entry<u32>>()).await;
            write::from_fragments(self.target(base), base, some, capacity).await?;
            files.list().await?;
        }
        Ok(())
    }

    /// If lookups are scanning fragments that no file covers, the number of the listing that lacks them.
    /// It changes whenever any process adds or removes a file.
    pub async fn listing_with_gaps(&self) -> Result<Option<u64>> {
        if !self.index.state.read().await.has_unindexed {
            return Ok(None);
        }
        self.index.files.list().await?;
        Ok(Some(self.index.files.current().listing))
    }

    async fn needs_files(&self, base: &Base) -> Result<bool> {
        let index = &self.index;
        let limit_bytes = index.memory.pool(PoolName::KeyIndexes).limit_bytes();
        let most_rows = MAX_ROWS.min(limit_bytes / MIN_BYTES_PER_ROW);
        if base.rows() > most_rows || !index.files.current().files.is_empty() {
            // Otherwise nothing would notice a missing file, or free memory, before the next lookup.
            index.prepare(base).await?;
        }
        let state = index.state.read().await;
        Ok(state.has_unindexed || state.resident.is_crowded())
    }

    /// Deletes the files that `base` no longer needs, and merges files until none is left to merge. Unless
    /// `is_thorough`, it relies on the last listing.
    pub async fn merge_files(&self, base: &Base, is_thorough: bool) -> Result<()> {
        let (_merging, files) = (self.merging.lock().await, &self.index.files);
        // A table that has lost its key may still have files.
        if !base.layout().is_keyed() && !is_thorough {
            return Ok(());
        }
        match is_thorough {
            true => files.list().await?,
            false => files.list_once().await?,
        }
        while self.collect(base).await? && self.merge_once(base, files_to_merge).await? {}
        Ok(())
    }

    /// Rewrites every file that has keys of a fragment which `base` lacks.
    pub async fn purge_files(&self, base: &Base) -> Result<()> {
        let _merging = self.merging.lock().await;
        let with_dead_keys =
            |sizes: &[Size]| Vec::from_iter(sizes.iter().position(|size| size.needed < size.rows));
        self.index.files.list().await?;
        while self.collect(base).await? && self.merge_once(base, with_dead_keys).await? {}
        Ok(())
    }

    /// Deletes unneeded key files, but none written for a later version. Returns whether any file is left.
    async fn collect(&self, base: &Base) -> Result<bool> {
        let files = &self.index.files;
        let (set, mut garbage) = (files.current(), files.damaged());
        if !set.files.is_empty() {
            let (assignments, _) = set.assign(&KeySource::all(base));
            for (index, file) in set.files.iter().enumerate() {
                if file.header.version <= base.version() && !assignments.contains_key(&index) {
                    garbage.push(file.rows.meta().location.clone());
                }
            }
        }
        if !garbage.is_empty() {
            files.storage.delete(garbage).await?;
            files.list().await?;
        }
        Ok(!files.current().files.is_empty())
    }

    /// Returns whether there was anything to merge.
    async fn merge_once(&self, base: &Base, choose: fn(&[Size]) -> Vec<usize>) -> Result<bool> {
        let files = &self.index.files;
        let set = files.current();
        let (mut inputs, mut sizes) = (Vec::new(), Vec::new());
        for (index, slots) in set.assign(&KeySource::all(base)).0 {
            let file = &*set.files[index];
            if file.header.version <= base.version() {
                let rows = file.header.fragments.iter().map(|(_, rows)| *rows as usize);
                let needed = rows.clone().zip(&slots).filter(|(_, slot)| slot.is_some());
                sizes.push(Size {
                    needed: needed.map(|(rows, _)| rows).sum(),
                    rows: rows.sum(),
                });
                let kept = slots.iter().map(Option::is_some).collect();
                inputs.push(Some(MergeInput { file, kept }));
            }
        }
        let chosen = choose(&sizes).into_iter();
        let inputs: Vec<_> = chosen.filter_map(|index| inputs[index].take()).collect();
        if inputs.is_empty() {
            return Ok(false);
        }
        match write::merge(self.target(base), &inputs).await {
            Ok(()) => files.list().await?,
            Err(MergeError::Input(index, error)) => {
                files.discard(inputs[index].file, error).await?
            }
            Err(MergeError::Output(error)) => return Err(error),
        }
        Ok(true)
    }

    fn target(&self, base: &Base) -> Target {
        let (files, width) = (&self.index.files, Width::of(base.layout().key()));
        let highest = files.current().files.last().map(|file| file.header.rank);
        Target {
            writer: Writer::new(&files.storage, files.new_path(), width),
            header: Header {
                version: base.version(),
                rank: highest.map_or(0, |rank| rank + 1),
                fragments: Vec::new(),
            },
        }
    }
}

/// How many of the first fragments have no more than `rows` rows together, but at least one.
fn leading_within(sources: &[KeySource], rows: usize) -> usize {
    let mut total = 0;
    let fitting = sources.iter().take_while(|source| {
        total += source.rows;
        total <= rows
    });
    fitting.count().max(1)
}

/// The indices of the smallest full tier, or else of a file that is mostly not needed.
fn files_to_merge(sizes: &[Size]) -> Vec<usize> {
    let mut order: Vec<_> = (0..sizes.len()).collect();
    order.sort_by_key(|index| sizes[*index].needed);
    for start in 0..order.len() {
        let (largest, mut total) = (sizes[order[start]].needed * TIER_FACTOR, 0);
        let tier = order[start..].iter().take_while(|index| {
            total += sizes[**index].needed;
            sizes[**index].needed <= largest && total <= MAX_FILE_ROWS
        });
        let tier: Vec<_> = tier.copied().take(MAX_FILES_PER_MERGE).collect();
        if tier.len() >= TIER_FACTOR {
            return tier;
        }
    }
    order.retain(|index| sizes[*index].needed * 2 < sizes[*index].rows);
    order.truncate(1);
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiers_keep_files_few_and_rewrite_each_row_a_few_times() {
        let (mut files, mut written, mut most_files) = (Vec::<Size>::new(), 0, 0);
        for _ in 0..1000 {
            let mut rows = 1_000_000;
            while rows > 0 {
                files.push(Size { rows, needed: rows });
                written += rows;
                let mut chosen = files_to_merge(&files);
                chosen.sort_unstable();
                rows = chosen.iter().rev().map(|at| files.remove(*at).needed).sum();
            }
            most_files = most_files.max(files.len());
        }
        assert!(most_files <= 12, "{most_files} files");
        assert!(written <= 8 * 1_000_000_000, "{written} rows written");
    }

    #[test]
    fn a_file_whose_fragments_are_mostly_gone_is_rewritten() {
        let size = |needed| Size { rows: 100, needed };
        assert_eq!(files_to_merge(&[size(50), size(49)]), [1]);
        assert!(files_to_merge(&[size(50), size(100)]).is_empty());
    }
}
