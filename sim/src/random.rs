//! A run in which the seed decides everything: the table, the faults, and what each actor does.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use memwal_ingest::ColumnChange;
use memwal_schema::Definition;

use crate::Outcome;
use crate::clients::Clients;
use crate::clients::reads::{KEYS_PER_CLIENT, MAX_SHARDS};
use crate::clients::writes::Identity;
use crate::deployment::Server;
use crate::ending::finish;
use crate::faults::Odds;
use crate::model::{Key, Kind, ReadStart, Write};
use crate::process::{Life, Process};
use crate::shape::Shape;
use crate::source::next_offset;
use crate::world::World;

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
    let clients = Clients::new(&world, shape)?;
    let odds = Odds::draw(&mut *world.random.lock());
    world.note(
        "faults",
        format_args!(
            "{odds:?}, on a {}",
            if world.is_bucket { "bucket" } else { "disk" }
        ),
    );
    *world.odds.lock() = odds;
    for _ in 0..clients.deployment.shape.nodes.unwrap_or(1) {
        clients.deployment.launch()?;
    }
    let work = async {
        create(&clients).await?;
        if has_late_key {
            give_key(&clients).await;
        }
        let writers = try_join_all((0..CLIENTS).map(|number| client(&clients, number)));
        tokio::select! {
            done = async { tokio::try_join!(writers, source(&clients)) } => done.map(drop),
            failed = reader(&clients) => failed,
            failed = offline_reader(&clients) => failed,
            failed = administrator(&clients) => failed,
            failed = column_changer(&clients), if clients.deployment.shape.changes_columns => failed,
        }
    };
    tokio::select! {
        done = work => done?,
        failed = operator(&clients) => failed?,
    }
    finish(&clients).await
}

/// Any node. Outside a cluster it is usually the newest server, but some clients have not heard of it yet.
fn choose_server(clients: &Clients) -> Server {
    let any = clients.world.one_of(&clients.deployment.servers());
    if (clients.deployment.is_cluster() || clients.world.chance(0.3))
        && any.process.life() != Life::Dead
    {
        any
    } else {
        clients.deployment.newest()
    }
}

async fn create(clients: &Arc<Clients>) -> Outcome {
    loop {
        let (server, definition) = (
            clients.deployment.newest(),
            clients.deployment.shape.definition()?,
        );
        if define(clients, &server, definition).await {
            return Ok(());
        }
        clients.world.wait(50..500).await;
    }
}

/// Gives the table its key while each client appends rows, which it repeats across the switch.
async fn give_key(clients: &Arc<Clients>) {
    let world = &clients.world;
    let first_rows = |client| {
        clients.begin(
            Kind::Record,
            &[client * KEYS_PER_CLIENT, client * KEYS_PER_CLIENT + 1],
        )
    };
    let writes: Vec<_> = (0..CLIENTS).map(first_rows).collect();
    let append = async |write: &Write| {
        world.wait(0..1000).await;
        while !clients
            .send(&choose_server(clients), write, Identity::IdempotencyKey)
            .await
        {
            world.wait(50..500).await;
        }
    };
    let set_key = async {
        loop {
            world.wait(0..1000).await;
            let (this, server, rows) = (
                clients.clone(),
                choose_server(clients),
                clients.request_of(&writes[0]),
            );
            world.note(&server.process.name, "is asked to set the key");
            let engine = server.engine.clone();
            let request = async move {
                engine
                    .writes()
                    .creation()
                    .set_key(&this.deployment.table, &["id".into()], &rows?)
                    .await
            };
            if clients.ask(&server, request).await.is_some() {
                return world.count("late keys");
            }
        }
    };
    tokio::join!(join_all(writes.iter().map(append)), set_key);
}

/// Widens `b`, renames `c` to `d`, or drops either. The column may not be there.
async fn change_a_column(clients: &Arc<Clients>, server: &Server) {
    let change = |name: Option<&str>, type_name: Option<&str>| {
        Some(ColumnChange {
            name: name.map(Into::into),
            type_name: type_name.map(Into::into),
            ..ColumnChange::default()
        })
    };
    let changes = [
        ("b", change(None, Some("int64"))),
        ("c", change(Some("d"), None)),
        ("c", None),
        ("d", None),
    ];
    let (column, change) = clients.world.one_of(&changes);
    clients.world.note(
        &server.process.name,
        format_args!("is asked to change `{column}`: {change:?}"),
    );
    let (engine, name) = (server.engine.clone(), clients.deployment.table.clone());
    let request = async move {
        match change {
            Some(change) => engine
                .ddl()
                .change_column(&name, column, &change)
                .await
                .map(drop),
            None => engine
                .ddl()
                .drop_columns(&name, &[column.into()])
                .await
                .map(drop),
        }
    };
    if clients.ask(server, request).await.is_some() {
        clients.world.count("column changes");
    }
}

async fn define(clients: &Arc<Clients>, server: &Server, definition: Definition) -> bool {
    let (engine, name) = (server.engine.clone(), clients.deployment.table.clone());
    clients
        .ask(server, async move {
            engine.ddl().define(&name, &definition).await.map(drop)
        })
        .await
        .is_some()
}

/// In a table without a key, every write has keys of its own, so that a doubled row shows.
fn choose_keys(clients: &Clients, client: i64, turn: i64) -> Vec<Key> {
    let first = client * KEYS_PER_CLIENT
        + if clients.deployment.shape.is_keyed {
            0
        } else {
            turn * KEYS_IN_USE
        };
    let mut keys: Vec<_> = (0..3)
        .map(|_| first + clients.world.pick(0..KEYS_IN_USE))
        .collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

async fn client(clients: &Arc<Clients>, number: i64) -> Outcome {
    let (world, shape, mut repeatable) = (
        &clients.world,
        &clients.deployment.shape,
        Vec::<Write>::new(),
    );
    for turn in 0..WRITES_PER_CLIENT {
        world.wait(0..1500).await;
        let kind = match world.pick(0..20) {
            _ if !shape.is_keyed => Kind::Upsert,
            0..4 => Kind::Delete,
            4..8 => Kind::Patch,
            8 if !shape.has_sequence => Kind::Backfill,
            _ => Kind::Upsert,
        };
        let write = clients.begin(kind, &choose_keys(clients, number, turn));
        // A forwarded write that got no answer may land after the client's next, which the model lacks.
        if !clients.deployment.is_cluster() && world.chance(0.4) {
            clients
                .send(&choose_server(clients), &write, Identity::Anonymous)
                .await;
            continue;
        }
        let send = async |write: &Write| {
            clients
                .send(&choose_server(clients), write, Identity::IdempotencyKey)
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
async fn source(clients: &Arc<Clients>) -> Outcome {
    let (world, mut partition) = (&clients.world, Vec::new());
    for turn in 0..WRITES_PER_CLIENT {
        world.wait(0..1500).await;
        let acknowledged = partition.len();
        partition.extend(
            choose_keys(clients, CLIENTS, turn)
                .iter()
                .map(|key| clients.begin(Kind::Record, &[*key])),
        );
        loop {
            let server = choose_server(clients);
            let (engine, name) = (server.engine.clone(), clients.deployment.table.clone());
            let offset = clients
                .ask(&server, async move { next_offset(&engine, &name).await })
                .await;
            if let Some(offset) = offset.map(|offset| offset as usize) {
                if offset > partition.len()
                    || offset < acknowledged && clients.deployment.is_newest(&server)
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
                if clients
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

async fn reader(clients: &Arc<Clients>) -> Outcome {
    loop {
        clients.world.wait(0..2000).await;
        match clients.world.pick(0..4) {
            0 => clients.check_base(&ReadStart::default()).await?,
            1 | 2 if clients.deployment.shape.is_keyed => {
                clients.look_up(&choose_server(clients)).await;
            }
            _ => drop(clients.scan(&choose_server(clients)).await),
        }
    }
}

async fn offline_reader(clients: &Arc<Clients>) -> Outcome {
    loop {
        let process = Process::start(&clients.world, "reader");
        while process.life() != Life::Dead {
            clients.world.wait(0..8000).await;
            tokio::select! {
                _ = clients.scan_offline(&process) => {}
                () = process.until(Life::Dead) => {}
            }
        }
    }
}

async fn administrator(clients: &Arc<Clients>) -> Outcome {
    let world = &clients.world;
    if world.chance(0.3) {
        clients.deployment.launch_merger();
    }
    loop {
        world.wait(0..7000).await;
        let (this, server) = (clients.clone(), choose_server(clients));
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
                define(clients, &server, definition).await;
            }
            1..4 => {
                world.note(&server.process.name, "is asked to optimize");
                clients
                    .ask(&server.clone(), async move {
                        this.deployment.open(&server).await?;
                        server.engine.optimize(&this.deployment.table).await
                    })
                    .await;
            }
            _ => drop(clients.sync(&server).await),
        }
    }
}

async fn column_changer(clients: &Arc<Clients>) -> Outcome {
    loop {
        clients.world.wait(0..5000).await;
        change_a_column(clients, &choose_server(clients)).await;
    }
}

/// Replaces servers that have stopped, and now and then one that has not. Wakes whatever is paused.
async fn operator(clients: &Arc<Clients>) -> Outcome {
    let world = &clients.world;
    loop {
        world.wait(100..600).await;
        let is_running = |server: &&Server| server.process.life() == Life::Running;
        let running = clients
            .deployment
            .servers()
            .iter()
            .filter(is_running)
            .count();
        let odds = match clients.deployment.newest().process.life() {
            _ if clients
                .deployment
                .shape
                .nodes
                .is_some_and(|nodes| running < nodes) =>
            {
                0.3
            }
            _ if clients.deployment.is_cluster() => 0.0,
            Life::Dead => 1.0,
            Life::Paused => 0.7,
            Life::Running if clients.deployment.servers().len() < MAX_SERVERS_BY_CHOICE => 0.02,
            Life::Running => 0.0,
        };
        if world.chance(odds) {
            clients.deployment.launch()?;
        }
        for process in world.processes.lock().iter().filter(|_| world.chance(0.08)) {
            process.set(Life::Running);
        }
        if crate::host::elapsed() > FAULTY_TIME {
            *world.odds.lock() = Odds::default();
        }
    }
}
