//! The step of a group that gives each row its embedded vectors: the stored ones if its texts have not
//! changed, and otherwise nulls for the embedding job to fill.

use arrow::array::{RecordBatch, new_null_array};
use memwal_table::snapshot::known_vectors;
use memwal_table::{Base, EmbeddedColumn, Result, conform};

use super::WriterContext;

/// `batches` hold whole rows, or only deletes.
pub(super) async fn follow_texts(
    shared: &WriterContext,
    base: &Base,
    batches: &mut [RecordBatch],
) -> Result<()> {
    let (layout, columns) = (base.layout(), EmbeddedColumn::all(base));
    if columns.is_empty() || batches.is_empty() {
        return Ok(());
    }
    let reader = &shared.reader;
    if shared.is_maintained_elsewhere {
        // That process may just have stored vectors.
        shared.table.refresh_if_stale().await?;
    }
    for batch in batches {
        let rows = layout.to_stored_or_slim(batch)?;
        let mut cells = rows.columns().to_vec();
        for column in &columns {
            let position = |name: &str| rows.schema_ref().index_of(name).ok();
            let Some((text, vector)) = position(column.text.name()).zip(position(column.name()))
            else {
                continue;
            };
            cells[vector] = match layout.is_keyed() {
                true => {
                    known_vectors(reader, column, &conform(&rows, layout.key())?, &cells[text])
                        .await?
                }
                false => new_null_array(column.vector.data_type(), rows.num_rows()),
            };
        }
        *batch = RecordBatch::try_new(rows.schema(), cells)?;
    }
    Ok(())
}
