//! Which fragments to rewrite together. There is no I/O here.

use std::collections::BTreeMap;

use crate::Effort;

pub(super) const MAX_ROWS: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub(super) id: u64,
    pub(super) live_rows: usize,
    pub(super) physical_rows: usize,
    pub(super) file_bytes: u64,
    /// Whether its files have cells that were overwritten, or whose column was dropped.
    pub(super) has_dead_cells: bool,
    /// Which index segments cover it. A segment must cover all of a group or none of it.
    pub(super) coverage: Vec<bool>,
}

struct Policy {
    max_deleted_share: f64,
    keeps_dead_cells: bool,
    /// A group of small fragments is at least this many times its largest member, so a row is
    /// rewritten only as often as its fragment can grow by that factor.
    growth: f64,
    /// Smaller fragments count as this size. Rewriting them is cheaper than keeping their tiers.
    least_bytes: f64,
    max_bytes: f64,
}

impl Policy {
    fn of(effort: Effort, max_bytes: f64) -> Self {
        match effort {
            Effort::Routine => Self {
                max_deleted_share: 0.2,
                keeps_dead_cells: true,
                growth: 3.9,
                least_bytes: (1 << 20) as f64,
                max_bytes,
            },
            Effort::Quiet => Self {
                max_deleted_share: 0.01,
                ..Self::of(Effort::Routine, max_bytes)
            },
            Effort::Thorough => Self {
                max_deleted_share: 0.01,
                growth: 1.9,
                least_bytes: (16 << 20) as f64,
                ..Self::of(Effort::Routine, max_bytes)
            },
            Effort::Purge => Self {
                max_deleted_share: 0.0,
                keeps_dead_cells: false,
                ..Self::of(Effort::Routine, max_bytes)
            },
        }
    }
}

impl Candidate {
    fn live_share(&self) -> f64 {
        self.live_rows as f64 / self.physical_rows.max(1) as f64
    }

    /// 1 for a fragment that is at the limit of rows or of bytes.
    fn fullness(&self, policy: &Policy) -> f64 {
        (self.live_rows as f64 / MAX_ROWS as f64)
            .max(self.file_bytes as f64 * self.live_share() / policy.max_bytes)
    }
}

/// Groups of fragment ids, each ascending. Lance's writer may buffer all of a group with many columns, so
/// `max_bytes` bounds the rows that are joined.
pub(super) fn groups(candidates: &[Candidate], effort: Effort, max_bytes: u64) -> Vec<Vec<u64>> {
    let policy = Policy::of(effort, max_bytes as f64);
    let mut by_coverage: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for candidate in candidates {
        let class = by_coverage.entry(&candidate.coverage).or_default();
        class.push(candidate);
    }
    by_coverage
        .into_values()
        .flat_map(|class| pack(choose(class, &policy), &policy))
        .collect()
}

fn is_dirty(candidate: &Candidate, policy: &Policy) -> bool {
    1.0 - candidate.live_share() > policy.max_deleted_share
        || (candidate.has_dead_cells && !policy.keeps_dead_cells)
}

/// The fragments with too many deleted rows, and as many of the small ones as are worth joining.
fn choose<'a>(class: Vec<&'a Candidate>, policy: &Policy) -> Vec<&'a Candidate> {
    let (mut chosen, mut small): (Vec<_>, Vec<_>) = class
        .into_iter()
        .partition(|candidate| is_dirty(candidate, policy));
    small.retain(|candidate| candidate.fullness(policy) <= 0.5);
    small.sort_by(|one, other| one.fullness(policy).total_cmp(&other.fullness(policy)));

    let size = |candidate: &Candidate| {
        candidate
            .fullness(policy)
            .max(policy.least_bytes / policy.max_bytes)
    };
    let mut total: f64 = chosen.iter().map(|candidate| size(candidate)).sum();
    let mut worthwhile = 0;
    for (index, candidate) in small.iter().enumerate() {
        total += size(candidate);
        if total >= policy.growth * size(candidate) {
            worthwhile = index + 1;
        }
    }
    chosen.extend(&small[..worthwhile]);
    chosen
}

/// Fills groups in the order of ids, which keeps rows of similar age together.
fn pack(mut chosen: Vec<&Candidate>, policy: &Policy) -> Vec<Vec<u64>> {
    chosen.sort_by_key(|candidate| candidate.id);
    let mut groups: Vec<(f64, Vec<&Candidate>)> = Vec::new();
    for candidate in chosen {
        let fits = |fullness: f64| fullness + candidate.fullness(policy) <= 1.0;
        match groups.iter_mut().find(|(fullness, _)| fits(*fullness)) {
            Some((fullness, members)) => {
                *fullness += candidate.fullness(policy);
                members.push(candidate);
            }
            None => groups.push((candidate.fullness(policy), vec![candidate])),
        }
    }
    groups.retain(|(_, members)| members.len() > 1 || is_dirty(members[0], policy));
    groups
        .iter()
        .map(|(_, members)| members.iter().map(|member| member.id).collect())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(candidates: &[Candidate], effort: Effort) -> Vec<Vec<u64>> {
        super::groups(candidates, effort, 256 << 20)
    }

    fn clean(id: u64, rows: usize, row_bytes: u64) -> Candidate {
        Candidate {
            id,
            live_rows: rows,
            physical_rows: rows,
            file_bytes: rows as u64 * row_bytes,
            has_dead_cells: false,
            coverage: Vec::new(),
        }
    }

    /// Appends equal fragments and compacts after each. Returns the rewrites per row, and the table.
    fn append(rounds: u64, rows: usize, row_bytes: u64, effort: Effort) -> (f64, Vec<Candidate>) {
        let (mut table, mut rewritten) = (Vec::new(), 0);
        for round in 0..rounds {
            table.push(clean(round, rows, row_bytes));
            for group in groups(&table, effort) {
                let joined = table
                    .extract_if(.., |member| group.contains(&member.id))
                    .map(|member| member.live_rows)
                    .sum();
                table.push(clean(group[0], joined, row_bytes));
                rewritten += joined;
            }
        }
        (rewritten as f64 / (rounds as f64 * rows as f64), table)
    }

    #[test]
    fn an_appended_row_is_rewritten_a_logarithmic_number_of_times() {
        let (rewrites, table) = append(1000, 10_000, 100, Effort::Routine);
        assert!(rewrites <= 4.0, "{rewrites}");
        assert!(table.len() <= 30, "{}", table.len());
        assert!(table.iter().all(|fragment| fragment.live_rows <= MAX_ROWS));
    }

    #[test]
    fn wide_rows_are_bounded_by_bytes_and_left_alone_once_full() {
        let (rewrites, table) = append(100, 50, 1_000_000, Effort::Thorough);
        assert_eq!(rewrites, 1.5);
        assert!(
            table
                .iter()
                .all(|fragment| fragment.file_bytes <= 256 << 20)
        );
    }

    #[test]
    fn a_fragment_is_rewritten_alone_only_past_its_share_of_deletions() {
        let with_live = |live_rows| {
            [Candidate {
                live_rows,
                ..clean(7, 1_000_000, 100)
            }]
        };
        assert!(groups(&with_live(850_000), Effort::Routine).is_empty());
        assert_eq!(groups(&with_live(750_000), Effort::Routine), [[7]]);
        assert_eq!(groups(&with_live(850_000), Effort::Thorough), [[7]]);
    }

    #[test]
    fn indexed_and_unindexed_fragments_never_share_a_group() {
        let table: Vec<_> = (0..8)
            .map(|id| Candidate {
                coverage: vec![id % 2 == 0],
                ..clean(id, 10, 10)
            })
            .collect();
        assert_eq!(
            groups(&table, Effort::Routine),
            [[1, 3, 5, 7], [0, 2, 4, 6]]
        );
    }
}
