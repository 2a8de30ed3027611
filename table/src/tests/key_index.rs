use memwal_memtable::Keys;
use roaring::RoaringTreemap;

use super::{append, integers, new_table};
use crate::{
    KeyIndexAt, KeyIndexMemory, RowAddress, SharedKeyIndex, Table, delete_addresses, scan_keys,
};

/// The fragment and the offset of each live row with this key. The index and a scan must agree on them.
async fn find(table: &Table, index: &SharedKeyIndex, id: i64) -> Vec<(u64, u32)> {
    let base = table.refresh().await.unwrap();
    let keys = Keys::new(&[integers(&[id])]).unwrap();
    let KeyIndexAt::Ready(index) = index.at(&base).await.unwrap() else {
        panic!("the index is not ready");
    };
    let pair = |address: RowAddress| (address.fragment, address.offset);
    let (mut indexed, mut scanned): (Vec<_>, _) =
        (index.find(keys.get(0)).map(pair).collect(), Vec::new());
    scan_keys(&base, |key, address| {
        if key == keys.get(0) {
            scanned.push(pair(address));
        }
    })
    .await
    .unwrap();
    indexed.sort_unstable();
    assert_eq!(indexed, scanned);
    indexed
}

#[tokio::test]
async fn the_index_follows_appends_deletes_and_a_restore() {
    let table = new_table().await;
    let index = SharedKeyIndex::new(KeyIndexMemory::new(1 << 20));
    append(&table, &[1, 2, 3], 0).await;
    assert_eq!(find(&table, &index, 2).await, [(0, 1)]);
    append(&table, &[2], 0).await;
    assert_eq!(find(&table, &index, 2).await, [(0, 1), (1, 0)]);

    let mut before = table.base().dataset().as_ref().clone();
    let addresses = RoaringTreemap::from([1, 1 << 32]);
    delete_addresses(&table, &addresses).await.unwrap();
    assert_eq!(find(&table, &index, 2).await, []);
    assert_eq!(find(&table, &index, 3).await, [(0, 2)]);
    before.restore().await.unwrap();
    assert_eq!(find(&table, &index, 2).await, [(0, 1), (1, 0)]);
}

#[tokio::test]
async fn the_index_never_goes_back_to_an_earlier_version() {
    let table = new_table().await;
    let index = SharedKeyIndex::new(KeyIndexMemory::new(1 << 20));
    let earlier = table.base();
    append(&table, &[1], 0).await;
    assert_eq!(find(&table, &index, 1).await, [(0, 0)]);
    let found = index.at(&earlier).await.unwrap();
    assert!(matches!(found, KeyIndexAt::Later));
}

#[tokio::test]
async fn keys_that_do_not_fit_take_no_memory() {
    let (table, memory) = (new_table().await, KeyIndexMemory::new(1000));
    let index = SharedKeyIndex::new(memory.clone());
    append(&table, &Vec::from_iter(0..1000), 0).await;
    let found = index.at(&table.base()).await.unwrap();
    assert!(matches!(found, KeyIndexAt::TooLarge));
    assert_eq!(memory.used_bytes(), 0);
}
