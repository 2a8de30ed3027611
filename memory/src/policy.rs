//! The pools, and how the budget is divided among them.

/// In order of precedence: a pool can take back what a later one has borrowed. Those that cannot
/// give memory back on demand come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolName {
    Deletes,
    SequenceColumns,
    MetadataCache,
    Connections,
    /// The unflushed rows of other nodes.
    LogTails,
    /// The query workers, which are other processes.
    Queries,
    /// What the process holds beyond all charges: its code, gaps in the heap, and what estimates have missed.
    Untracked,
    Patches,
    Flushes,
    Merges,
    /// Sorting keys for key files.
    KeySorts,
    /// Compactions and index builds.
    Maintenance,
    KeyIndexes,
    /// Rows, from the socket until they are flushed.
    Rows,
    IndexCache,
}

/// The budget in the unit of [`Policy`].
pub(crate) const PARTS: usize = 32;

pub(crate) struct Policy {
    pub(crate) name: PoolName,
    pub(crate) label: &'static str,
    pub(crate) share: usize,
    pub(crate) ceiling: usize,
}

#[rustfmt::skip]
pub(crate) const POLICIES: [Policy; 15] = [
    Policy { name: PoolName::Deletes,         label: "deletes",          share: 2, ceiling: 4 },
    Policy { name: PoolName::SequenceColumns, label: "sequence_columns", share: 1, ceiling: 2 },
    Policy { name: PoolName::MetadataCache,   label: "metadata_cache",   share: 1, ceiling: 1 },
    Policy { name: PoolName::Connections,     label: "connections",      share: 2, ceiling: 8 },
    Policy { name: PoolName::LogTails,        label: "log_tails",        share: 2, ceiling: 8 },
    Policy { name: PoolName::Queries,         label: "queries",          share: 4, ceiling: 8 },
    Policy { name: PoolName::Untracked,       label: "untracked",        share: 0, ceiling: 0 },
    Policy { name: PoolName::Patches,         label: "patches",          share: 1, ceiling: 8 },
    Policy { name: PoolName::Flushes,         label: "flushes",          share: 2, ceiling: 8 },
    Policy { name: PoolName::Merges,          label: "merges",           share: 2, ceiling: 8 },
    Policy { name: PoolName::KeySorts,        label: "key_sorts",        share: 1, ceiling: 2 },
    Policy { name: PoolName::Maintenance,     label: "maintenance",      share: 3, ceiling: 16 },
    Policy { name: PoolName::KeyIndexes,      label: "key_indexes",      share: 4, ceiling: 8 },
    Policy { name: PoolName::Rows,            label: "rows",             share: 6, ceiling: 16 },
    Policy { name: PoolName::IndexCache,      label: "index_cache",      share: 1, ceiling: 28 },
];

const _: () = {
    let (mut index, mut shares) = (0, 0);
    while index < POLICIES.len() {
        assert!(POLICIES[index].name as usize == index);
        assert!(POLICIES[index].share <= POLICIES[index].ceiling);
        shares += POLICIES[index].share;
        index += 1;
    }
    assert!(shares == PARTS);
};

impl PoolName {
    /// Its name in the status and in metrics.
    pub fn label(self) -> &'static str {
        POLICIES[self as usize].label
    }
}
