//! Sends writes to a server, and tells the model of their answers.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, RecordBatch};
use arrow::ipc::writer::StreamWriter;
use memwal_decode::{Body, Format};
use memwal_ingest::{Op, Reservation, WriteRequest};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use super::Clients;
use crate::deployment::Server;
use crate::model::{Key, Kind, Write};
use crate::source::write_records;

const LARGE_CELL_BYTES: usize = 300 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Identity {
    /// It must not be sent twice.
    Anonymous,
    IdempotencyKey,
}

/// No other column ever has this value, so cells that end up in the wrong column show.
pub(crate) fn cell_of_c(key: Key) -> i64 {
    -1 - key
}

impl Clients {
    pub(crate) fn begin(&self, kind: Kind, keys: &[Key]) -> Write {
        let sequence = self
            .deployment
            .shape
            .has_sequence
            .then(|| crate::host::elapsed().as_secs() as i64 + self.world.pick(0..8));
        self.model.lock().begin(kind, keys.to_vec(), sequence)
    }

    /// Returns whether the write was acknowledged while its client waited.
    pub(crate) async fn send(
        self: &Arc<Self>,
        server: &Server,
        write: &Write,
        identity: Identity,
    ) -> bool {
        self.world.note(
            &server.process.name,
            format_args!("is sent {write:?}, {identity:?}"),
        );
        let (this, engine, write) = (self.clone(), server.engine.clone(), write.clone());
        let acknowledge = self.acknowledgement(server, vec![write.clone()]);
        self.ask(server, async move {
            let mut request = this.request_of(&write)?;
            request.op = match write.kind {
                Kind::Upsert | Kind::Record => Op::Upsert,
                Kind::Patch => Op::Patch,
                Kind::Backfill => Op::Backfill,
                Kind::Delete => Op::Delete,
            };
            request.idempotency_key =
                (identity == Identity::IdempotencyKey).then(|| write.id.to_string().into());
            engine
                .writes()
                .write(&this.deployment.table, request)
                .await
                .map(|_| acknowledge())
        })
        .await
        .is_some()
    }

    /// Like [`Self::send`], for the records of a partition from `first_offset` on. Each has one key.
    pub(crate) async fn send_records(
        self: &Arc<Self>,
        server: &Server,
        first_offset: usize,
        records: &[Write],
    ) -> bool {
        self.world.note(
            &server.process.name,
            format_args!("is sent records from {first_offset}: {records:?}"),
        );
        let (this, engine, rows) = (self.clone(), server.engine.clone(), self.rows_of(records));
        let acknowledge = self.acknowledgement(server, records.to_vec());
        self.ask(server, async move {
            write_records(&engine, &this.deployment.table, first_offset as i64, &rows?)
                .await
                .map(|()| acknowledge())
        })
        .await
        .is_some()
    }

    /// What to do when writes that are sent now are acknowledged, however late.
    fn acknowledgement(
        self: &Arc<Self>,
        server: &Server,
        writes: Vec<Write>,
    ) -> impl FnOnce() + use<> {
        let (this, name, was_replaced) = (
            self.clone(),
            server.process.name.clone(),
            self.deployment.is_replaced(server),
        );
        move || {
            if was_replaced {
                this.world.require(Err(format!(
                    "{name} acknowledges a write although it was replaced"
                )
                .into()));
            }
            for write in &writes {
                this.world
                    .note(&name, format_args!("acknowledges {}", write.id));
                this.world.count("acknowledged");
                this.world.require(this.model.lock().acknowledge(write));
            }
        }
    }

    pub(crate) fn request_of(&self, write: &Write) -> arrow::error::Result<WriteRequest> {
        let rows = self.rows_of(std::slice::from_ref(write))?;
        let mut stream = StreamWriter::try_new(Vec::new(), &rows.schema())?;
        stream.write(&rows)?;
        let body = Body::new(stream.into_inner()?.into(), Format::Arrow);
        Ok(WriteRequest::new(body, Reservation::default()))
    }

    /// The writes are all of one kind.
    fn rows_of(&self, writes: &[Write]) -> arrow::error::Result<RecordBatch> {
        let rows = || {
            writes
                .iter()
                .flat_map(|write| write.keys.iter().map(move |key| (*key, write)))
        };
        let numbers = |cell: fn(Key, &Write) -> Option<i64>| {
            Arc::new(
                rows()
                    .map(|(key, write)| cell(key, write))
                    .collect::<Int64Array>(),
            ) as ArrayRef
        };
        let pad = |(_, write): (Key, &Write)| {
            (write.id % self.deployment.shape.large_every == 0).then(|| {
                let mut noise = vec![0; LARGE_CELL_BYTES];
                SmallRng::seed_from_u64(write.id as u64).fill_bytes(&mut noise);
                noise
            })
        };
        let mut columns = vec![("id", numbers(|key, _| Some(key)))];
        columns.extend(
            self.deployment
                .shape
                .has_sequence
                .then(|| ("seq", numbers(|_, write| write.sequence))),
        );
        let id = numbers(|_, write| Some(write.id));
        match writes.first().map(|write| write.kind) {
            Some(Kind::Upsert) => columns.extend([
                ("a", id.clone()),
                ("b", id),
                (
                    "pad",
                    Arc::new(rows().map(pad).collect::<BinaryArray>()) as ArrayRef,
                ),
            ]),
            Some(Kind::Record | Kind::Patch) => columns.push(("a", id)),
            Some(Kind::Backfill) => columns.push(("b", id)),
            Some(Kind::Delete) | None => {}
        }
        if self.deployment.shape.changes_columns
            && writes.iter().all(|write| write.kind == Kind::Upsert)
        {
            columns.push(("c", numbers(|key, _| Some(cell_of_c(key)))));
        }
        RecordBatch::try_from_iter(columns)
    }
}
