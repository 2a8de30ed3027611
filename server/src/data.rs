//! What `--data` names: a local directory, or a prefix in a bucket.

use std::path::Path;

use memwal_storage::Storage;

use crate::Failure;

const COMMAND_CACHE_BYTES: usize = 64 << 20;

/// For a process that writes. A directory is created, and a bucket is tried out first.
pub(crate) async fn for_writing(data: &Path, cache_bytes: usize) -> Result<Storage, Failure> {
    let Some(url) = url(data) else {
        return Ok(Storage::local(data, cache_bytes)?);
    };
    let storage = Storage::s3(url, cache_bytes).await?;
    if let Err(error) = storage.probe().await {
        return Err(format!("cannot use {url}: {error}").into());
    }
    Ok(storage)
}

/// For a command that works on the tables themselves, and must not create a directory.
pub(crate) async fn existing(data: &Path) -> Result<Storage, Failure> {
    match url(data) {
        Some(url) => {
            let storage = Storage::s3(url, COMMAND_CACHE_BYTES).await?;
            if storage.list_dirs(storage.root()).await?.is_empty() {
                let problem = "is not a directory of tables; nothing is stored under it";
                return Err(format!("{url} {problem}").into());
            }
            Ok(storage)
        }
        None if data.is_dir() => Ok(Storage::local(data, COMMAND_CACHE_BYTES)?),
        None => Err(format!("{} is not a directory", data.display()).into()),
    }
}

fn url(data: &Path) -> Option<&str> {
    data.to_str().filter(|text| text.contains("://"))
}
