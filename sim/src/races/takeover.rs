//! Servers that are paused, and wake after another has taken their place.

use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::TableState;
use memwal_schema::Definition;
use tokio::time::sleep;

use super::{KEYS, churn, expect, fail_to_write, must_write, start, wake_all, write_meanwhile};
use crate::Outcome;
use crate::clients::Clients;
use crate::clients::writes::Identity;
use crate::deployment::Server;
use crate::ending::finish;
use crate::faults::{Call, Fault, Moment};
use crate::model::{Kind, Model};
use crate::process::Life;
use crate::shape::Shape;
use crate::world::World;

const PAUSE: Fault = Fault::Pause(Moment::Before);

pub(super) async fn a_writer_wakes_after_its_log_was_collected(world: Arc<World>) -> Outcome {
    let (clients, old) = start(&world, Shape::default()).await?;
    let stopped = old.process.trap(Call::Put, "/wal/", PAUSE);
    write_meanwhile(&clients, &old, Kind::Upsert, KEYS);
    stopped.await?;
    churn(&clients, &clients.deployment.serve().await?).await?;
    wake_all(&clients).await;
    finish(&clients).await
}

pub(super) async fn a_writer_wakes_after_its_table_was_dropped_and_created_again(
    world: Arc<World>,
) -> Outcome {
    let (clients, old) = start(&world, Shape::default()).await?;
    must_write(&clients, &old, Kind::Upsert, KEYS).await?;
    let stopped = old.process.trap(Call::Put, "/wal/", PAUSE);
    write_meanwhile(&clients, &old, Kind::Upsert, KEYS);
    stopped.await?;
    let new = clients.deployment.serve().await?;
    new.engine
        .ddl()
        .drop_table(&clients.deployment.table)
        .await?;
    *clients.model.lock() = Model::default();
    new.engine
        .ddl()
        .define(
            &clients.deployment.table,
            &clients.deployment.shape.definition()?,
        )
        .await?;
    churn(&clients, &new).await?;
    wake_all(&clients).await;
    finish(&clients).await
}

/// The claimant stops at the last of `traps`. The server that overtakes it must not be disturbed.
async fn overtake_a_claimant(
    world: Arc<World>,
    shards: u32,
    traps: &[(Call, &'static str, Fault)],
) -> Outcome {
    let (clients, first) = start(
        &world,
        Shape {
            shards,
            ..Shape::default()
        },
    )
    .await?;
    must_write(&clients, &first, Kind::Upsert, KEYS).await?;
    let claimant = clients.deployment.launch()?;
    let traps: Vec<_> = traps
        .iter()
        .map(|(call, part, fault)| claimant.process.trap(*call, part, *fault))
        .collect();
    futures::future::try_join_all(traps).await?;
    let last = clients.deployment.serve().await?;
    churn(&clients, &last).await?;
    wake_all(&clients).await;
    fail_to_write(&clients, &claimant, Kind::Upsert, KEYS).await?;
    must_write(&clients, &last, Kind::Upsert, KEYS).await?;
    finish(&clients).await
}

pub(super) async fn a_claimant_wakes_before_its_manifest(world: Arc<World>) -> Outcome {
    overtake_a_claimant(world, 1, &[(Call::Put, ".binpb", PAUSE)]).await
}

pub(super) async fn a_claimant_wakes_before_its_fence(world: Arc<World>) -> Outcome {
    overtake_a_claimant(world, 1, &[(Call::Put, "/wal/", PAUSE)]).await
}

pub(super) async fn a_claimant_wakes_between_two_shards(world: Arc<World>) -> Outcome {
    let slow = Fault::Slow(std::time::Duration::from_millis(200));
    overtake_a_claimant(
        world,
        2,
        &[(Call::Put, ".binpb", slow), (Call::Put, "/wal/", PAUSE)],
    )
    .await
}

pub(super) async fn a_claimant_wakes_in_its_replay(world: Arc<World>) -> Outcome {
    overtake_a_claimant(world, 1, &[(Call::Get, "/wal/", PAUSE)]).await
}

pub(super) async fn a_node_wakes_in_its_replay_and_cannot_check_its_claim(
    world: Arc<World>,
) -> Outcome {
    let shape = Shape {
        nodes: Some(2),
        ..Shape::default()
    };
    let (clients, first) = start(&world, shape).await?;
    must_write(&clients, &first, Kind::Upsert, KEYS).await?;
    first.process.set(Life::Dead);
    sleep(Duration::from_secs(3)).await;
    let claimant = clients.deployment.launch()?;
    claimant.process.trap(Call::Get, "/wal/", PAUSE).await?;
    sleep(Duration::from_secs(3)).await;
    churn(&clients, &clients.deployment.serve().await?).await?;
    let _failed = claimant
        .process
        .trap(Call::List, "/manifest", Fault::Fail(Moment::Before));
    write_meanwhile(&clients, &claimant, Kind::Upsert, KEYS);
    wake_all(&clients).await;
    must_write(&clients, &claimant, Kind::Upsert, KEYS).await?;
    finish(&clients).await
}

pub(super) async fn an_earlier_server_wins_the_claim_of_a_later_one(world: Arc<World>) -> Outcome {
    let (clients, first) = start(&world, Shape::default()).await?;
    must_write(&clients, &first, Kind::Upsert, KEYS).await?;
    let paused_before_its_claim = async || -> Outcome<Server> {
        sleep(Duration::from_millis(1)).await;
        let server = clients.deployment.launch()?;
        server.process.trap(Call::Put, ".binpb", PAUSE).await?;
        Ok(server)
    };
    let earlier = paused_before_its_claim().await?;
    let later = paused_before_its_claim().await?;
    for server in [&earlier, &later] {
        server.process.set(Life::Running);
        server.engine.catalog().recover().await?;
    }
    let slot = later.engine.catalog().slot(&clients.deployment.table);
    expect(
        matches!(slot, Some(Ok(_))),
        "the later server has the table once it is ready",
    )?;
    fail_to_write(&clients, &earlier, Kind::Upsert, KEYS).await?;
    finish(&clients).await
}

pub(super) async fn a_replaced_server_is_asked_for_a_repeat(world: Arc<World>) -> Outcome {
    let (clients, old) = start(&world, Shape::default()).await?;
    let write = must_write(&clients, &old, Kind::Upsert, KEYS).await?;
    clients.deployment.serve().await?;
    expect(
        clients.deployment.open(&old).await?.status().state == TableState::Running,
        "the old server has not noticed yet",
    )?;
    expect(
        !clients.send(&old, &write, Identity::IdempotencyKey).await,
        "the repeat fails",
    )?;
    finish(&clients).await
}

pub(super) async fn a_backfill_wakes_after_a_takeover(world: Arc<World>) -> Outcome {
    let (clients, old) = start(
        &world,
        Shape {
            gc_grace: std::time::Duration::from_secs(10),
            ..Shape::default()
        },
    )
    .await?;
    must_write(&clients, &old, Kind::Upsert, KEYS).await?;
    clients.deployment.open(&old).await?.optimize().await?;
    let stopped = old.process.trap(Call::Put, "_versions/", PAUSE);
    write_meanwhile(&clients, &old, Kind::Backfill, KEYS);
    stopped.await?;
    must_write(
        &clients,
        &clients.deployment.serve().await?,
        Kind::Patch,
        KEYS,
    )
    .await?;
    wake_all(&clients).await;
    finish(&clients).await
}

pub(super) async fn a_resharding_wakes_after_a_takeover(world: Arc<World>) -> Outcome {
    let (clients, old) = start(&world, Shape::default()).await?;
    let stopped = old.process.trap(Call::Put, "_versions/", PAUSE);
    let (name, mut definition) = (clients.deployment.table.clone(), Definition::default());
    definition.shards = Some(2);
    tokio::spawn(async move { old.engine.ddl().define(&name, &definition).await.is_ok() });
    stopped.await?;
    must_write(
        &clients,
        &clients.deployment.serve().await?,
        Kind::Upsert,
        KEYS,
    )
    .await?;
    wake_all(&clients).await;
    finish(&clients).await
}

pub(super) async fn a_node_is_fenced_while_it_reshards(world: Arc<World>) -> Outcome {
    let shape = Shape {
        nodes: Some(2),
        ..Shape::default()
    };
    let (clients, node) = start(&world, shape).await?;
    let stopped = node.process.trap(Call::Put, "_versions/", PAUSE);
    let (name, mut definition) = (clients.deployment.table.clone(), Definition::default());
    definition.shards = Some(2);
    let engine = node.engine.clone();
    let resharding =
        tokio::spawn(async move { engine.ddl().define(&name, &definition).await.is_ok() });
    stopped.await?;
    sleep(Duration::from_secs(3)).await;
    must_write(
        &clients,
        &clients.deployment.serve().await?,
        Kind::Upsert,
        KEYS,
    )
    .await?;
    wake_all(&clients).await;
    expect(!resharding.await?, "the resharding fails")?;
    sleep(Duration::from_secs(3)).await;
    must_write(&clients, &node, Kind::Upsert, KEYS).await?;
    finish(&clients).await
}

pub(super) async fn a_drop_is_cut_off_by_a_power_loss(world: Arc<World>) -> Outcome {
    let clients = Clients::new(
        &world,
        Shape {
            shards: 2,
            ..Shape::default()
        },
    )?;
    let steps = [
        (Call::Put, "_dropping"),
        (Call::Put, ".binpb"),
        (Call::Put, "/wal/"),
        (Call::Delete, "/wal/"),
        (Call::Delete, "_versions/"),
        (Call::Delete, "_dropping"),
    ];
    for (call, part_of_path) in steps {
        let server = clients.deployment.serve().await?;
        expect(clients.scan(&server).await, "the table is there, and empty")?;
        must_write(&clients, &server, Kind::Upsert, KEYS).await?;
        let sprung = server
            .process
            .trap(call, part_of_path, Fault::PowerLoss(Moment::After));
        let name = clients.deployment.table.clone();
        tokio::spawn(async move { server.engine.ddl().drop_table(&name).await });
        sprung.await?;
        *clients.model.lock() = Model::default();
    }
    finish(&clients).await
}

pub(super) async fn a_node_wakes_after_its_table_got_a_key(world: Arc<World>) -> Outcome {
    let shape = Shape {
        nodes: Some(2),
        has_late_key: true,
        ..Shape::default()
    };
    let (clients, other) = start(&world, shape).await?;
    let rows = must_write(&clients, &other, Kind::Record, KEYS).await?;
    let paused = clients.deployment.serve().await?;
    sleep(Duration::from_secs(3)).await;
    paused.process.set(Life::Paused);
    sleep(Duration::from_secs(5)).await;
    let request = clients.request_of(&rows)?;
    other
        .engine
        .writes()
        .creation()
        .set_key(&clients.deployment.table, &["id".into()], &request)
        .await?;
    paused.process.set(Life::Running);
    let delete = clients.begin(Kind::Delete, KEYS);
    expect(
        clients.send(&paused, &delete, Identity::Anonymous).await,
        "the node takes a delete",
    )?;
    finish(&clients).await
}

pub(super) async fn a_replaced_server_wakes_after_its_table_got_a_key(
    world: Arc<World>,
) -> Outcome {
    let shape = Shape {
        has_late_key: true,
        ..Shape::default()
    };
    let (clients, paused) = start(&world, shape).await?;
    let rows = must_write(&clients, &paused, Kind::Record, KEYS).await?;
    paused.process.set(Life::Paused);
    let (other, request) = (
        clients.deployment.serve().await?,
        clients.request_of(&rows)?,
    );
    let writes = other.engine.writes().creation();
    writes
        .set_key(&clients.deployment.table, &["id".into()], &request)
        .await?;
    paused.process.set(Life::Running);
    // It must answer that it was replaced, which a client retries, and not that the request is invalid.
    fail_to_write(&clients, &paused, Kind::Delete, KEYS).await?;
    finish(&clients).await
}
