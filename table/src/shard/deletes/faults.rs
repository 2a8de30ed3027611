//! Finds the delete files that are damaged or missing, and gives their deletes up.

use memwal_wal::Position;
use object_store::path::Path;

use super::range::{LogRange, first_gap};
use super::{DeleteFiles, Header, unreadable};
use crate::fsck::repair::Aside;
use crate::{Error, Result};

/// A range of entries whose deletes are lost, and the damaged file that had them, if it is there.
#[derive(Debug)]
pub(crate) struct LostDeletes {
    range: LogRange,
    file: Option<Path>,
}

impl DeleteFiles {
    /// Reads every block. The files must cover the entries up to `through`.
    pub(crate) async fn verify(&self, through: Position) -> Result<Vec<(String, LostDeletes)>> {
        let (mut listed, mut faults) = (self.list().await?, Vec::new());
        listed.sort_by_key(|(range, _)| std::cmp::Reverse(range.through));
        if let Some(range) = first_gap(listed.iter().map(|(range, _)| *range), through) {
            faults.push((self.missing(range), LostDeletes { range, file: None }));
        }
        for (range, meta) in listed {
            let path = meta.location.clone();
            let read = async {
                let (file, mut next_block) = (self.open((range, meta)).await?, 0);
                while let Some(file) = &file
                    && let read = file.deletes.read_on(&mut next_block).await
                    && read.map_err(|error| unreadable(&path, error))?.is_some()
                {}
                Ok(())
            };
            match read.await {
                Err(Error::Damaged(problem)) => {
                    let file = Some(path);
                    faults.push((problem, LostDeletes { range, file }));
                }
                outcome => outcome?,
            }
        }
        Ok(faults)
    }

    /// Puts an empty file in the place of the lost one.
    pub(crate) async fn give_up(&self, lost: &LostDeletes, aside: &Aside<'_>) -> Result<()> {
        match &lost.file {
            // If other files cover its range, nothing is lost. Otherwise the next check finds a gap.
            Some(path) => aside.take(path).await,
            None => self.writer(lost.range).finish(Header::default()).await,
        }
    }

    /// The last entry that any file covers.
    pub(crate) async fn end(&self) -> Result<Position> {
        let listed = self.list().await?.into_iter();
        Ok(listed
            .map(|(range, _)| range.through)
            .max()
            .unwrap_or_default())
    }

    /// Makes no file reach past `position`, since later positions may be used again. One that begins
    /// before it may be the only copy of earlier deletes, so it is kept under a shorter range.
    pub(crate) async fn cut_at(&self, position: Position, aside: &Aside<'_>) -> Result<()> {
        for (LogRange { after, through }, meta) in self.list().await? {
            if through <= position {
                continue;
            }
            if after < position {
                let through = position;
                let name = LogRange { after, through }.new_file_name();
                self.storage
                    .link(&meta.location, &self.dir.clone().join(name))
                    .await?;
            }
            aside.take(&meta.location).await?;
        }
        Ok(())
    }
}
