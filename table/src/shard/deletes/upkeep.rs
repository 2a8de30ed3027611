//! Keeps delete files few, and drops the deletes that have expired.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::Schema;
use memwal_wal::Position;
use uuid::Uuid;

use super::range::{LogRange, first_gap};
use super::{DeleteFile, DeleteFiles, DeleteFilter, Header, RememberedDelete, unreadable};
use crate::sorted_file::{Entry, MergeError};
use crate::{Error, Result, Shard};

/// This many neighbours are merged, if none has more than twice the deletes of those before it together.
const MIN_FILES_PER_MERGE: usize = 4;

type Input<'a> = (Arc<DeleteFile>, DeleteFilter<'a>);

impl DeleteFiles {
    /// Merges small files and empties expired ones. It touches storage only if there is such work.
    /// `shard` must still be ours: a former owner could drop deletes by an outdated `remember_deletes`.
    pub async fn tidy(&self, shard: &Shard, filter: DeleteFilter<'_>) -> Result<()> {
        loop {
            let files = self.current();
            let newest = files.first().map(|file| file.range.through);
            if first_gap(
                files.iter().map(|file| file.range),
                newest.unwrap_or_default(),
            )
            .is_some()
            {
                // The listing has missed a file. A merge would claim its range, without its deletes.
                return self.collect().await;
            }
            let has_expired = |file: &Arc<DeleteFile>| {
                file.deletes.entries > 0 && file.header.newest_ms < filter.since_ms
            };
            let sizes: Vec<_> = files.iter().map(|file| file.deletes.entries).collect();
            let (chosen, are_needed) = match files.iter().position(has_expired) {
                Some(index) => (&files[index..=index], false),
                None => (&files[files_to_merge(&sizes)], true),
            };
            let (Some(newest), Some(oldest)) = (chosen.first(), chosen.last()) else {
                return Ok(());
            };
            let range = LogRange {
                after: oldest.range.after,
                through: newest.range.through,
            };
            shard.check_ownership().await?;
            // An expired file gives way to an empty one, so that its range is not taken for lost.
            let inputs = chosen.iter().filter(|_| are_needed);
            let inputs: Vec<_> = inputs.map(|file| (file.clone(), filter)).collect();
            let merged = self.merge(range, &inputs).await;
            // This also replaces an input that another process has deleted, for the next attempt.
            self.collect().await?;
            merged?;
        }
    }

    /// Deletes the files that others cover.
    pub async fn collect(&self) -> Result<()> {
        let covered = self.refresh(Position::default()).await?;
        if !covered.is_empty() {
            // What covers them may be another process's, and not synced yet.
            self.storage.sync_dir(&self.dir).await?;
            self.storage.delete(covered).await?;
        }
        Ok(())
    }

    /// For a directory that only served to build another's files.
    pub async fn delete_all(self) -> Result<()> {
        Ok(self.storage.delete_dir(&self.dir).await?)
    }

    /// Stores the deletes of `sources` as the range `(0, through]`. Where two have a key, the first counts.
    pub async fn write_merged(
        &self,
        through: Position,
        sources: &[(&Self, DeleteFilter<'_>)],
    ) -> Result<()> {
        let mut inputs = Vec::new();
        for (source, filter) in sources {
            inputs.extend(source.current().iter().map(|file| (file.clone(), *filter)));
        }
        let after = Position::default();
        self.merge(LogRange { after, through }, &inputs).await?;
        self.collect().await
    }

    async fn merge(&self, range: LogRange, inputs: &[Input<'_>]) -> Result<()> {
        let (mut header, mut last) = (Header::default(), None);
        let keep = |input: usize, Entry { digest, value }: Entry<RememberedDelete>| {
            if last == Some(digest) || !inputs[input].1.accepts(&value) {
                return None;
            }
            last = Some(digest);
            header.newest_ms = header.newest_ms.max(value.at_ms);
            Some(value)
        };
        let files: Vec<_> = inputs.iter().map(|(file, _)| &file.deletes).collect();
        let mut writer = self.writer(range);
        match writer.merge(&files, keep).await {
            Ok(()) => writer.finish(header).await,
            Err(MergeError::Output(error)) => Err(error),
            Err(MergeError::Input(index, error)) => {
                Err(unreadable(&files[index].meta().location, error))
            }
        }
    }

    /// Drops the expired deletes in all of a shard's state directories but those named. Earlier sharding
    /// epochs keep theirs until then, for a restore.
    pub async fn expire_others(shard: &Shard, in_use: &[Uuid], since_ms: u64) -> Result<()> {
        for state in shard.all_states().await? {
            if state.is_among(in_use) {
                continue;
            }
            match Self::new(state, &Schema::empty())
                .expire(shard, since_ms)
                .await
            {
                Err(Error::Damaged(problem)) => tracing::warn!("{problem}, but is not in use"),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn expire(mut self, shard: &Shard, since_ms: u64) -> Result<()> {
        self.collect().await?;
        // The table's key may have been another then.
        if let Some(file) = self.current().first() {
            self.width = file.deletes.width;
        }
        let is_void = &|_| false;
        self.tidy(shard, DeleteFilter { since_ms, is_void }).await
    }
}

/// `sizes` are those of the files, newest first.
fn files_to_merge(sizes: &[usize]) -> Range<usize> {
    for start in 0..sizes.len() {
        let (mut end, mut total) = (start + 1, sizes[start]);
        while sizes.get(end).is_some_and(|size| *size <= 2 * total) {
            total += sizes[end];
            end += 1;
        }
        if end - start >= MIN_FILES_PER_MERGE {
            return start..end;
        }
    }
    0..0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_keep_files_few_and_rewrite_each_delete_a_few_times() {
        let (mut sizes, mut written, mut most_files) = (Vec::new(), 0, 0);
        for _ in 0..1000 {
            sizes.insert(0, 1);
            written += 1;
            while let chosen @ Range { start, end: 1.. } = files_to_merge(&sizes) {
                let total = sizes.drain(chosen).sum();
                sizes.insert(start, total);
                written += total;
            }
            most_files = most_files.max(sizes.len());
        }
        assert!(most_files <= 10, "{most_files} files");
        assert!(written <= 10_000, "{written} deletes written");
    }
}
