//! Keys and remembered deletes in files, which are written, merged and deleted under their readers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{KEYS, expect, must_write, start};
use crate::Outcome;
use crate::clients::writes::Identity;
use crate::ending::finish;
use crate::model::{Kind, Write};
use crate::shape::Shape;
use crate::world::World;

pub(super) async fn keys_are_found_while_they_move_to_key_files(world: Arc<World>) -> Outcome {
    let shape = Shape {
        spill_bytes: 0,
        ..Shape::default()
    };
    let (clients, server) = start(&world, shape).await?;
    // Each round adds a fragment and a key file, and the fourth makes the files merge.
    for key in &KEYS[..5] {
        let keys = [*key, 100 + key, 200 + key];
        must_write(&clients, &server, Kind::Upsert, &keys).await?;
        expect(clients.sync(&server).await, "a sync succeeds")?;
        sleep(Duration::from_millis(1100)).await;
    }
    for kind in [Kind::Delete, Kind::Patch, Kind::Upsert] {
        must_write(&clients, &server, kind, &KEYS[..4]).await?;
        expect(clients.sync(&server).await, "a sync succeeds")?;
        expect(clients.look_up(&server).await, "a read succeeds")?;
    }
    finish(&clients).await
}

pub(super) async fn a_late_write_meets_a_delete_file_after_a_takeover(
    world: Arc<World>,
) -> Outcome {
    let shape = Shape {
        spill_bytes: 0,
        has_sequence: true,
        ..Shape::default()
    };
    let (clients, first) = start(&world, shape).await?;
    let at = |kind, keys: &[_], sequence| -> Write {
        clients
            .model
            .lock()
            .begin(kind, keys.to_vec(), Some(sequence))
    };
    for key in KEYS {
        let delete = at(Kind::Delete, &[*key], 9);
        let is_done =
            clients.send(&first, &delete, Identity::Anonymous).await && clients.sync(&first).await;
        expect(is_done, "a delete is flushed")?;
    }
    let second = clients.deployment.serve().await?;
    let late = at(Kind::Upsert, KEYS, 1);
    let is_answered = clients.send(&second, &late, Identity::Anonymous).await;
    expect(is_answered, "the late write is answered")?;
    finish(&clients).await
}
