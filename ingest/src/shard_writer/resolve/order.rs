//! Finds the stale rows of a group, and links each row to the previous one of its key. There is no I/O here.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use arrow::error::ArrowError;
use hashbrown::HashMap;
use memwal_memtable::Keys;

/// A sequence value as an integer with the same ordering. `None` is below every other.
pub type Sequence = Option<i128>;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Order {
    pub(crate) is_stale: Vec<bool>,
    /// For each row, the one before it with its key, of those that are not stale.
    pub(super) previous: Vec<Option<u32>>,
    /// The deletes that are to be remembered, by row.
    pub(crate) deletes: Vec<(u32, i128)>,
}

struct KeyState {
    last: Option<u32>,
    of_row: Sequence,
    of_delete: Sequence,
}

impl KeyState {
    /// Takes in a row that is not stale. Returns the sequence to remember for it, if it is a delete.
    fn apply(&mut self, row: u32, sequence: Sequence, is_delete: bool) -> Sequence {
        self.last = Some(row);
        if !is_delete {
            self.of_row = sequence.or(self.of_row);
            return None;
        }
        // A delete without a sequence resets a remembered delete to the minimum, so that it makes no row stale.
        let of_delete = sequence.or(self.of_delete.and(Some(i128::MIN)));
        (self.of_row, self.of_delete) = (None, of_delete);
        of_delete
    }
}

/// For each row, the next one with its key.
fn next_rows(keys: &Keys) -> Vec<Option<u32>> {
    let mut next = vec![None; keys.rows() as usize];
    for (row, previous) in (0..).zip(keys.previous_rows()) {
        if let Some(previous) = previous {
            next[previous as usize] = Some(row);
        }
    }
    next
}

impl Order {
    /// A row is stale if its sequence is below that of its key's row, or of its key's last delete. On a
    /// tie the later wins, and one without a sequence always does.
    pub(super) fn new(
        keys: &Keys,
        is_delete: &[bool],
        offered: &[Sequence],
        stored: &[Sequence],
        remembered: &[Sequence],
    ) -> Self {
        let mut order = Self::default();
        // Most keys come once, so a state is stored only until its key's next row.
        let (next_rows, mut passed_on) = (next_rows(keys), HashMap::new());
        for ((row, sequence), next) in (0..).zip(offered).zip(next_rows) {
            let mut state = passed_on.remove(&row).unwrap_or_else(|| KeyState {
                last: None,
                of_row: stored[row as usize],
                of_delete: remembered.get(row as usize).copied().flatten(),
            });
            let is_stale = sequence.is_some() && *sequence < state.of_row.max(state.of_delete);
            order.is_stale.push(is_stale);
            order.previous.push(state.last);
            if !is_stale
                && let Some(sequence) = state.apply(row, *sequence, is_delete[row as usize])
            {
                order.deletes.push((row, sequence));
            }
            if let Some(next) = next {
                passed_on.insert(next, state);
            }
        }
        order
    }

    /// The last row of each key that is not stale, ascending.
    pub(super) fn last_rows(&self) -> Vec<usize> {
        let mut is_last: Vec<_> = self.is_stale.iter().map(|is_stale| !is_stale).collect();
        for (previous, is_stale) in self.previous.iter().zip(&self.is_stale) {
            if !*is_stale && let Some(row) = previous {
                is_last[*row as usize] = false;
            }
        }
        (0..is_last.len()).filter(|row| is_last[*row]).collect()
    }
}

/// Remembered deletes store these numbers, so they must never change.
pub fn sequences(cells: &ArrayRef) -> Result<Vec<Sequence>, ArrowError> {
    let of_float = |float: f64| {
        let size = i128::from(float.abs().to_bits());
        if float.is_nan() {
            i128::MIN
        } else if float < 0.0 {
            -size
        } else {
            size
        }
    };
    Ok(match cells.data_type() {
        DataType::UInt64 => cells
            .as_primitive::<UInt64Type>()
            .iter()
            .map(|cell| cell.map(i128::from))
            .collect(),
        DataType::Decimal128(..) => cells.as_primitive::<Decimal128Type>().iter().collect(),
        float if float.is_floating() => cast(cells, &DataType::Float64)?
            .as_primitive::<Float64Type>()
            .iter()
            .map(|cell| cell.map(of_float))
            .collect(),
        _ => cast(cells, &DataType::Int64)?
            .as_primitive::<Int64Type>()
            .iter()
            .map(|cell| cell.map(i128::from))
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float32Array, Int64Array};

    use super::*;

    fn put(sequence: i128) -> (Sequence, bool) {
        (Some(sequence), false)
    }

    fn delete(sequence: i128) -> (Sequence, bool) {
        (Some(sequence), true)
    }

    /// Rows of one key, each a sequence and whether it is a delete.
    fn order(stored: Sequence, remembered: Sequence, rows: &[(Sequence, bool)]) -> Order {
        let keys = Keys::new(&[Arc::new(Int64Array::from(vec![7; rows.len()]))]).unwrap();
        let (offered, is_delete): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
        let stored = vec![stored; rows.len()];
        Order::new(
            &keys,
            &is_delete,
            &offered,
            &stored,
            &vec![remembered; rows.len()],
        )
    }

    #[test]
    fn a_lower_sequence_is_stale_and_a_tie_goes_to_the_later() {
        let found = order(Some(5), None, &[put(4), put(5), put(7), delete(6)]);
        assert_eq!(found.is_stale, [true, false, false, true]);
        assert_eq!((found.last_rows(), found.deletes), (vec![2], vec![]));
    }

    #[test]
    fn a_delete_outlasts_a_row_without_a_sequence() {
        let found = order(None, Some(3), &[put(2), delete(9), (None, false), put(8)]);
        assert_eq!(found.is_stale, [true, false, false, true]);
        assert_eq!(found.deletes, [(1, 9)]);
    }

    #[test]
    fn a_delete_without_a_sequence_wins_and_leaves_nothing_to_compare_with() {
        let first = order(Some(5), None, &[(None, true), put(1)]);
        assert_eq!(first.is_stale, [false, false]);
        let after_another = order(Some(20), Some(10), &[(None, true), put(5)]);
        assert_eq!(after_another.is_stale, [false, false]);
        assert_eq!(after_another.deletes, [(0, i128::MIN)]);
    }

    #[test]
    fn floats_keep_their_order() {
        let floats = vec![f32::NAN, f32::NEG_INFINITY, -1.5, -0.0, 0.0, 1e-40, 2.0];
        let floats: ArrayRef = Arc::new(Float32Array::from(floats));
        let numbers = sequences(&floats).unwrap();
        assert!(numbers.is_sorted() && numbers[3] == numbers[4] && numbers[4] < numbers[5]);
    }
}
