//! Writes whose fate is in doubt.

use std::sync::Arc;
use std::time::Duration;

use super::{KEYS, expect, start};
use crate::Outcome;
use crate::cluster::Shape;
use crate::faults::{Call, Fault, Moment};
use crate::model::Kind;
use crate::process::Process;
use crate::world::World;
use crate::writes::Identity;

fn append_only() -> Shape {
    Shape {
        is_keyed: false,
        ..Shape::default()
    }
}

pub(super) async fn an_entry_lands_after_its_failure_was_reported(world: Arc<World>) -> Outcome {
    let (cluster, server) = start(&world, append_only()).await?;
    server.process.trap(
        Call::Put,
        "/wal/",
        Fault::LandLate(Duration::from_millis(20)),
    );
    let write = cluster.fail_to_write(&server, Kind::Upsert, &[1]).await?;
    world.wait(30..31).await;
    cluster.write(&server, Kind::Upsert, &[2]).await?;
    expect(
        cluster
            .send(&server, &write, Identity::IdempotencyKey)
            .await,
        "the repeat succeeds",
    )?;
    cluster.finish().await
}

pub(super) async fn an_entry_is_visible_but_not_synced(world: Arc<World>) -> Outcome {
    let (cluster, server) = start(&world, append_only()).await?;
    server
        .process
        .trap(Call::Put, "/wal/", Fault::Fail(Moment::Unsynced));
    let write = cluster.fail_to_write(&server, Kind::Upsert, &[1]).await?;
    expect(
        cluster
            .send(&server, &write, Identity::IdempotencyKey)
            .await,
        "the repeat succeeds",
    )?;
    world.lose_all_unsynced();
    cluster.finish().await
}

pub(super) async fn a_patch_follows_a_write_that_is_in_doubt(world: Arc<World>) -> Outcome {
    let (cluster, server) = start(&world, Shape::default()).await?;
    cluster.write(&server, Kind::Upsert, KEYS).await?;
    for moment in [Moment::Before, Moment::Unsynced, Moment::After] {
        server.process.trap(Call::Put, "/wal/", Fault::Fail(moment));
        cluster.fail_to_write(&server, Kind::Upsert, KEYS).await?;
        expect(
            cluster
                .scan_offline(&Process::start(&world, "reader"))
                .await,
            "it can be read",
        )?;
        cluster.write(&server, Kind::Patch, KEYS).await?;
    }
    cluster.finish().await
}

pub(super) async fn a_repeat_reaches_the_shards_that_a_crash_left_out(
    world: Arc<World>,
) -> Outcome {
    let (cluster, first) = start(
        &world,
        Shape {
            shards: 3,
            ..Shape::default()
        },
    )
    .await?;
    first
        .process
        .trap(Call::Put, "/wal/", Fault::Crash(Moment::After));
    let write = cluster.fail_to_write(&first, Kind::Upsert, KEYS).await?;
    let second = cluster.serve().await?;
    expect(
        cluster.sync(&second).await
            && cluster
                .send(&second, &write, Identity::IdempotencyKey)
                .await,
        "the repeat succeeds",
    )?;
    cluster.write(&second, Kind::Delete, KEYS).await?;
    expect(
        cluster
            .send(&second, &write, Identity::IdempotencyKey)
            .await,
        "a late repeat succeeds",
    )?;
    cluster.finish().await
}

pub(super) async fn a_reader_elsewhere_cannot_sync_the_log(world: Arc<World>) -> Outcome {
    let (cluster, server) = start(&world, Shape::default()).await?;
    server
        .process
        .trap(Call::Put, "/wal/", Fault::Crash(Moment::Unsynced));
    cluster.fail_to_write(&server, Kind::Upsert, KEYS).await?;
    let reader = Process::start(&world, "reader");
    reader.trap(Call::Sync, "/wal", Fault::Fail(Moment::Before));
    expect(!cluster.scan_offline(&reader).await, "the read fails")?;
    world.lose_all_unsynced();
    cluster.finish().await
}

pub(super) async fn a_column_is_added_while_a_reader_elsewhere_begins(
    world: Arc<World>,
) -> Outcome {
    let (cluster, server) = start(
        &world,
        Shape {
            declares_b: false,
            ..Shape::default()
        },
    )
    .await?;
    let reader = Process::start(&world, "reader");
    let has_columns = reader.trap(Call::List, "/wal", Fault::Slow(Duration::from_secs(1)));
    let write = async {
        has_columns.await?;
        cluster.write(&server, Kind::Upsert, KEYS).await
    };
    let (has_read, written) = tokio::join!(cluster.scan_offline(&reader), write);
    expect(has_read && written.is_ok(), "both succeed")?;
    cluster.finish().await
}

pub(super) async fn a_column_is_added_by_a_commit_that_is_not_synced(world: Arc<World>) -> Outcome {
    let (cluster, server) = start(
        &world,
        Shape {
            declares_b: false,
            ..Shape::default()
        },
    )
    .await?;
    server
        .process
        .trap(Call::Put, "_versions/", Fault::Fail(Moment::Unsynced));
    let write = cluster.begin(Kind::Upsert, KEYS);
    while !cluster
        .send(&server, &write, Identity::IdempotencyKey)
        .await
    {}
    world.lose_all_unsynced();
    cluster.finish().await
}

pub(super) async fn a_background_task_panics(world: Arc<World>) -> Outcome {
    let cluster = crate::cluster::Deployment::new(&world, Shape::default())?;
    let tasks = [
        (Call::Put, "/wal/"),
        (Call::Put, "/state/"),
        (Call::Put, "_transactions/"),
        (Call::List, "/wal"),
    ];
    for (call, part_of_path) in tasks {
        let server = cluster.serve().await?;
        let table = cluster.open(&server).await?;
        table.optimize().await?;
        let sprung = server.process.trap(call, part_of_path, Fault::Panic);
        cluster
            .send(
                &server,
                &cluster.begin(Kind::Upsert, KEYS),
                Identity::IdempotencyKey,
            )
            .await;
        cluster.sync(&server).await;
        sprung.await?;
        table.table().stopped().await;
        let status = table.status();
        expect(
            status.state == "stopped"
                && status
                    .last_error
                    .is_some_and(|error| error.contains("crashed")),
            "the status says so",
        )?;
        cluster.fail_to_write(&server, Kind::Upsert, KEYS).await?;
    }
    cluster.serve().await?;
    cluster.finish().await
}
