//! A run in which the seed decides everything: the table, the faults, and what each actor does.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use memwal_ingest::ColumnChange;
use memwal_schema::Definition;

use crate::Outcome;
use crate::deployment::{Deployment, Server, Shape};
use crate::faults::Odds;
use crate::model::{Key, Kind, ReadStart, Write};
use crate::process::{Life, Process};
use crate::reads::{KEYS_PER_CLIENT, MAX_SHARDS};
use crate::source::next_offset;
use crate::world::World;
use crate::writes::Identity;

const CLIENTS: i64 = 3;
const WRITES_PER_CLIENT: i64 = 7;
const KEYS_IN_USE: i64 = 5;
const MAX_SERVERS_BY_CHOICE: usize = 4;
/// Some odds leave no way forward, so the faults end after this long whatever has been done.
const FAULTY_TIME: Duration = Duration::from_secs(40);

pub(crate) async fn run(world: Arc<World>) -> Outcome {
    let is_keyed = world.chance(0.8);
    let has_late_key = is_keyed && world.chance(0.1);
    let shape = Shape {
        shards: if has_late_key {
            1
        } else {
            world.one_of(&[1, 1, 2, MAX_SHARDS])
        },
        nodes: world.chance(0.25).then(|| world.one_of(&[2, 3])),
        is_keyed,
        has_late_key,
        changes_columns: world.chance(0.3),
        has_sequence: is_keyed && !has_late_key && world.chance(0.25),
        has_index: world.chance(0.1),
        has_stable_row_ids: world.chance(0.15),
        declares_b: world.chance(0.7),
        large_every: world.one_of(&[i64::MAX, i64::MAX, 5]),
        freshness: world.one_of(&["1s", "3s", "8s"]),
        gc_grace: Duration::from_millis(world.one_of(&[0, 0, 500, 3000])),
        spill_bytes: world.one_of(&[1 << 20, 1 << 20, 400, 0]),
    };
    let deployment = Deployment::new(&world, shape)?;
    let odds = Odds::draw(&mut *world.random.lock());
    world.note(
        "faults",
        format_args!(
            "{odds:?}, on a {}",
            if world.is_bucket { "bucket" } else { "disk" }
        ),
    );
    *world.odds.lock() = odds;
    for _ in 0..deployment.shape.nodes.unwrap_or(1) {
        deployment.launch()?;
    }
    let work = async {
        create(&deployment).await?;
        if has_late_key {
            give_key(&deployment).await;
        }
        let clients = try_join_all((0..CLIENTS).map(|number| client(&deployment, number)));
        tokio::select! {
                   done = async { tokio::try_join!(clients, source(&deployment)) } => done.map(drop),
                   failed = reader(&deployment) => failed,
                   failed = offline_reader(&deployment) => failed,
                   failed = administrator(&deployment) => failed,
        failed = column_changer(&deployment), if deployment.shape.changes_columns => failed,
               }
    };
    tokio::select! {
        done = work => done?,
        failed = operator(&deployment) => failed?,
    }
    deployment.finish().await
}

/// Any node. Outside a cluster it is usually the newest server, but some clients have not heard of it yet.
fn choose_server(deployment: &Deployment) -> Server {
    let any = deployment.world.one_of(&deployment.servers());
    if (deployment.is_cluster() || deployment.world.chance(0.3)) && any.process.life() != Life::Dead
    {
        any
    } else {
        deployment.newest()
    }
}

async fn create(deployment: &Arc<Deployment>) -> Outcome {
    loop {
        let (server, definition) = (deployment.newest(), deployment.shape.definition()?);
        if define(deployment, &server, definition).await {
            return Ok(());
        }
        deployment.world.wait(50..500).await;
    }
}

/// Gives the table its key while each client appends rows, which it repeats across the switch.
async fn give_key(deployment: &Arc<Deployment>) {
    let world = &deployment.world;
    let first_rows = |client| {
        deployment.begin(
            Kind::Record,
            &[client * KEYS_PER_CLIENT, client * KEYS_PER_CLIENT + 1],
        )
    };
    let writes: Vec<_> = (0..CLIENTS).map(first_rows).collect();
    let append = async |write: &Write| {
        world.wait(0..1000).await;
        while !deployment
            .send(&choose_server(deployment), write, Identity::IdempotencyKey)
            .await
        {
            world.wait(50..500).await;
        }
    };
    let set_key = async {
        loop {
            world.wait(0..1000).await;
            let (this, server, rows) = (
                deployment.clone(),
                choose_server(deployment),
                deployment.request_of(&writes[0]),
            );
            world.note(&server.process.name, "is asked to set the key");
            let engine = server.engine.clone();
            let request = async move {
                engine
                    .writes()
                    .set_key(&this.table, &["id".into()], &rows?)
                    .await
            };
            if deployment.ask(&server, request).await.is_some() {
                return world.count("late keys");
            }
        }
    };
    tokio::join!(join_all(writes.iter().map(append)), set_key);
}

/// Widens `b`, renames `c` to `d`, or drops either. The column may not be there.
async fn change_a_column(deployment: &Arc<Deployment>, server: &Server) {
    let change = |name: Option<&str>, type_name: Option<&str>| {
        Some(ColumnChange {
            name: name.map(Into::into),
            type_name: type_name.map(Into::into),
        })
    };
    let changes = [
        ("b", change(None, Some("int64"))),
        ("c", change(Some("d"), None)),
        ("c", None),
        ("d", None),
    ];
    let (column, change) = deployment.world.one_of(&changes);
    deployment.world.note(
        &server.process.name,
        format_args!("is asked to change `{column}`: {change:?}"),
    );
    let (engine, name) = (server.engine.clone(), deployment.table.clone());
    let request = async move {
        match change {
            Some(change) => engine
                .ddl()
                .change_column(&name, column, &change)
                .await
                .map(drop),
            None => engine.ddl().drop_column(&name, column).await.map(drop),
        }
    };
    if deployment.ask(server, request).await.is_some() {
        deployment.world.count("column changes");
    }
}

async fn define(deployment: &Arc<Deployment>, server: &Server, definition: Definition) -> bool {
    let (engine, name) = (server.engine.clone(), deployment.table.clone());
    deployment
        .ask(server, async move {
            engine.ddl().define(&name, &definition).await.map(drop)
        })
        .await
        .is_some()
}

/// In a table without a key, every write has keys of its own, so that a doubled row shows.
fn choose_keys(deployment: &Deployment, client: i64, turn: i64) -> Vec<Key> {
    let first = client * KEYS_PER_CLIENT
        + if deployment.shape.is_keyed {
            0
        } else {
            turn * KEYS_IN_USE
        };
    let mut keys: Vec<_> = (0..3)
        .map(|_| first + deployment.world.pick(0..KEYS_IN_USE))
        .collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

async fn client(deployment: &Arc<Deployment>, number: i64) -> Outcome {
    let (world, shape, mut repeatable) =
        (&deployment.world, &deployment.shape, Vec::<Write>::new());
    for turn in 0..WRITES_PER_CLIENT {
        world.wait(0..1500).await;
        let kind = match world.pick(0..20) {
            _ if !shape.is_keyed => Kind::Upsert,
            0..4 => Kind::Delete,
            4..8 => Kind::Patch,
            8 if !shape.has_sequence => Kind::Backfill,
            _ => Kind::Upsert,
        };
        let write = deployment.begin(kind, &choose_keys(deployment, number, turn));
        // A forwarded write that got no answer may land after the client's next, which the model lacks.
        if !deployment.is_cluster() && world.chance(0.4) {
            deployment
                .send(&choose_server(deployment), &write, Identity::Anonymous)
                .await;
            continue;
        }
        let send = async |write: &Write| {
            deployment
                .send(&choose_server(deployment), write, Identity::IdempotencyKey)
                .await
        };
        let impatient_repeat = async { world.chance(0.15) && send(&write).await };
        let (first, second) = tokio::join!(send(&write), impatient_repeat);
        while !(first || second || send(&write).await) {
            world.wait(50..500).await;
        }
        repeatable.push(write);
        if world.chance(0.3) {
            send(&world.one_of(&repeatable)).await;
        }
    }
    Ok(())
}

/// Stands for a Kafka consumer, and for a stale one that sends old records again.
async fn source(deployment: &Arc<Deployment>) -> Outcome {
    let (world, mut partition) = (&deployment.world, Vec::new());
    for turn in 0..WRITES_PER_CLIENT {
        world.wait(0..1500).await;
        let acknowledged = partition.len();
        partition.extend(
            choose_keys(deployment, CLIENTS, turn)
                .iter()
                .map(|key| deployment.begin(Kind::Record, &[*key])),
        );
        loop {
            let server = choose_server(deployment);
            let (engine, name) = (server.engine.clone(), deployment.table.clone());
            let offset = deployment
                .ask(&server, async move { next_offset(&engine, &name).await })
                .await;
            if let Some(offset) = offset.map(|offset| offset as usize) {
                if offset > partition.len()
                    || offset < acknowledged && deployment.is_newest(&server)
                {
                    return Err(format!(
                        "{} resumes at offset {offset}, after {acknowledged} records",
                        server.process.name
                    )
                    .into());
                }
                let first = if world.chance(0.3) {
                    world.pick(0..offset as i64 + 1) as usize
                } else {
                    offset
                }
                .min(partition.len() - 1);
                if deployment
                    .send_records(&server, first, &partition[first..])
                    .await
                {
                    break;
                }
            }
            world.wait(50..500).await;
        }
    }
    Ok(())
}

async fn reader(deployment: &Arc<Deployment>) -> Outcome {
    loop {
        deployment.world.wait(0..2000).await;
        match deployment.world.pick(0..4) {
            0 => deployment.check_base(&ReadStart::default()).await?,
            1 | 2 if deployment.shape.is_keyed => {
                deployment.look_up(&choose_server(deployment)).await;
            }
            _ => drop(deployment.scan(&choose_server(deployment)).await),
        }
    }
}

async fn offline_reader(deployment: &Arc<Deployment>) -> Outcome {
    loop {
        let process = Process::start(&deployment.world, "reader");
        while process.life() != Life::Dead {
            deployment.world.wait(0..8000).await;
            tokio::select! {
                _ = deployment.scan_offline(&process) => {}
                () = process.until(Life::Dead) => {}
            }
        }
    }
}

async fn administrator(deployment: &Arc<Deployment>) -> Outcome {
    let world = &deployment.world;
    if world.chance(0.3) {
        deployment.launch_merger();
    }
    loop {
        world.wait(0..7000).await;
        let (this, server) = (deployment.clone(), choose_server(deployment));
        match world.pick(0..6) {
            0 => {
                let definition = Definition {
                    shards: Some(world.one_of(&[1, 2, MAX_SHARDS])),
                    ..Definition::default()
                };
                world.note(
                    &server.process.name,
                    format_args!("is asked for {:?} shards", definition.shards),
                );
                define(deployment, &server, definition).await;
            }
            1..4 => {
                world.note(&server.process.name, "is asked to optimize");
                deployment
                    .ask(&server.clone(), async move {
                        this.open(&server).await?;
                        server.engine.optimize(&this.table).await
                    })
                    .await;
            }
            _ => drop(deployment.sync(&server).await),
        }
    }
}

async fn column_changer(deployment: &Arc<Deployment>) -> Outcome {
    loop {
        deployment.world.wait(0..5000).await;
        change_a_column(deployment, &choose_server(deployment)).await;
    }
}

/// Replaces servers that have stopped, and now and then one that has not. Wakes whatever is paused.
async fn operator(deployment: &Arc<Deployment>) -> Outcome {
    let world = &deployment.world;
    loop {
        world.wait(100..600).await;
        let is_running = |server: &&Server| server.process.life() == Life::Running;
        let running = deployment.servers().iter().filter(is_running).count();
        let odds = match deployment.newest().process.life() {
            _ if deployment.shape.nodes.is_some_and(|nodes| running < nodes) => 0.3,
            _ if deployment.is_cluster() => 0.0,
            Life::Dead => 1.0,
            Life::Paused => 0.7,
            Life::Running if deployment.servers().len() < MAX_SERVERS_BY_CHOICE => 0.02,
            Life::Running => 0.0,
        };
        if world.chance(odds) {
            deployment.launch()?;
        }
        for process in world.processes.lock().iter().filter(|_| world.chance(0.08)) {
            process.set(Life::Running);
        }
        if crate::host::elapsed() > FAULTY_TIME {
            *world.odds.lock() = Odds::default();
        }
    }
}
