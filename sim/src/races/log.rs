//! Writes whose fate is in doubt.

use std::sync::Arc;
use std::time::Duration;

use super::{KEYS, expect, start};
use crate::Outcome;
use crate::deployment::Shape;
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
    let (deployment, server) = start(&world, append_only()).await?;
    server.process.trap(
        Call::Put,
        "/wal/",
        Fault::LandLate(Duration::from_millis(20)),
    );
    let write = deployment
        .fail_to_write(&server, Kind::Upsert, &[1])
        .await?;
    world.wait(30..31).await;
    deployment.write(&server, Kind::Upsert, &[2]).await?;
    expect(
        deployment
            .send(&server, &write, Identity::IdempotencyKey)
            .await,
        "the repeat succeeds",
    )?;
    deployment.finish().await
}

pub(super) async fn an_entry_is_visible_but_not_synced(world: Arc<World>) -> Outcome {
    let (deployment, server) = start(&world, append_only()).await?;
    server
        .process
        .trap(Call::Put, "/wal/", Fault::Fail(Moment::Unsynced));
    let write = deployment
        .fail_to_write(&server, Kind::Upsert, &[1])
        .await?;
    expect(
        deployment
            .send(&server, &write, Identity::IdempotencyKey)
            .await,
        "the repeat succeeds",
    )?;
    world.lose_all_unsynced();
    deployment.finish().await
}

pub(super) async fn a_patch_follows_a_write_that_is_in_doubt(world: Arc<World>) -> Outcome {
    let (deployment, server) = start(&world, Shape::default()).await?;
    deployment.write(&server, Kind::Upsert, KEYS).await?;
    for moment in [Moment::Before, Moment::Unsynced, Moment::After] {
        server.process.trap(Call::Put, "/wal/", Fault::Fail(moment));
        deployment
            .fail_to_write(&server, Kind::Upsert, KEYS)
            .await?;
        expect(
            deployment
                .scan_offline(&Process::start(&world, "reader"))
                .await,
            "it can be read",
        )?;
        deployment.write(&server, Kind::Patch, KEYS).await?;
    }
    deployment.finish().await
}

pub(super) async fn a_repeat_reaches_the_shards_that_a_crash_left_out(
    world: Arc<World>,
) -> Outcome {
    let (deployment, first) = start(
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
    let write = deployment.fail_to_write(&first, Kind::Upsert, KEYS).await?;
    let second = deployment.serve().await?;
    expect(
        deployment.sync(&second).await
            && deployment
                .send(&second, &write, Identity::IdempotencyKey)
                .await,
        "the repeat succeeds",
    )?;
    deployment.write(&second, Kind::Delete, KEYS).await?;
    expect(
        deployment
            .send(&second, &write, Identity::IdempotencyKey)
            .await,
        "a late repeat succeeds",
    )?;
    deployment.finish().await
}

pub(super) async fn a_reader_elsewhere_cannot_sync_the_log(world: Arc<World>) -> Outcome {
    let (deployment, server) = start(&world, Shape::default()).await?;
    server
        .process
        .trap(Call::Put, "/wal/", Fault::Crash(Moment::Unsynced));
    deployment
        .fail_to_write(&server, Kind::Upsert, KEYS)
        .await?;
    let reader = Process::start(&world, "reader");
    reader.trap(Call::Sync, "/wal", Fault::Fail(Moment::Before));
    expect(!deployment.scan_offline(&reader).await, "the read fails")?;
    world.lose_all_unsynced();
    deployment.finish().await
}

pub(super) async fn a_column_is_added_while_a_reader_elsewhere_begins(
    world: Arc<World>,
) -> Outcome {
    let (deployment, server) = start(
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
        deployment.write(&server, Kind::Upsert, KEYS).await
    };
    let (has_read, written) = tokio::join!(deployment.scan_offline(&reader), write);
    expect(has_read && written.is_ok(), "both succeed")?;
    deployment.finish().await
}

pub(super) async fn a_column_is_added_by_a_commit_that_is_not_synced(world: Arc<World>) -> Outcome {
    let (deployment, server) = start(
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
    let write = deployment.begin(Kind::Upsert, KEYS);
    while !deployment
        .send(&server, &write, Identity::IdempotencyKey)
        .await
    {}
    world.lose_all_unsynced();
    deployment.finish().await
}

pub(super) async fn a_background_task_panics(world: Arc<World>) -> Outcome {
    let deployment = crate::deployment::Deployment::new(&world, Shape::default())?;
    let tasks = [
        (Call::Put, "/wal/"),
        (Call::Put, "/state/"),
        (Call::Put, "_transactions/"),
        (Call::List, "/wal"),
    ];
    for (call, part_of_path) in tasks {
        let server = deployment.serve().await?;
        let table = deployment.open(&server).await?;
        table.optimize().await?;
        let sprung = server.process.trap(call, part_of_path, Fault::Panic);
        deployment
            .send(
                &server,
                &deployment.begin(Kind::Upsert, KEYS),
                Identity::IdempotencyKey,
            )
            .await;
        deployment.sync(&server).await;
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
        deployment
            .fail_to_write(&server, Kind::Upsert, KEYS)
            .await?;
    }
    deployment.serve().await?;
    deployment.finish().await
}
