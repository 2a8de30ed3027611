//! How long a shard's acknowledged writes have been waiting for the base table. There is no I/O here.

use std::collections::VecDeque;
use std::time::SystemTime;

use memwal_table::Generation;

/// For each MemTable, oldest first: when it got its first write, and the generation that it became.
#[derive(Debug, Default)]
pub(super) struct Lag(VecDeque<(SystemTime, Option<Generation>)>);

impl Lag {
    /// Takes in a generation that an earlier writer has left unmerged.
    pub(super) fn add_generation(&mut self, first_write: SystemTime, generation: Generation) {
        self.0.push_back((first_write, Some(generation)));
    }

    pub(super) fn begin_memtable(&mut self, first_write: SystemTime) {
        self.0.push_back((first_write, None));
    }

    /// The first write of the MemTable that is flushed next.
    pub(super) fn oldest_unflushed(&self) -> Option<SystemTime> {
        let oldest = self.0.iter().find(|(_, became)| became.is_none());
        oldest.map(|(since, _)| *since)
    }

    /// The oldest MemTable is flushed. One without rows becomes no generation.
    pub(super) fn flushed(&mut self, generation: Option<Generation>, merged: Generation) {
        if let Some(oldest) = self.0.iter().position(|(_, became)| became.is_none()) {
            self.0[oldest].1 = Some(generation.unwrap_or(merged));
        }
        self.0.retain(|(_, became)| is_unmerged(*became, merged));
    }

    pub(super) fn oldest_unmerged(&self, merged: Generation) -> Option<SystemTime> {
        let mut oldest_first = self.0.iter();
        let oldest = oldest_first.find(|(_, became)| is_unmerged(*became, merged));
        oldest.map(|(since, _)| *since)
    }
}

fn is_unmerged(became: Option<Generation>, merged: Generation) -> bool {
    became.is_none_or(|generation| generation > merged)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_oldest_write_moves_on_only_with_the_merges() {
        let (mut lag, start) = (Lag::default(), SystemTime::now());
        let times = [0, 1, 2].map(|seconds| start + Duration::from_secs(seconds));
        times.iter().for_each(|time| lag.begin_memtable(*time));
        lag.flushed(Some(Generation(1)), Generation(0));
        lag.flushed(None, Generation(0));
        assert_eq!(lag.oldest_unmerged(Generation(0)), Some(times[0]));
        assert_eq!(lag.oldest_unmerged(Generation(1)), Some(times[2]));
        lag.flushed(Some(Generation(2)), Generation(1));
        assert_eq!((lag.0.len(), lag.oldest_unmerged(Generation(2))), (1, None));
    }
}
