//! What the paths of a load stand for: the files of a directory, and the columns that `name=value`
//! directories hold, as Hive, Spark and pyarrow write them.

use std::io;
use std::path::{Path, PathBuf};

use memwal_decode::Constants;
use percent_encoding::percent_decode_str;

use crate::Failure;

/// What those writers put in a directory's name for a null.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// `paths`, with each directory replaced by the files below it, in the order of their names.
pub(super) fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>, Failure> {
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        add_files(path, &mut files).map_err(|error| format!("{}: {error}", path.display()))?;
        if files.len() == before {
            return Err(format!("the directory {} has no files", path.display()).into());
        }
    }
    Ok(files)
}

fn add_files(path: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if !path.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    let entries = path.read_dir()?.map(|entry| Ok(entry?.file_name()));
    let mut names = entries.collect::<io::Result<Vec<_>>>()?;
    // Such as `_SUCCESS` and `.part-0.crc`, which hold no rows.
    names.retain(|name| {
        let name = name.to_string_lossy();
        !name.starts_with('.') && (!name.starts_with('_') || name.contains('='))
    });
    names.sort();
    names
        .iter()
        .try_for_each(|name| add_files(&path.join(name), files))
}

pub(super) fn partition_values(file: &Path) -> Result<Constants, String> {
    let mut constants = Constants::default();
    let dirs = file.parent().into_iter().flat_map(Path::iter);
    for (name, value) in dirs.filter_map(|dir| dir.to_str()?.split_once('=')) {
        let decode = |text| {
            let decoded = percent_decode_str(text).decode_utf8();
            decoded.map_err(|_| format!("{}: `{text}` is not UTF-8", file.display()))
        };
        let (name, value) = (decode(name)?, decode(value)?);
        constants.set(&name, (value != NULL).then(|| value.into()));
    }
    Ok(constants)
}
