//! Merges that meet other merges, flushes, readers and backfills.

use std::sync::Arc;
use std::time::Duration;

use super::{KEYS, churn, expect, fail_to_write, must_write, start, wake_all};
use crate::Outcome;
use crate::clients::Clients;
use crate::deployment::Server;
use crate::ending::finish;
use crate::faults::{Call, Fault, Moment};
use crate::model::Kind;
use crate::process::{Life, Process};
use crate::shape::Shape;
use crate::world::World;

/// Returns once a spare merger has stopped at `trap`, in its merge of a new write.
async fn stop_a_merger(clients: &Arc<Clients>, server: &Server, trap: &'static str) -> Outcome {
    let merger = clients.deployment.launch_merger();
    let stopped = merger.trap(Call::Put, trap, Fault::Pause(Moment::Before));
    server
        .process
        .trap(Call::Get, "_gen_", Fault::Slow(Duration::from_secs(2)));
    must_write(clients, server, Kind::Upsert, KEYS).await?;
    let (is_synced, stopped) = tokio::join!(clients.sync(server), stopped);
    stopped?;
    expect(is_synced, "the server merges meanwhile")
}

pub(super) async fn a_merge_is_overtaken_by_two_others(world: Arc<World>) -> Outcome {
    let (clients, server) = start(
        &world,
        Shape {
            gc_grace: Duration::from_secs(10),
            ..Shape::default()
        },
    )
    .await?;
    stop_a_merger(&clients, &server, "/data/").await?;
    must_write(&clients, &server, Kind::Patch, &KEYS[..3]).await?;
    expect(clients.sync(&server).await, "the server merges again")?;
    wake_all(&clients).await;
    finish(&clients).await
}

/// One merge takes the first generation. The other takes both, and knows nothing of it.
pub(super) async fn a_merge_is_overtaken_by_a_shorter_one(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    let delay = |process: &Process, seconds| {
        process.trap(
            Call::Put,
            "t.lance/data/",
            Fault::Slow(Duration::from_secs(seconds)),
        )
    };
    let has_planned = delay(&server.process, 2);
    delay(&server.process, 5);
    must_write(&clients, &server, Kind::Upsert, KEYS).await?;
    let second_merge = async {
        has_planned.await?;
        must_write(&clients, &server, Kind::Upsert, KEYS).await?;
        let spare = async {
            world.wait(500..501).await;
            delay(&clients.deployment.launch_merger(), 3);
        };
        Outcome::Ok(tokio::join!(clients.sync(&server), spare).0)
    };
    let (first, second) = tokio::join!(clients.sync(&server), second_merge);
    expect(first && second?, "both syncs succeed")?;
    finish(&clients).await
}

pub(super) async fn two_mergers_adopt_one_file(world: Arc<World>) -> Outcome {
    let (clients, server) = start(
        &world,
        Shape {
            large_every: 1,
            ..Shape::default()
        },
    )
    .await?;
    stop_a_merger(&clients, &server, "_versions/").await?;
    wake_all(&clients).await;
    finish(&clients).await
}

pub(super) async fn a_merger_unlists_while_the_writer_publishes(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    stop_a_merger(&clients, &server, ".binpb").await?;
    churn(&clients, &server).await?;
    wake_all(&clients).await;
    churn(&clients, &server).await?;
    finish(&clients).await
}

pub(super) async fn a_merger_sees_a_manifest_that_is_not_synced(world: Arc<World>) -> Outcome {
    let (clients, server) = start(
        &world,
        Shape {
            is_keyed: false,
            ..Shape::default()
        },
    )
    .await?;
    must_write(&clients, &server, Kind::Upsert, KEYS).await?;
    server
        .process
        .trap(Call::Put, ".binpb", Fault::Crash(Moment::Unsynced));
    expect(!clients.sync(&server).await, "the flush is cut off")?;
    clients
        .deployment
        .launch_merger()
        .trap(Call::Put, "_versions/", Fault::Crash(Moment::After))
        .await?;
    world.lose_all_unsynced();
    finish(&clients).await
}

pub(super) async fn a_server_sees_a_merge_that_is_not_synced(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    server
        .process
        .trap(Call::Get, "_gen_", Fault::Slow(Duration::from_secs(2)));
    clients.deployment.launch_merger().trap(
        Call::Put,
        "_versions/",
        Fault::Crash(Moment::Unsynced),
    );
    must_write(&clients, &server, Kind::Upsert, KEYS).await?;
    expect(clients.sync(&server).await, "it syncs")?;
    world.lose_all_unsynced();
    finish(&clients).await
}

pub(super) async fn a_generation_is_merged_before_its_flush_returns(world: Arc<World>) -> Outcome {
    let (clients, server) = start(
        &world,
        Shape {
            is_keyed: false,
            shards: 2,
            ..Shape::default()
        },
    )
    .await?;
    // A read looks at the first shard's manifest anyway, so it takes a second shard.
    for key in KEYS {
        must_write(&clients, &server, Kind::Upsert, &[*key]).await?;
    }
    // Left awake, the server's own merger would read the manifests.
    world.wait(1000..1001).await;
    for _ in 0..2 {
        server.process.trap(
            Call::Put,
            "version_hint",
            Fault::Slow(Duration::from_secs(2)),
        );
    }
    clients.deployment.launch_merger();
    let read = async {
        world.wait(1000..1001).await;
        clients.scan(&server).await
    };
    let (is_synced, has_read) = tokio::join!(clients.sync(&server), read);
    expect(is_synced && has_read, "the server answers")?;
    finish(&clients).await
}

pub(super) async fn a_reader_elsewhere_is_overtaken_by_a_collection(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    for (call, part_of_path) in [
        (Call::Get, ".binpb"),
        (Call::List, "/wal"),
        (Call::Get, "/wal/"),
        (Call::List, "_gen_"),
    ] {
        must_write(&clients, &server, Kind::Upsert, KEYS).await?;
        // That write stays in a generation, and the next in the log.
        let held = server.process.trap(
            Call::Put,
            "_transactions/",
            Fault::Slow(Duration::from_secs(2)),
        );
        let reader = Process::start(&world, "reader");
        let stopped = reader.trap(call, part_of_path, Fault::Pause(Moment::Before));
        let read = async {
            held.await?;
            must_write(&clients, &server, Kind::Patch, KEYS).await?;
            Outcome::Ok(clients.scan_offline(&reader).await)
        };
        let overtake = async {
            stopped.await?;
            churn(&clients, &server)
                .await
                .map(|()| reader.set(Life::Running))
        };
        let (_, has_read, overtaken) = tokio::join!(clients.sync(&server), read, overtake);
        overtaken?;
        expect(
            has_read? || part_of_path == "_gen_",
            "the reader starts over",
        )?;
    }
    finish(&clients).await
}

pub(super) async fn a_backfill_lands_after_its_failure_was_reported(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    must_write(&clients, &server, Kind::Upsert, KEYS).await?;
    clients.deployment.open(&server).await?.optimize().await?;
    server.process.trap(
        Call::Put,
        "_versions/",
        Fault::LandLate(Duration::from_secs(5)),
    );
    fail_to_write(&clients, &server, Kind::Backfill, KEYS).await?;
    must_write(&clients, &server, Kind::Upsert, &[100]).await?;
    world.wait(5000..5001).await;
    let table = clients.deployment.open(&server).await?;
    expect(
        table.table().refresh().await?.last_backfill() == 0,
        "no backfill lands after a later write",
    )?;
    expect(
        clients
            .scan_offline(&Process::start(&world, "reader"))
            .await,
        "it can be read",
    )?;
    must_write(&clients, &server, Kind::Patch, KEYS).await?;
    finish(&clients).await
}
