//! Embedded columns in storage.
//!
//! A vector in such a column is either null or that of its row's text, by the column's model. Writes keep
//! that true through [`crate::snapshot::known_vectors`]. A job fills the nulls in the base table, by row address,
//! so its answer can reach no other text, and a newer row or a delete still overrides it.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, FieldRef, Schema};
use lance::dataset::fragment::FileFragment;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::LANCE_FIELD_ID_KEY;
use lance_table::format::{Fragment, Manifest};
use lance_table::transaction::UpdatedFragmentOffsets;
use memwal_schema::{FieldPath, Settings, vector_shape};
use roaring::RoaringBitmap;

use crate::commit::Precondition;
use crate::ddl::alter::lance_schema;
use crate::ddl::rewrite::{column_update, with_new_files, write_columns};
use crate::gc::sweeps::count_sweeps;
use crate::lance_schema::without_ids;
use crate::{Base, CellsId, Commit, CommitLock, Error, Result, Table};

/// The entries of a vector's field metadata that name its model, and the field id of its text.
const MODEL_KEY: &str = "memwal:model";
const TEXT_KEY: &str = "memwal:embedded_from";

#[derive(Clone, Debug, PartialEq)]
pub struct EmbeddedColumn {
    /// Both are from [`crate::Layout::nullable`].
    pub vector: FieldRef,
    pub text: FieldRef,
    pub provider: String,
}

impl EmbeddedColumn {
    /// Those whose columns another program has dropped or changed are left out.
    pub fn all(base: &Base) -> Vec<Self> {
        let columns = base.layout().nullable();
        let field = |name: &str| Some(columns.fields().find(name)?.1.clone());
        let valid = base
            .settings()
            .embedded
            .iter()
            .filter(|(name, embed)| embed.check(name, columns).is_ok());
        valid
            .filter_map(|(name, embed)| {
                Some(Self {
                    vector: field(name)?,
                    text: field(&embed.from)?,
                    provider: embed.provider.clone(),
                })
            })
            .collect()
    }

    pub fn name(&self) -> &str {
        self.vector.name()
    }

    pub fn dimensions(&self) -> usize {
        vector_shape(&self.vector).map_or(0, |(_, length)| length)
    }

    /// The model whose vectors it holds. `None` until it is first [claimed](Self::claim_for).
    pub fn model(&self) -> Option<&str> {
        self.vector.metadata().get(MODEL_KEY).map(String::as_str)
    }

    /// Whether it holds vectors of this model, and of its present text column.
    pub fn is_claimed_for(&self, model: &str) -> bool {
        self.model() == Some(model) && self.vector.metadata().get(TEXT_KEY) == self.text_id()
    }

    fn text_id(&self) -> Option<&String> {
        self.text.metadata().get(LANCE_FIELD_ID_KEY)
    }

    /// Records that the column is for `model`. If it was for another model or text, the same commit empties it,
    /// by giving it a new field id. Rows that are not merged yet have the old id, so their vectors go too.
    pub async fn claim_for(&self, table: &Table, model: &str) -> Result<()> {
        let plan = |base: &Base| {
            let is_current =
                EmbeddedColumn::all(base).contains(self) && !self.is_claimed_for(model);
            is_current.then(|| self.claim(base, model)).transpose()
        };
        CommitLock::acquire(table).await.commit_plan(plan).await
    }

    fn claim(&self, base: &Base, model: &str) -> Result<Operation> {
        let claimed = |vector: &Field| {
            let mut vector = if self.model().is_some() {
                without_ids(vector)
            } else {
                vector.clone()
            };
            let metadata = vector.metadata_mut();
            metadata.insert(MODEL_KEY.into(), model.into());
            metadata.extend(self.text_id().map(|id| (TEXT_KEY.into(), id.clone())));
            Some(vector)
        };
        let columns = FieldPath(vec![self.name().into()]).change(base.layout().columns(), claimed);
        Ok(Operation::Project {
            schema: lance_schema(base, &columns)?,
            preserves_nullability: true,
        })
    }

    /// Writes the column anew for the fragment that has these `texts`. `fill` gets its vectors a batch at a time,
    /// after the offset of the first, and must change only those at `offsets`.
    ///
    /// Returns the fragment before and after. `None` if the rows have moved, or their texts or this column have changed.
    pub async fn fill(
        &self,
        table: &Table,
        texts: &CellsId,
        offsets: &RoaringBitmap,
        fill: impl Fn(u32, &ArrayRef) -> Result<ArrayRef>,
    ) -> Result<Option<[Fragment; 2]>> {
        let find = |base: &Base| {
            let fragment = base.dataset().get_fragment(texts.fragment() as usize)?;
            let is_same = CellsId::of(fragment.metadata(), &self.text) == *texts
                && EmbeddedColumn::all(base).contains(self);
            is_same.then_some(fragment)
        };
        let vectors_of = |fragment: &FileFragment| CellsId::of(fragment.metadata(), &self.vector);
        let (sweeps, read) = (count_sweeps(table).await?, table.refresh().await?);
        let Some(planned) = find(&read) else {
            return Ok(None);
        };
        let column = Arc::new(Schema::new([self.vector.clone()]));
        let change = |first, old: RecordBatch| {
            Ok(RecordBatch::try_new(
                column.clone(),
                vec![fill(first, old.column(0))?],
            )?)
        };
        let commit = || async {
            // The file is written before the lock is taken, so that merges go on meanwhile.
            let files = write_columns(table, &planned, &column, &column, &change).await?;
            let lock = CommitLock::acquire(table).await;
            table.check_owner().await?;
            let base = table.refresh().await?;
            let before = find(&base).filter(|now| vectors_of(now) == vectors_of(&planned));
            let before = before.ok_or(Error::CommitLost)?.metadata().clone();
            let after = with_new_files(&before, &column, files)?;
            let changed = UpdatedFragmentOffsets([(after.id, offsets.clone())].into());
            let update = Commit::from(column_update(&column, vec![after.clone()], changed)?);
            lock.commit(&base, update.requiring(Precondition::NoSweepSince(sweeps)))
                .await?;
            Ok(Some([before, after]))
        };
        Box::pin(commit())
            .await
            .inspect_err(|_| table.flag_orphans())
    }
}

/// Withdraws the claim of each column that is not embedded by these settings. Its texts and vectors can then
/// change apart, so it is emptied if it is ever embedded again.
pub(crate) fn release_unembedded(manifest: &mut Manifest, settings: &Settings) {
    for field in &mut manifest.schema.fields {
        if !settings.embedded.contains_key(&field.name) {
            field.metadata.remove(TEXT_KEY);
        }
    }
}
