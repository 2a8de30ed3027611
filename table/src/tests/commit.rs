use std::cell::Cell;

use super::{new_table, open_again};
use crate::commit::Precondition;
use crate::gc::sweeps::{begin_sweep, count_sweeps};
use crate::{Commit, CommitLock, Error, Result, Table, fence_former_owner, retry_on_conflict};

async fn commit_on_known_version(table: &Table, commit: Commit) -> Result<u64> {
    let lock = CommitLock::acquire(table).await;
    Ok(lock.commit(&table.base(), commit).await?.version())
}

#[tokio::test]
async fn a_commit_lands_only_as_the_successor_of_the_version_it_was_planned_on() {
    let one = new_table().await;
    let (other, planned_on) = (open_again(&one).await, one.base().version());
    let first = commit_on_known_version(&other, Commit::empty()).await;
    assert_eq!(first.unwrap(), planned_on + 1);
    let late = commit_on_known_version(&one, Commit::empty()).await;
    assert!(matches!(late, Err(Error::CommitLost)), "{late:?}");
    assert_eq!(one.refresh().await.unwrap().version(), planned_on + 1);
}

#[tokio::test]
async fn a_new_owner_spoils_what_the_former_one_has_planned() {
    let former = new_table().await;
    former.shards()[0].claim(true).await.unwrap();
    let new = open_again(&former).await;
    new.shards()[0].claim(true).await.unwrap();
    fence_former_owner(&new).await.unwrap();
    let planned = commit_on_known_version(&former, Commit::empty()).await;
    assert!(matches!(planned, Err(Error::CommitLost)), "{planned:?}");

    let latest = former.refresh().await.unwrap().version();
    let replanned =
        commit_on_known_version(&former, Commit::empty().requiring(Precondition::OwnsShards)).await;
    assert!(matches!(replanned, Err(Error::Fenced(_))), "{replanned:?}");
    assert_eq!(new.refresh().await.unwrap().version(), latest);
}

#[tokio::test]
async fn files_from_before_a_sweep_cannot_be_committed_on_any_version() {
    let table = new_table().await;
    let noted = count_sweeps(&table).await.unwrap();
    let commit = || Commit::empty().requiring(Precondition::NoSweepSince(noted));
    commit_on_known_version(&table, commit()).await.unwrap();
    begin_sweep(&open_again(&table).await).await.unwrap();
    table.refresh().await.unwrap();
    let swept = commit_on_known_version(&table, commit()).await;
    assert!(matches!(swept, Err(Error::CommitLost)), "{swept:?}");
}

#[tokio::test]
async fn only_a_lost_commit_is_tried_again_and_only_so_often() {
    for (failure, expected) in [(Error::CommitLost, 3), (Error::Closed, 1)] {
        let attempts = Cell::new(0);
        let outcome: Result<()> = retry_on_conflict(3, || async {
            attempts.set(attempts.get() + 1);
            Err(failure.clone())
        })
        .await;
        assert_eq!(outcome.unwrap_err().to_string(), failure.to_string());
        assert_eq!(attempts.get(), expected);
    }
}
