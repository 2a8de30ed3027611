use std::sync::Arc;

use lance::dataset::optimize::{CompactionOptions, compact_files};
use memwal_memory::PoolName;
use memwal_memtable::Keys;
use object_store::ObjectMeta;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use roaring::RoaringTreemap;

use super::{append, ids_in, key_column, memory_for_keys, new_table, new_table_with_key};
use crate::{Base, Hit, KeyFileUpkeep, KeyIndex, Probe, Table, delete_addresses};

fn index_with(table: &Table, bytes: usize) -> (Arc<KeyIndex>, KeyFileUpkeep) {
    let index = KeyIndex::new(table, &memory_for_keys(bytes));
    (index.clone(), KeyFileUpkeep::new(index))
}

async fn keep_up(table: &Table, upkeep: &KeyFileUpkeep) {
    let base = table.refresh().await.unwrap();
    upkeep.write_files(&base).await.unwrap();
    upkeep.merge_files(&base, true).await.unwrap();
}

async fn key_files(table: &Table) -> Vec<ObjectMeta> {
    let dir = table.dir().clone().join("_memwal_keys");
    table.storage().list(&dir).await.unwrap()
}

/// Each of these keys with the address of each of its live rows. The index and a scan must agree on them.
async fn find_at(base: &Base, index: &KeyIndex, ids: &[i64], is_past: bool) -> Vec<(i64, u64)> {
    let halves = [&ids[..ids.len() / 2], &ids[ids.len() / 2..]];
    let keys = halves.map(|ids| Keys::new(&[key_column(base, ids)]).unwrap());
    let probes = keys.each_ref().map(Probe::all);
    let hits = match is_past {
        true => index.find_in_past(base, &probes).await.unwrap(),
        false => index.find(base, &probes).await.unwrap().unwrap(),
    };
    let pair = |hit: &Hit| (halves[hit.probe][hit.row as usize], hit.address.into());
    let (mut found, mut scanned): (Vec<_>, _) = (hits.iter().map(pair).collect(), Vec::new());
    for (id, address) in ids_in(base).await {
        let times = ids.iter().filter(|wanted| **wanted == id).count();
        scanned.extend(vec![(id, address.into()); times]);
    }
    found.sort_unstable();
    scanned.sort_unstable();
    assert_eq!(found, scanned);
    found
}

async fn find(table: &Table, index: &KeyIndex, ids: &[i64]) -> Vec<(i64, u64)> {
    find_at(&table.refresh().await.unwrap(), index, ids, false).await
}

#[tokio::test]
async fn the_index_follows_appends_deletes_and_a_restore() {
    for bytes in [1 << 20, 0] {
        let table = new_table().await;
        let (index, upkeep) = index_with(&table, bytes);
        append(&table, &[1, 2, 3], 0).await;
        assert_eq!(find(&table, &index, &[2]).await, [(2, 1)]);
        append(&table, &[2], 0).await;
        assert_eq!(find(&table, &index, &[2]).await, [(2, 1), (2, 1 << 32)]);

        let mut before = table.base().dataset().as_ref().clone();
        let addresses = RoaringTreemap::from([1, 1 << 32]);
        delete_addresses(&table, &table.base(), &addresses)
            .await
            .unwrap();
        keep_up(&table, &upkeep).await;
        assert_eq!(key_files(&table).await.len(), usize::from(bytes == 0));
        assert_eq!(find(&table, &index, &[2, 3]).await, [(3, 2)]);
        before.restore().await.unwrap();
        assert_eq!(find(&table, &index, &[2]).await, [(2, 1), (2, 1 << 32)]);
    }
}

#[tokio::test]
async fn the_index_never_goes_back_to_an_earlier_version() {
    let table = new_table().await;
    let ((index, _), earlier) = (index_with(&table, 1 << 20), table.base());
    append(&table, &[1], 0).await;
    assert_eq!(find(&table, &index, &[1]).await, [(1, 0)]);
    assert!(index.find(&earlier, &[]).await.unwrap().is_none());
}

#[tokio::test]
async fn keys_that_do_not_fit_go_to_files_that_the_next_process_uses() {
    let (table, memory) = (new_table().await, memory_for_keys(50_000));
    let index = KeyIndex::new(&table, &memory);
    append(&table, &Vec::from_iter(0..10_000), 0).await;
    assert_eq!(find(&table, &index, &[7, -1]).await, [(7, 7)]);
    assert_eq!(memory.pool(PoolName::KeyIndexes).used_bytes(), 0);
    keep_up(&table, &KeyFileUpkeep::new(index)).await;

    // Without its data files, only a key file can answer.
    let base = table.base();
    let data = table
        .storage()
        .list(&base.dataset().data_dir())
        .await
        .unwrap();
    let paths = data.into_iter().map(|file| file.location);
    table.storage().delete(paths).await.unwrap();
    let keys = Keys::new(&[key_column(&base, &[9_999, 10_000])]).unwrap();
    let index = KeyIndex::new(&table, &memory);
    let hits = index
        .find(&base, &[Probe::all(&keys)])
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        Vec::from_iter(hits.iter().map(|hit| hit.address.offset)),
        [9_999]
    );
    assert!(memory.pool(PoolName::KeyIndexes).used_bytes() < 2_000);
}

#[tokio::test]
async fn a_key_with_more_rows_than_a_block_holds_has_them_all_found() {
    for key_type in ["int64", "string"] {
        let table = new_table_with_key(key_type).await;
        let (index, upkeep) = index_with(&table, 4_000);
        let ids: Vec<_> = (0..1000)
            .map(|n| if n % 3 == 0 { n } else { 500 })
            .collect();
        append(&table, &ids, 0).await;
        keep_up(&table, &upkeep).await;
        assert_eq!(key_files(&table).await.len(), 1);
        assert_eq!(find(&table, &index, &[498, 500, 501]).await.len(), 668);
    }
}

/// One process keeps the files, and another only reads them. Another program changes the table, and the
/// files are damaged and deleted.
#[tokio::test(start_paused = true)]
async fn lookups_match_a_scan_whatever_happens_to_the_table_and_its_key_files() {
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed);
        let table = new_table_with_key(["int64", "string"][seed as usize % 2]).await;
        let bytes = [2_000, 8_000, 30_000][seed as usize % 3];
        let ((index, upkeep), (reader, _)) = (index_with(&table, bytes), index_with(&table, bytes));
        let mut versions = vec![table.base()];
        for _ in 0..40 {
            change_something(&table, &versions, &mut random).await;
            versions.push(table.refresh().await.unwrap());
            if random.random_bool(0.6) {
                keep_up(&table, &upkeep).await;
                tokio::time::advance(std::time::Duration::from_millis(600)).await;
            }
            let count = *[2, 30, 400].choose(&mut random).unwrap();
            let ids: Vec<_> = (0..count).map(|_| random.random_range(-300..300)).collect();
            find(&table, &index, &ids).await;
            find(&table, &reader, &ids).await;
            find_at(versions.choose(&mut random).unwrap(), &reader, &ids, true).await;
        }
        keep_up(&table, &upkeep).await;
        assert!(key_files(&table).await.len() <= 9, "seed {seed}");

        let all = ids_in(&table.base()).await.into_iter();
        let all = all.map(|(_, address)| u64::from(address)).collect();
        delete_addresses(&table, &table.base(), &all).await.unwrap();
        keep_up(&table, &upkeep).await;
        assert!(key_files(&table).await.is_empty(), "seed {seed}");
    }
}

async fn change_something(table: &Table, versions: &[Arc<Base>], random: &mut StdRng) {
    let (storage, files) = (table.storage(), key_files(table).await);
    let mut dataset = table.base().dataset().as_ref().clone();
    match (random.random_range(0..20), files.choose(random)) {
        (0, _) => {
            let options = CompactionOptions {
                target_rows_per_fragment: 300,
                ..CompactionOptions::default()
            };
            compact_files(&mut dataset, options, None).await.unwrap();
        }
        (1, _) => {
            let mut earlier = versions.choose(random).unwrap().dataset().as_ref().clone();
            earlier.restore().await.unwrap();
        }
        (2..5, _) => {
            let rows = ids_in(&table.base()).await.into_iter();
            let chosen = rows.filter(|_| random.random_bool(0.3));
            let addresses = chosen.map(|(_, address)| u64::from(address)).collect();
            delete_addresses(table, &table.base(), &addresses)
                .await
                .unwrap();
        }
        (5, Some(file)) => storage.delete([file.location.clone()]).await.unwrap(),
        (6..9, Some(file)) => {
            let mut bytes = storage
                .read(&file.location)
                .await
                .unwrap()
                .unwrap()
                .to_vec();
            let at = random.random_range(0..bytes.len());
            match random.random() {
                true => bytes[at] ^= 1 << random.random_range(0..8),
                false => bytes.truncate(at + 1),
            }
            storage.write(&file.location, bytes).await.unwrap();
        }
        _ => {
            let count = random.random_range(1..200);
            let ids: Vec<_> = (0..count).map(|_| random.random_range(-300..300)).collect();
            append(table, &ids, 0).await;
        }
    }
}
