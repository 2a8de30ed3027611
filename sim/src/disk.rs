//! The files, and which of them would survive a power cut. There is no I/O here.
//!
//! A file's bytes are synced before it gets its name, as on the real disk. The name, or its removal,
//! is durable once its directory is synced. Until then, a directory's changes survive in order.

use std::collections::BTreeMap;
use std::time::SystemTime;

use bytes::Bytes;
use object_store::ObjectMeta;
use object_store::path::Path;

#[derive(Clone, Debug)]
pub(crate) struct File {
    pub(crate) meta: ObjectMeta,
    pub(crate) bytes: Bytes,
}

type Change = (Path, Option<File>);

#[derive(Debug, Default)]
pub(crate) struct Disk {
    visible: BTreeMap<Path, File>,
    durable: BTreeMap<Path, File>,
    unsynced: BTreeMap<Path, Vec<Change>>,
    files_made: u64,
}

impl Disk {
    pub(crate) fn get(&self, path: &Path) -> object_store::Result<&File> {
        self.visible
            .get(path)
            .ok_or_else(|| object_store::Error::NotFound {
                path: path.to_string(),
                source: "no such file".into(),
            })
    }

    pub(crate) fn list(&self, dir: &Path) -> impl Iterator<Item = &ObjectMeta> {
        let prefix = if dir.as_ref().is_empty() {
            String::new()
        } else {
            format!("{dir}/")
        };
        let below = self
            .visible
            .iter()
            .filter(move |(path, _)| path.as_ref().starts_with(&prefix));
        below.map(|(_, file)| &file.meta)
    }

    pub(crate) fn put(
        &mut self,
        path: &Path,
        bytes: Bytes,
        may_replace: bool,
    ) -> object_store::Result<ObjectMeta> {
        if !may_replace && self.visible.contains_key(path) {
            return Err(object_store::Error::AlreadyExists {
                path: path.to_string(),
                source: "file exists".into(),
            });
        }
        self.files_made += 1;
        let meta = ObjectMeta {
            location: path.clone(),
            last_modified: SystemTime::now().into(),
            size: bytes.len() as u64,
            e_tag: Some(self.files_made.to_string()),
            version: None,
        };
        self.change(
            path,
            Some(File {
                meta: meta.clone(),
                bytes,
            }),
        );
        Ok(meta)
    }

    pub(crate) fn delete(&mut self, path: &Path) {
        self.change(path, None);
    }

    /// This also settles the removal of the directories below `dir` that have no files left.
    pub(crate) fn sync(&mut self, dir: &Path) {
        let is_settled = |changed: &&Path| {
            *changed == dir || changed.prefix_matches(dir) && self.list(changed).next().is_none()
        };
        for changed in self
            .unsynced
            .keys()
            .filter(is_settled)
            .cloned()
            .collect::<Vec<_>>()
        {
            for change in self.unsynced.remove(&changed).unwrap_or_default() {
                apply(&mut self.durable, change);
            }
        }
    }

    /// `kept` says how many of a directory's unsynced changes survive.
    pub(crate) fn lose_power(&mut self, kept: impl Fn(usize) -> usize) {
        for mut changes in std::mem::take(&mut self.unsynced).into_values() {
            changes.truncate(kept(changes.len()));
            for change in changes {
                apply(&mut self.durable, change);
            }
        }
        self.visible = self.durable.clone();
    }

    fn change(&mut self, path: &Path, file: Option<File>) {
        let change = (path.clone(), file);
        apply(&mut self.visible, change.clone());
        self.unsynced.entry(dir_of(path)).or_default().push(change);
    }
}

pub(crate) fn dir_of(path: &Path) -> Path {
    path.parent().unwrap_or_default()
}

fn apply(files: &mut BTreeMap<Path, File>, (path, file): Change) {
    match file {
        Some(file) => files.insert(path, file),
        None => files.remove(&path),
    };
}
