//! Telling our uncommitted files from those of other programs, which only Lance's own rule may delete,
//! after seven days.
//!
//! Where we choose a file's name, the name carries a marker. Where Lance chooses it, a job first records
//! a *write intent*: a file that is named for the path that it is about to write, and holds its base version.

use std::collections::HashSet;

use futures::TryStreamExt;
use lance_table::format::{IndexMetadata, Manifest};
use object_store::path::Path;
use uuid::Uuid;

use crate::fragment::file::deletion_paths;
use crate::{Result, Table};

/// "memw"
const MARK: u32 = 0x6d65_6d77;
const WRITE_INTENTS_DIR: &str = "_memwal_claims";
const DATA_DIR: &str = "data";
const DELETIONS_DIR: &str = "_deletions";
const INDICES_DIR: &str = "_indices";
const TRANSACTIONS_DIR: &str = "_transactions";
const DIRS: [&str; 4] = [DATA_DIR, DELETIONS_DIR, INDICES_DIR, TRANSACTIONS_DIR];

/// A data, deletion or transaction file of the base table, or an index's directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableFile {
    dir: &'static str,
    name: String,
}

/// For a file that a version after `planned_on` will name.
pub fn new_data_file_name(planned_on: u64) -> String {
    format!("{}-{planned_on}-memwal.lance", Uuid::new_v4().simple())
}

pub(crate) fn new_deletion_file_id() -> u64 {
    u64::from(MARK) << 32 | u64::from(Uuid::new_v4().as_fields().0)
}

pub(crate) fn new_transaction_id() -> String {
    let random = Uuid::new_v4();
    let (_, second, third, rest) = random.as_fields();
    Uuid::from_fields(MARK, second, third, rest).to_string()
}

pub(crate) fn is_own_transaction(id: &str) -> bool {
    Uuid::parse_str(id).is_ok_and(|id| id.as_fields().0 == MARK)
}

impl TableFile {
    /// The file that `path` is, or is a part of.
    pub(crate) fn containing(table_dir: &Path, path: &Path) -> Option<Self> {
        let mut parts = path.prefix_match(table_dir)?;
        Self::new(parts.next()?.as_ref(), parts.next()?.as_ref())
    }

    /// The files that a version needs.
    pub fn of_version(manifest: &Manifest, indexes: &[IndexMetadata]) -> HashSet<Self> {
        let file = |dir, name: &str| Self {
            dir,
            name: name.into(),
        };
        let (mut files, root) = (HashSet::new(), Path::default());
        for index in indexes {
            files.insert(file(INDICES_DIR, &index.uuid.to_string()));
        }
        if let Some(name) = &manifest.transaction_file {
            files.insert(file(TRANSACTIONS_DIR, name));
        }
        for fragment in manifest.fragments.iter() {
            for data in fragment.referenced_lance_files() {
                files.insert(file(DATA_DIR, &data.path));
            }
            for path in deletion_paths(fragment, &root) {
                files.extend(Self::containing(&root, &path));
            }
        }
        files
    }

    pub(crate) fn intent_path(&self, table_dir: &Path) -> Path {
        let name = format!("{}+{}", self.dir, self.name);
        table_dir.clone().join(WRITE_INTENTS_DIR).join(name)
    }

    fn new(dir: &str, name: &str) -> Option<Self> {
        Some(Self {
            dir: DIRS.into_iter().find(|known| *known == dir)?,
            name: name.into(),
        })
    }

    /// The version that a marked file was written on top of. It is 0 for a data file of format 1 or 2.
    fn planned_on(&self) -> u64 {
        let position = usize::from(self.dir != TRANSACTIONS_DIR);
        let version = self.name.split('-').nth(position);
        version.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    fn is_marked(&self) -> bool {
        match self.dir {
            DATA_DIR => self.name.ends_with("-memwal.lance"),
            TRANSACTIONS_DIR => self.name.contains(&format!("-{MARK:x}-")),
            DELETIONS_DIR => {
                let id = self.name.rsplit(['-', '.']).nth(1);
                let id = id.and_then(|id| id.parse::<u64>().ok());
                id.is_some_and(|id| id >> 32 == u64::from(MARK))
            }
            _ => false,
        }
    }
}

/// The files that have a write intent.
pub async fn intended_files(table: &Table) -> Result<HashSet<TableFile>> {
    let intents_dir = table.dir().clone().join(WRITE_INTENTS_DIR);
    let intents = table.storage().list(&intents_dir).await?;
    let intended = intents.iter().filter_map(|intent| {
        let (dir, name) = intent.location.filename()?.split_once('+')?;
        TableFile::new(dir, name)
    });
    Ok(intended.collect())
}

/// The version that the job of a write intent began on, or 0 if that is not known.
pub async fn intended_on(table: &Table, file: &TableFile) -> Result<u64> {
    read_version(table, &file.intent_path(table.dir())).await
}

/// The number in a file, or 0 if there is none.
pub async fn read_version(table: &Table, path: &Path) -> Result<u64> {
    let text = table.storage().read(path).await?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&text).parse().unwrap_or(0))
}

/// The files whose names carry our marker, and that were planned on version `floor` or a later one.
pub async fn marked_files(table: &Table, floor: u64) -> Result<HashSet<TableFile>> {
    let mut marked = HashSet::new();
    for dir in [DATA_DIR, DELETIONS_DIR, TRANSACTIONS_DIR] {
        let mut listing = table
            .storage()
            .store()
            .list(Some(&table.dir().clone().join(dir)));
        while let Some(listed) = listing.try_next().await? {
            let file = TableFile::containing(table.dir(), &listed.location);
            marked.extend(file.filter(|file| file.is_marked() && file.planned_on() >= floor));
        }
    }
    Ok(marked)
}

/// Deletes `garbage`, and only then the write intents of `intended`, so that a crash leaves no orphan
/// file without its intent.
pub async fn settle_files(
    table: &Table,
    garbage: impl Iterator<Item = &TableFile>,
    intended: &HashSet<TableFile>,
) -> Result<()> {
    for file in garbage.collect::<Vec<_>>() {
        let path = table.dir().clone().join(file.dir).join(file.name.as_str());
        match file.dir {
            INDICES_DIR => table.storage().delete_dir(&path).await?,
            _ => table.storage().delete([path]).await?,
        }
    }
    let intents = intended.iter().map(|file| file.intent_path(table.dir()));
    let intents: Vec<_> = intents.collect();
    Ok(table.storage().delete(intents).await?)
}

/// Deletes what writes of earlier processes left half-written. Should such a process wake, its
/// write fails.
pub async fn delete_half_written(table: &Table, intended: &HashSet<TableFile>) -> Result<()> {
    let (dir, intended) = (table.dir().clone(), intended.clone());
    let is_ours = move |target: &Path| match TableFile::containing(&dir, target) {
        Some(file) => file.is_marked() || intended.contains(&file),
        None => true,
    };
    let (storage, before) = (table.storage(), table.opened_at());
    Ok(storage.delete_staged(table.dir(), before, is_ours).await?)
}
