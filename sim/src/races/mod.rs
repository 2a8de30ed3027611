//! Scripted runs, each of which stops a process at the one moment that matters. The model judges
//! them as it does any run, so a script asserts only what the model cannot know.

mod log;
mod merge;
mod spill;
mod takeover;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::clients::Clients;
use crate::clients::writes::Identity;
use crate::deployment::Server;
use crate::model::{Key, Kind, Write};
use crate::shape::Shape;
use crate::world::World;
use crate::{Outcome, Script};

macro_rules! scripts {
    ($($module:ident::$name:ident,)*) => {
        &[$((stringify!($name), |world| Box::pin($module::$name(world))),)*]
    };
}

pub(crate) const ALL: &[(&str, Script)] = scripts![
    log::an_entry_lands_after_its_failure_was_reported,
    log::an_entry_is_visible_but_not_synced,
    log::a_patch_follows_a_write_that_is_in_doubt,
    log::a_repeat_reaches_the_shards_that_a_crash_left_out,
    log::a_reader_elsewhere_cannot_sync_the_log,
    log::a_column_is_added_while_a_reader_elsewhere_begins,
    log::a_column_is_added_by_a_commit_that_is_not_synced,
    log::a_background_task_panics,
    merge::a_merge_is_overtaken_by_two_others,
    merge::a_merge_is_overtaken_by_a_shorter_one,
    merge::two_mergers_adopt_one_file,
    merge::a_merger_unlists_while_the_writer_publishes,
    merge::a_merger_sees_a_manifest_that_is_not_synced,
    merge::a_server_sees_a_merge_that_is_not_synced,
    merge::a_generation_is_merged_before_its_flush_returns,
    merge::a_reader_elsewhere_is_overtaken_by_a_collection,
    merge::a_backfill_lands_after_its_failure_was_reported,
    spill::keys_are_found_while_they_move_to_key_files,
    spill::a_late_write_meets_a_delete_file_after_a_takeover,
    takeover::a_writer_wakes_after_its_log_was_collected,
    takeover::a_writer_wakes_after_its_table_was_dropped_and_created_again,
    takeover::a_claimant_wakes_before_its_manifest,
    takeover::a_claimant_wakes_before_its_fence,
    takeover::a_claimant_wakes_between_two_shards,
    takeover::a_claimant_wakes_in_its_replay,
    takeover::a_node_wakes_in_its_replay_and_cannot_check_its_claim,
    takeover::an_earlier_server_wins_the_claim_of_a_later_one,
    takeover::a_replaced_server_is_asked_for_a_repeat,
    takeover::a_backfill_wakes_after_a_takeover,
    takeover::a_resharding_wakes_after_a_takeover,
    takeover::a_node_is_fenced_while_it_reshards,
    takeover::a_drop_is_cut_off_by_a_power_loss,
    takeover::a_node_wakes_after_its_table_got_a_key,
    takeover::a_replaced_server_wakes_after_its_table_got_a_key,
];

/// Enough keys to reach each of a few shards.
const KEYS: &[Key] = &[1, 2, 3, 4, 5, 6];

async fn start(world: &Arc<World>, shape: Shape) -> Outcome<(Arc<Clients>, Server)> {
    let clients = Clients::new(world, shape)?;
    let server = clients.deployment.serve().await?;
    Ok((clients, server))
}

fn expect(is_true: bool, claim: &str) -> Outcome {
    is_true
        .then_some(())
        .ok_or_else(|| format!("it is not true that {claim}").into())
}

/// The write must be acknowledged.
async fn must_write(
    clients: &Arc<Clients>,
    server: &Server,
    kind: Kind,
    keys: &[Key],
) -> Outcome<Write> {
    let write = clients.begin(kind, keys);
    expect(
        clients.send(server, &write, Identity::IdempotencyKey).await,
        "a write is acknowledged",
    )
    .map(|()| write)
}

/// The write must fail.
async fn fail_to_write(
    clients: &Arc<Clients>,
    server: &Server,
    kind: Kind,
    keys: &[Key],
) -> Outcome<Write> {
    let write = clients.begin(kind, keys);
    expect(
        !clients.send(server, &write, Identity::IdempotencyKey).await,
        "a write fails",
    )
    .map(|()| write)
}

fn write_meanwhile(
    clients: &Arc<Clients>,
    server: &Server,
    kind: Kind,
    keys: &[Key],
) -> JoinHandle<bool> {
    let (this, server, write) = (clients.clone(), server.clone(), clients.begin(kind, keys));
    tokio::spawn(async move { this.send(&server, &write, Identity::Anonymous).await })
}

/// Writes and merges several times, and collects all that this leaves behind.
async fn churn(clients: &Arc<Clients>, server: &Server) -> Outcome {
    for round in 0..4 {
        must_write(clients, server, Kind::Upsert, &[100 + round]).await?;
        clients.deployment.open(server).await?.optimize().await?;
    }
    Ok(())
}

/// Lets whatever is paused run on for a while.
async fn wake_all(clients: &Clients) {
    clients.world.wake_all();
    sleep(Duration::from_secs(3)).await;
}
