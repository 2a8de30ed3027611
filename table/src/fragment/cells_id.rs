//! Telling whether a fragment still has the same cells in a column.

use arrow::datatypes::Field;
use lance::dataset::fragment::FileFragment;
use lance_core::datatypes::LANCE_FIELD_ID_KEY;
use lance_table::format::Fragment;

/// Stands for one column's cells in one fragment, deleted ones too. It changes whenever they may have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub struct CellsId {
    fragment: u64,
    field: Option<i32>,
    /// `None` if no file has the column, so that all its cells are null.
    file: Option<String>,
    overlays: Vec<String>,
}

impl CellsId {
    /// `column` is one of the table's, with its field id, and has no nested fields.
    pub fn of(fragment: &Fragment, column: &Field) -> Self {
        let field = column
            .metadata()
            .get(LANCE_FIELD_ID_KEY)
            .and_then(|id| id.parse().ok());
        let mut files = fragment.files.iter();
        let file = files.find(|file| field.is_some_and(|id| file.fields.contains(&id)));
        let overlays = fragment
            .referenced_lance_files()
            .filter(|file| !fragment.files.contains(file));
        Self {
            fragment: fragment.id,
            field,
            file: file.map(|file| file.path.clone()),
            overlays: overlays.map(|file| file.path.clone()).collect(),
        }
    }

    /// Names the same cells in a [cache](memwal_storage::DerivedCache) that all tables share.
    pub fn cache_key(fragment: &FileFragment, column: &Field) -> String {
        let (uri, cells) = (
            fragment.dataset().uri(),
            Self::of(fragment.metadata(), column),
        );
        format!(
            "{uri} {cells:?} {:?} {}",
            fragment.metadata().physical_rows,
            column.data_type()
        )
    }

    pub fn fragment(&self) -> u64 {
        self.fragment
    }

    pub(crate) fn has_file(&self) -> bool {
        self.file.is_some() || !self.overlays.is_empty()
    }
}
