//! Reads a shard's log onwards from a position.

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use memwal_wal::{Entry, Log, Position};
use tokio_util::task::AbortOnDropHandle;

use crate::Result;

/// Entries that are read ahead are outside the memory budget.
const MAX_AHEAD_IN_REPLAY: usize = 4;
const MAX_AHEAD_IN_FOLLOWING: usize = 16;

/// Gives a log's entries in order. They are read and verified in tasks of their own, while the caller
/// works on earlier ones.
pub struct LogTail {
    log: Log,
    /// The last entry that was given out.
    reached: Position,
    last: Option<Position>,
    reads: FuturesOrdered<AbortOnDropHandle<Result<Option<Entry>>>>,
    window: usize,
}

impl LogTail {
    /// The entries after `after`, up to and including `last`. It is an error if one is missing.
    pub fn between(log: Log, after: Position, last: Position) -> Self {
        Self {
            last: Some(last),
            window: MAX_AHEAD_IN_REPLAY,
            ..Self::to_first_gap(log, after)
        }
    }

    /// The entries after `after`, up to the first empty slot. A log has usually not grown, so this
    /// begins with one read, and reads further ahead with each entry that it finds.
    pub(crate) fn to_first_gap(log: Log, after: Position) -> Self {
        Self {
            log,
            reached: after,
            last: None,
            reads: FuturesOrdered::new(),
            window: 1,
        }
    }

    /// Do not call it again after `None` or an error.
    pub async fn next(&mut self) -> Result<Option<(Position, Entry)>> {
        while self.reads.len() < self.window {
            let position = Position(self.reached.next().0 + self.reads.len() as u64);
            if self.last.is_some_and(|last| position > last) {
                break;
            }
            let (log, must_exist) = (self.log.clone(), self.last.is_some());
            let read = tokio::spawn(async move {
                Ok(match must_exist {
                    true => Some(log.read(position).await?),
                    false => log.try_read(position).await?,
                })
            });
            self.reads.push_back(AbortOnDropHandle::new(read));
        }
        let Some(read) = self.reads.next().await else {
            return Ok(None);
        };
        let Some(entry) = read.map_err(std::io::Error::from)?? else {
            return Ok(None);
        };
        if self.last.is_none() {
            self.window = MAX_AHEAD_IN_FOLLOWING.min(self.window + 1);
        }
        self.reached = self.reached.next();
        Ok(Some((self.reached, entry)))
    }
}
