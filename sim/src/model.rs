//! What the table may hold, given what was asked and what was answered. There is no I/O here.
//!
//! Each key has one client, which sends one write at a time. A write with no answer may or may not
//! have happened, so a key's possible histories form a tree. Answers and reads prune it.

use std::collections::BTreeMap;

use crate::Outcome;

pub(crate) type Key = i64;
/// Writes are numbered from 1, in the order of their first sending.
pub(crate) type WriteId = i64;
pub(crate) type Rows = BTreeMap<Key, Row>;

/// Each cell holds the number of the write that set it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Row {
    pub(crate) a: Option<WriteId>,
    pub(crate) b: Option<WriteId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Sets `a` and `b`.
    Upsert,
    /// Sets `a`, and leaves `b` null.
    Record,
    /// Sets `a`, and keeps `b`.
    Patch,
    /// Sets `b`, if there is a row.
    Backfill,
    Delete,
}

#[derive(Clone, Debug)]
pub(crate) struct Write {
    pub(crate) id: WriteId,
    pub(crate) kind: Kind,
    pub(crate) keys: Vec<Key>,
    pub(crate) sequence: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    row: Option<Row>,
    sequence: Option<i64>,
    /// The write that led here, and the index of the state that it met.
    write: WriteId,
    parent: usize,
}

#[derive(Clone, Debug)]
struct History {
    /// The first is that of a key which was never written.
    states: Vec<State>,
    possible: Vec<usize>,
    acknowledged: Vec<WriteId>,
    /// For each read that may be ahead of the server, the states that explain it.
    glimpses: Vec<Vec<usize>>,
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    histories: BTreeMap<Key, History>,
    writes: WriteId,
}

/// For each key, the states that were possible when a read began, and how many it had.
#[derive(Default)]
pub(crate) struct ReadStart(BTreeMap<Key, (Vec<usize>, usize)>);

/// What a read tells of the reads that follow it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Bearing {
    /// None of them shows anything older.
    Binding,
    /// What it saw is never lost, but the server may not know of it yet.
    Durable,
    None,
}

impl State {
    fn after(self, write: &Write, parent: usize) -> Self {
        let (id, old) = (Some(write.id), self.row);
        let row = match write.kind {
            _ if write.sequence < self.sequence => old,
            Kind::Upsert => Some(Row { a: id, b: id }),
            Kind::Record => Some(Row { a: id, b: None }),
            Kind::Patch => Some(Row {
                a: id,
                ..old.unwrap_or_default()
            }),
            Kind::Backfill => old.map(|old| Row { b: id, ..old }),
            Kind::Delete => None,
        };
        Self {
            row,
            sequence: self.sequence.max(write.sequence),
            write: write.id,
            parent,
        }
    }
}

impl Default for History {
    fn default() -> Self {
        Self {
            states: vec![State::default()],
            possible: vec![0],
            acknowledged: Vec::new(),
            glimpses: Vec::new(),
        }
    }
}

impl History {
    /// Keeps the histories that pass through a chosen state. False if there is none.
    fn keep_through(&mut self, is_chosen: impl Fn(usize, &State) -> bool) -> bool {
        let states = &self.states;
        self.possible.retain(|last| {
            let mut lineage = std::iter::successors(Some(*last), |index| {
                (*index > 0).then(|| states[*index].parent)
            });
            lineage.any(|index| is_chosen(index, &states[index]))
        });
        !self.possible.is_empty()
    }

    fn showing(&self, row: Option<Row>) -> impl Iterator<Item = usize> {
        (0..self.states.len()).filter(move |index| self.states[*index].row == row)
    }
}

impl Model {
    /// Call it before the write is first sent.
    pub(crate) fn begin(&mut self, kind: Kind, keys: Vec<Key>, sequence: Option<i64>) -> Write {
        self.writes += 1;
        // No two are equal.
        let sequence = sequence.map(|sequence| sequence * 10_000 + self.writes);
        let write = Write {
            id: self.writes,
            kind,
            keys,
            sequence,
        };
        for key in &write.keys {
            let history = self.histories.entry(*key).or_default();
            for parent in history.possible.clone() {
                history.possible.push(history.states.len());
                history
                    .states
                    .push(history.states[parent].after(&write, parent));
            }
        }
        write
    }

    pub(crate) fn acknowledge(&mut self, write: &Write) -> Outcome {
        for key in &write.keys {
            let history = self.histories.entry(*key).or_default();
            history.acknowledged.push(write.id);
            if !history.keep_through(|_, state| state.write == write.id) {
                return Err(format!(
                    "write {} is acknowledged, but reads of key {key} have shown it lost",
                    write.id
                )
                .into());
            }
        }
        Ok(())
    }

    pub(crate) fn keys(&self) -> Vec<Key> {
        self.histories.keys().copied().collect()
    }

    pub(crate) fn begin_read(&self) -> ReadStart {
        let start = |(key, history): (&Key, &History)| {
            (*key, (history.possible.clone(), history.states.len()))
        };
        ReadStart(self.histories.iter().map(start).collect())
    }

    /// Each of `keys` must show a state that was possible at some time since `start`.
    pub(crate) fn end_read(
        &mut self,
        start: &ReadStart,
        keys: &[Key],
        rows: &Rows,
        bearing: Bearing,
    ) -> Outcome {
        for key in keys
            .iter()
            .chain(rows.keys().filter(|key| !keys.contains(key)))
        {
            let (history, row) = (
                self.histories.entry(*key).or_default(),
                rows.get(key).copied(),
            );
            let was_possible = |index: &usize| {
                start
                    .0
                    .get(key)
                    .is_none_or(|(possible, count)| possible.contains(index) || index >= count)
            };
            let seen: Vec<_> = history.showing(row).filter(was_possible).collect();
            let expected: Vec<_> = history
                .possible
                .iter()
                .map(|index| history.states[*index].row)
                .collect();
            if seen.is_empty()
                || bearing == Bearing::Binding
                    && !history.keep_through(|index, _| seen.contains(&index))
            {
                return Err(format!(
                    "key {key} reads as {row:?}, and should be one of {expected:?}"
                )
                .into());
            }
            if bearing == Bearing::Durable {
                history.glimpses.push(seen);
            }
        }
        Ok(())
    }

    /// Call it once nothing is in doubt any more, and before the last read.
    pub(crate) fn hold_to_glimpses(&mut self) -> Outcome {
        for (key, history) in &mut self.histories {
            for seen in std::mem::take(&mut history.glimpses) {
                if !history.keep_through(|index, _| seen.contains(&index)) {
                    return Err(format!(
                        "key {key} was read as {:?}, which was then lost",
                        history.states[seen[0]].row
                    )
                    .into());
                }
            }
        }
        Ok(())
    }

    /// `keys` share a client and a shard, so `rows` must show them all as of one moment.
    pub(crate) fn check_prefix(&self, keys: &[Key], rows: &Rows) -> Outcome {
        let fits_at = |key: &Key, last: WriteId| {
            let history = &self.histories[key];
            let due = history
                .acknowledged
                .iter()
                .copied()
                .filter(|id| *id <= last)
                .max()
                .unwrap_or(0);
            history
                .showing(rows.get(key).copied())
                .any(|index| (due..=last).contains(&history.states[index].write))
        };
        match (0..=self.writes).any(|last| keys.iter().all(|key| fits_at(key, last))) {
            true => Ok(()),
            false => Err(format!("keys {keys:?} show no prefix of their writes: {rows:?}").into()),
        }
    }
}
