//! How every run ends: the faults stop, the table must heal, and then it must outlast a power cut.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use memwal_table::{CommitLock, Generation, Table, TableFile, fsck, gc};
use tokio::time::sleep;

use crate::Outcome;
use crate::clients::Clients;
use crate::clients::writes::Identity;
use crate::deployment::Server;
use crate::faults::Odds;
use crate::model::Kind;
use crate::process::Life;

/// Longer than any call is held up.
const SETTLING: Duration = Duration::from_secs(4);
const ATTEMPTS_TO_HEAL: usize = 10;
const LANCE_GRACE: Duration = Duration::from_secs(8 * 24 * 3600);
const SPARE_KEY: i64 = 999_999;
const MAX_FENCE_BYTES: u64 = 512;

pub(crate) async fn finish(clients: &Arc<Clients>) -> Outcome {
    if clients
        .world
        .processes
        .lock()
        .iter()
        .any(|process| process.has_unsprung_trap())
    {
        return Err("the script never reached one of its traps".into());
    }
    *clients.world.odds.lock() = Odds::default();
    clients.world.note("all", "the faults end");
    for _ in 0..2 {
        clients.world.wake_all();
        sleep(SETTLING / 2).await;
    }
    check_healing(clients).await?;
    clients.world.lose_all_unsynced();
    clients.deployment.end_cluster();
    let server = clients.deployment.serve().await?;
    clients.model.lock().hold_to_glimpses()?;
    if !(clients.scan(&server).await && clients.sync(&server).await) {
        return Err("the table does not work after the last restart".into());
    }
    check_garbage(clients, &server).await?;
    match fsck::check(&clients.observer(), &clients.deployment.table)
        .await?
        .first()
    {
        Some(fault) => Err(format!("a check finds that {}", fault.problem()).into()),
        None => Ok(()),
    }
}

/// Unless it is dead, the server that started last must serve with no restart. Outside a cluster, no other may.
async fn check_healing(clients: &Arc<Clients>) -> Outcome {
    let (write, newest) = (
        clients.begin(Kind::Record, &[SPARE_KEY]),
        clients.deployment.newest(),
    );
    if newest.process.life() == Life::Dead {
        return Ok(());
    }
    for _ in 0..ATTEMPTS_TO_HEAL {
        if clients
            .send(&newest, &write, Identity::IdempotencyKey)
            .await
            && clients.sync(&newest).await
        {
            for server in clients.deployment.servers().iter().filter(|server| {
                !clients.deployment.is_cluster() && !clients.deployment.is_newest(server)
            }) {
                if clients.send(server, &write, Identity::IdempotencyKey).await
                    || clients.scan(server).await
                {
                    return Err(format!("{} still answers", server.process.name).into());
                }
            }
            return Ok(());
        }
        sleep(SETTLING).await;
    }
    Err("the newest server does not heal once the faults have ended".into())
}

async fn check_garbage(clients: &Clients, server: &Server) -> Outcome {
    let live = clients.deployment.open(server).await?;
    for _ in 0..2 {
        live.optimize().await?;
        sleep(clients.deployment.shape.gc_grace * 2 + Duration::from_millis(1100)).await;
    }
    live.optimize().await?;
    let table = Table::peek(&clients.observer(), &clients.deployment.table)
        .await?
        .ok_or("the table is gone")?;
    let base = table.base();
    let needed = TableFile::of_version(base.dataset().manifest(), base.index_metadata());
    if let Some(file) = gc::marked_files(&table, 0)
        .await?
        .difference(&needed)
        .next()
    {
        return Err(format!("{file:?} is never collected").into());
    }
    // A job that wrote a file after its claim was settled leaves it to Lance's own rule.
    crate::host::skip(LANCE_GRACE);
    CommitLock::acquire(live.table()).await.fence().await?;
    sleep(clients.deployment.shape.gc_grace).await;
    live.optimize().await?;
    let data: HashSet<_> = base
        .dataset()
        .fragments()
        .iter()
        .flat_map(|fragment| &fragment.files)
        .map(|file| file.path.as_str())
        .collect();
    let mut garbage = table.storage().list(&base.dataset().data_dir()).await?;
    garbage.retain(|file| {
        !file
            .location
            .filename()
            .is_some_and(|name| data.contains(name))
    });
    // Each key file that is needed answers for at least one fragment.
    let key_files = table.dir().clone().join("_memwal_keys");
    let key_files = table.storage().list(&key_files).await?;
    garbage.extend(key_files.into_iter().skip(base.fragments()));
    for shard in table.shards() {
        let is_garbage = |file: &object_store::ObjectMeta| {
            let path = file.location.as_ref();
            let generation = path
                .split_once("_gen_")
                .and_then(|(_, rest)| rest.split('/').next()?.parse().ok());
            path.contains("/wal/") && file.size > MAX_FENCE_BYTES
                || generation
                    .is_some_and(|number| Generation(number) < shard.manifest().next_generation())
        };
        garbage.extend(
            table
                .storage()
                .list(shard.dir())
                .await?
                .into_iter()
                .filter(is_garbage),
        );
    }
    garbage.first().map_or(Ok(()), |file| {
        Err(format!("{} is never collected", file.location).into())
    })
}
