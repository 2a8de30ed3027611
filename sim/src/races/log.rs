//! Writes whose fate is in doubt.

use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::TableState;

use super::{KEYS, expect, fail_to_write, must_write, start};
use crate::Outcome;
use crate::clients::Clients;
use crate::clients::writes::Identity;
use crate::ending::finish;
use crate::faults::{Call, Fault, Moment};
use crate::model::Kind;
use crate::process::Process;
use crate::shape::Shape;
use crate::world::World;

fn append_only() -> Shape {
    Shape {
        is_keyed: false,
        ..Shape::default()
    }
}

pub(super) async fn an_entry_lands_after_its_failure_was_reported(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, append_only()).await?;
    server.process.trap(
        Call::Put,
        "/wal/",
        Fault::LandLate(Duration::from_millis(20)),
    );
    let write = fail_to_write(&clients, &server, Kind::Upsert, &[1]).await?;
    world.wait(30..31).await;
    must_write(&clients, &server, Kind::Upsert, &[2]).await?;
    expect(
        clients
            .send(&server, &write, Identity::IdempotencyKey)
            .await,
        "the repeat succeeds",
    )?;
    finish(&clients).await
}

pub(super) async fn an_entry_is_visible_but_not_synced(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, append_only()).await?;
    server
        .process
        .trap(Call::Put, "/wal/", Fault::Fail(Moment::Unsynced));
    let write = fail_to_write(&clients, &server, Kind::Upsert, &[1]).await?;
    expect(
        clients
            .send(&server, &write, Identity::IdempotencyKey)
            .await,
        "the repeat succeeds",
    )?;
    world.lose_all_unsynced();
    finish(&clients).await
}

pub(super) async fn a_patch_follows_a_write_that_is_in_doubt(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    must_write(&clients, &server, Kind::Upsert, KEYS).await?;
    for moment in [Moment::Before, Moment::Unsynced, Moment::After] {
        server.process.trap(Call::Put, "/wal/", Fault::Fail(moment));
        fail_to_write(&clients, &server, Kind::Upsert, KEYS).await?;
        expect(
            clients
                .scan_offline(&Process::start(&world, "reader"))
                .await,
            "it can be read",
        )?;
        must_write(&clients, &server, Kind::Patch, KEYS).await?;
    }
    finish(&clients).await
}

pub(super) async fn a_repeat_reaches_the_shards_that_a_crash_left_out(
    world: Arc<World>,
) -> Outcome {
    let (clients, first) = start(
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
    let write = fail_to_write(&clients, &first, Kind::Upsert, KEYS).await?;
    let second = clients.deployment.serve().await?;
    expect(
        clients.sync(&second).await
            && clients
                .send(&second, &write, Identity::IdempotencyKey)
                .await,
        "the repeat succeeds",
    )?;
    must_write(&clients, &second, Kind::Delete, KEYS).await?;
    expect(
        clients
            .send(&second, &write, Identity::IdempotencyKey)
            .await,
        "a late repeat succeeds",
    )?;
    finish(&clients).await
}

pub(super) async fn a_reader_elsewhere_cannot_sync_the_log(world: Arc<World>) -> Outcome {
    let (clients, server) = start(&world, Shape::default()).await?;
    server
        .process
        .trap(Call::Put, "/wal/", Fault::Crash(Moment::Unsynced));
    fail_to_write(&clients, &server, Kind::Upsert, KEYS).await?;
    let reader = Process::start(&world, "reader");
    reader.trap(Call::Sync, "/wal", Fault::Fail(Moment::Before));
    expect(!clients.scan_offline(&reader).await, "the read fails")?;
    world.lose_all_unsynced();
    finish(&clients).await
}

pub(super) async fn a_column_is_added_while_a_reader_elsewhere_begins(
    world: Arc<World>,
) -> Outcome {
    let (clients, server) = start(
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
        must_write(&clients, &server, Kind::Upsert, KEYS).await
    };
    let (has_read, written) = tokio::join!(clients.scan_offline(&reader), write);
    expect(has_read && written.is_ok(), "both succeed")?;
    finish(&clients).await
}

pub(super) async fn a_column_is_added_by_a_commit_that_is_not_synced(world: Arc<World>) -> Outcome {
    let (clients, server) = start(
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
    let write = clients.begin(Kind::Upsert, KEYS);
    while !clients
        .send(&server, &write, Identity::IdempotencyKey)
        .await
    {}
    world.lose_all_unsynced();
    finish(&clients).await
}

pub(super) async fn a_background_task_panics(world: Arc<World>) -> Outcome {
    let clients = Clients::new(&world, Shape::default())?;
    let tasks = [
        (Call::Put, "/wal/"),
        (Call::Put, "/state/"),
        (Call::Put, "_transactions/"),
        (Call::List, "/wal"),
    ];
    for (call, part_of_path) in tasks {
        let server = clients.deployment.serve().await?;
        let table = clients.deployment.open(&server).await?;
        table.optimize().await?;
        let sprung = server.process.trap(call, part_of_path, Fault::Panic);
        clients
            .send(
                &server,
                &clients.begin(Kind::Upsert, KEYS),
                Identity::IdempotencyKey,
            )
            .await;
        clients.sync(&server).await;
        sprung.await?;
        table.table().stopped().await;
        let status = table.status();
        expect(
            status.state == TableState::Stopped
                && status
                    .last_error
                    .is_some_and(|error| error.contains("crashed")),
            "the status says so",
        )?;
        fail_to_write(&clients, &server, Kind::Upsert, KEYS).await?;
    }
    clients.deployment.serve().await?;
    finish(&clients).await
}
