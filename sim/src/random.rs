//! A run in which the seed decides everything: the table, the faults, and what each actor does.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use memwal_schema::Definition;

use crate::Outcome;
use crate::cluster::{Deployment, Server, Shape};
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
    let shape = Shape {
        shards: world.one_of(&[1, 1, 2, MAX_SHARDS]),
        is_keyed,
        has_sequence: is_keyed && world.chance(0.25),
        has_index: world.chance(0.1),
        has_stable_row_ids: world.chance(0.15),
        declares_b: world.chance(0.7),
        large_every: world.one_of(&[i64::MAX, i64::MAX, 5]),
        freshness: world.one_of(&["1s", "3s", "8s"]),
        gc_grace: Duration::from_millis(world.one_of(&[0, 0, 500, 3000])),
    };
    let cluster = Deployment::new(&world, shape)?;
    let odds = Odds::draw(&mut *world.random.lock());
    world.note(
        "faults",
        format_args!(
            "{odds:?}, on a {}",
            if world.is_bucket { "bucket" } else { "disk" }
        ),
    );
    *world.odds.lock() = odds;
    cluster.launch()?;
    let work = async {
        create(&cluster).await?;
        let clients = try_join_all((0..CLIENTS).map(|number| client(&cluster, number)));
        tokio::select! {
            done = async { tokio::try_join!(clients, source(&cluster)) } => done.map(drop),
            failed = reader(&cluster) => failed,
            failed = offline_reader(&cluster) => failed,
            failed = administrator(&cluster) => failed,
        }
    };
    tokio::select! {
        done = work => done?,
        failed = operator(&cluster) => failed?,
    }
    cluster.finish().await
}

/// Usually the newest server. Some clients have not heard of it yet.
fn choose_server(cluster: &Deployment) -> Server {
    let any = cluster.world.one_of(&cluster.servers());
    if cluster.world.chance(0.3) && any.process.life() != Life::Dead {
        any
    } else {
        cluster.newest()
    }
}

async fn create(cluster: &Arc<Deployment>) -> Outcome {
    loop {
        let (server, definition) = (cluster.newest(), cluster.shape.definition()?);
        if define(cluster, &server, definition).await {
            return Ok(());
        }
        cluster.world.wait(50..500).await;
    }
}

async fn define(cluster: &Arc<Deployment>, server: &Server, definition: Definition) -> bool {
    let (engine, name) = (server.engine.clone(), cluster.table.clone());
    cluster
        .ask(server, async move {
            engine.ddl().define(&name, &definition).await.map(drop)
        })
        .await
        .is_some()
}

/// In a table without a key, every write has keys of its own, so that a doubled row shows.
fn choose_keys(cluster: &Deployment, client: i64, turn: i64) -> Vec<Key> {
    let first = client * KEYS_PER_CLIENT
        + if cluster.shape.is_keyed {
            0
        } else {
            turn * KEYS_IN_USE
        };
    let mut keys: Vec<_> = (0..3)
        .map(|_| first + cluster.world.pick(0..KEYS_IN_USE))
        .collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

async fn client(cluster: &Arc<Deployment>, number: i64) -> Outcome {
    let (world, shape, mut repeatable) = (&cluster.world, &cluster.shape, Vec::<Write>::new());
    for turn in 0..WRITES_PER_CLIENT {
        world.wait(0..1500).await;
        let kind = match world.pick(0..20) {
            _ if !shape.is_keyed => Kind::Upsert,
            0..4 => Kind::Delete,
            4..8 => Kind::Patch,
            8 if !shape.has_sequence => Kind::Backfill,
            _ => Kind::Upsert,
        };
        let write = cluster.begin(kind, &choose_keys(cluster, number, turn));
        if world.chance(0.4) {
            cluster
                .send(&choose_server(cluster), &write, Identity::Anonymous)
                .await;
            continue;
        }
        let send = async |write: &Write| {
            cluster
                .send(&choose_server(cluster), write, Identity::IdempotencyKey)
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
async fn source(cluster: &Arc<Deployment>) -> Outcome {
    let (world, mut partition) = (&cluster.world, Vec::new());
    for turn in 0..WRITES_PER_CLIENT {
        world.wait(0..1500).await;
        let acknowledged = partition.len();
        partition.extend(
            choose_keys(cluster, CLIENTS, turn)
                .iter()
                .map(|key| cluster.begin(Kind::Record, &[*key])),
        );
        loop {
            let server = choose_server(cluster);
            let (engine, name) = (server.engine.clone(), cluster.table.clone());
            let offset = cluster
                .ask(&server, async move { next_offset(&engine, &name).await })
                .await;
            if let Some(offset) = offset.map(|offset| offset as usize) {
                if offset > partition.len() || offset < acknowledged && cluster.is_newest(&server) {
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
                if cluster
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

async fn reader(cluster: &Arc<Deployment>) -> Outcome {
    loop {
        cluster.world.wait(0..2000).await;
        match cluster.world.pick(0..4) {
            0 => cluster.check_base(&ReadStart::default()).await?,
            1 | 2 if cluster.shape.is_keyed => drop(cluster.look_up(&choose_server(cluster)).await),
            _ => drop(cluster.scan(&choose_server(cluster)).await),
        }
    }
}

async fn offline_reader(cluster: &Arc<Deployment>) -> Outcome {
    loop {
        let process = Process::start(&cluster.world, "reader");
        while process.life() != Life::Dead {
            cluster.world.wait(0..8000).await;
            tokio::select! {
                _ = cluster.scan_offline(&process) => {}
                () = process.until(Life::Dead) => {}
            }
        }
    }
}

async fn administrator(cluster: &Arc<Deployment>) -> Outcome {
    let world = &cluster.world;
    if world.chance(0.3) {
        cluster.launch_merger();
    }
    loop {
        world.wait(0..7000).await;
        let (this, server) = (cluster.clone(), choose_server(cluster));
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
                define(cluster, &server, definition).await;
            }
            1..4 => {
                world.note(&server.process.name, "is asked to optimize");
                cluster
                    .ask(&server.clone(), async move {
                        Ok(this.open(&server).await?.optimize().await?)
                    })
                    .await;
            }
            _ => drop(cluster.sync(&server).await),
        }
    }
}

/// Replaces servers that have stopped, and now and then one that has not. Wakes whatever is paused.
async fn operator(cluster: &Arc<Deployment>) -> Outcome {
    let world = &cluster.world;
    loop {
        world.wait(100..600).await;
        let odds = match cluster.newest().process.life() {
            Life::Dead => 1.0,
            Life::Paused => 0.7,
            Life::Running if cluster.servers().len() < MAX_SERVERS_BY_CHOICE => 0.02,
            Life::Running => 0.0,
        };
        if world.chance(odds) {
            cluster.launch()?;
        }
        for process in world.processes.lock().iter().filter(|_| world.chance(0.08)) {
            process.set(Life::Running);
        }
        if crate::host::elapsed() > FAULTY_TIME {
            *world.odds.lock() = Odds::default();
        }
    }
}
