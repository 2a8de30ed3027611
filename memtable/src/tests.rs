use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int32Array, RecordBatch, StringArray, UInt8Array};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

fn ints(values: impl IntoIterator<Item = i32>) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(values))
}

fn texts(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}

#[test]
fn only_the_last_row_of_each_key_stays_unmasked() {
    for seed in 0..30 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut memtable = MemTable::default();
        let mut last_offsets = HashMap::new();
        for _ in 0..20 {
            let rows = random.random_range(0..30);
            let ids: Vec<i32> = (0..rows).map(|_| random.random_range(-50..50)).collect();
            last_offsets.extend(ids.iter().copied().zip(memtable.rows() as u32..));
            let columns = match seed % 3 {
                0 => vec![ints(ids)],
                1 => vec![texts(ids.iter().map(i32::to_string))],
                _ => vec![
                    ints(ids.iter().map(|id| id / 10)),
                    texts(ids.iter().map(|id| (id % 10).to_string())),
                ],
            };
            let batch = RecordBatch::try_from_iter([("id", columns[0].clone())]).unwrap();
            memtable.insert(batch, Some(Keys::new(&columns).unwrap()));
        }
        let mut expected: roaring::RoaringBitmap = (0..memtable.rows() as u32).collect();
        expected -= last_offsets
            .into_values()
            .collect::<roaring::RoaringBitmap>();
        assert_eq!(memtable.snapshot().superseded, expected, "seed {seed}");
    }
}

#[test]
fn tuples_follow_the_specification() {
    let flags = Arc::new(BooleanArray::from(vec![true]));
    let small = Arc::new(UInt8Array::from(vec![7]));
    let tuples = Keys::tuples(&[ints([-1]), texts(["a\0b"]), flags, small]).unwrap();
    let expected = [
        &b"\x01\x7f\xff\xff\xff\xff\xff\xff\xff"[..],
        b"\x01a\x00\xffb\x00\x00",
        b"\x01\x01",
        b"\x01\0\0\0\0\0\0\0\x07",
    ];
    assert_eq!(tuples.value(0), expected.concat());
}

#[test]
fn tuples_that_concatenate_alike_are_different_keys() {
    let keys = Keys::new(&[texts(["ab", "a"]), texts(["c", "bc"])]).unwrap();
    assert_ne!(keys.get(0), keys.get(1));
}

#[test]
fn a_key_map_finds_all_duplicates_and_forgets_removed_runs() {
    let mut map = KeyMap::default();
    let runs = [[1, 1], [1, 2]].map(|ids| map.add_run(Keys::new(&[ints(ids)]).unwrap()));
    for run in runs {
        map.insert_all(run, 0..2);
    }
    assert_eq!(map.find(Key::Word(1)).count(), 3);

    map.remove_run(runs[0], 0..2);
    let found: Vec<_> = map.find(Key::Word(1)).collect();
    let run = runs[1];
    assert_eq!(found, [RowRef { run, row: 0 }]);
}

#[test]
fn a_key_map_agrees_with_a_model_through_growth_duplicates_and_removals() {
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        // With few distinct keys, hundreds of rows overflow from one bucket.
        let distinct: u64 = [2, 50, 100_000][seed as usize % 3];
        let (mut map, mut model) = (KeyMap::default(), Vec::<(u64, RowRef)>::new());
        for _ in 0..8 {
            let values: Vec<u64> = (0..random.random_range(0..300))
                .map(|_| random.random_range(0..distinct))
                .collect();
            let keys =
                Keys::new(&[Arc::new(arrow::array::UInt64Array::from(values.clone()))]).unwrap();
            let run = map.add_run(keys.clone());
            map.insert_all(run, 0..keys.rows());
            model.extend(
                values
                    .iter()
                    .zip(0..)
                    .map(|(value, row)| (*value, RowRef { run, row })),
            );

            let victim = model
                .get(random.random_range(0..=model.len()))
                .map_or(run, |(_, at)| at.run);
            let removed: Vec<_> = model
                .extract_if(.., |(_, at)| at.run == victim && random.random())
                .collect();
            map.remove_all(victim, removed.iter().map(|(_, at)| at.row));

            let mut found = Vec::new();
            map.find_all(&keys, 0..keys.rows().min(70), |row, at| {
                found.push((row, at.run.index(), at.row))
            });
            found.sort_unstable();
            let hits = |(value, row)| {
                model
                    .iter()
                    .filter(move |(key, _)| key == value)
                    .map(move |(_, at)| (row, at.run.index(), at.row))
            };
            assert_eq!(
                found,
                values.iter().zip(0..70).flat_map(hits).collect::<Vec<_>>(),
                "seed {seed}"
            );
        }
    }
}
