//! Earlier versions of the base table.

use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use super::TableReader;
use super::error::{Error, Result, invalid};
use crate::Base;

/// When to read a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum At {
    /// With every acknowledged write.
    #[default]
    Now,
    Version(u64),
    /// The version of the base table that was the latest at that time.
    Time(SystemTime),
}

impl FromStr for At {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text.parse(), chrono::DateTime::parse_from_rfc3339(text)) {
            (Ok(version), _) => Ok(Self::Version(version)),
            (_, Ok(time)) => Ok(Self::Time(time.into())),
            _ => Err(invalid(format!(
                "`{text}` is neither a version nor a time such as 2025-03-04T12:00:00Z"
            ))),
        }
    }
}

impl TableReader {
    /// The versions that have not expired, oldest first, each with the time of its commit.
    pub async fn versions(&self) -> Result<Vec<(u64, SystemTime)>> {
        Ok(self.table.versions().await?)
    }

    /// The base table alone.
    pub async fn base(&self, at: At) -> Result<Arc<Base>> {
        match self.past(at).await? {
            Some(base) => Ok(base),
            None => self.refresh().await,
        }
    }

    /// `None` for [`At::Now`].
    pub(crate) async fn past(&self, at: At) -> Result<Option<Arc<Base>>> {
        match at {
            At::Now => Ok(None),
            At::Version(version) => self.version(version).await.map(Some),
            At::Time(time) => {
                let mut versions = self.versions().await?;
                // An offline reader knows no version after the one that it opened.
                let latest = self.refresh().await?.version();
                versions.retain(|(version, _)| *version <= latest);
                self.version(version_at(&versions, time)?).await.map(Some)
            }
        }
    }

    pub async fn version(&self, version: u64) -> Result<Arc<Base>> {
        let latest = self.refresh().await?.version();
        if !(1..=latest).contains(&version) {
            return Err(Error::NoSuchVersion(format!(
                "there is no version {version}; the latest is {latest}"
            )));
        }
        let base = self.table.checkout(version).await?;
        base.ok_or_else(|| Error::Expired(format!("version {version}")))
    }
}

fn version_at(versions: &[(u64, SystemTime)], time: SystemTime) -> Result<u64> {
    let (before, after) =
        versions.split_at(versions.partition_point(|(_, committed)| *committed <= time));
    let last_before = before.last().map_or(0, |(version, _)| *version);
    match after.first() {
        // An expired version between these two may have been the latest at that time.
        Some((next, _)) if *next != last_before + 1 => {
            Err(Error::Expired("the version of that time".into()))
        }
        _ if last_before == 0 => Err(Error::NoSuchVersion("it did not exist at that time".into())),
        _ => Ok(last_before),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_time_in_a_gap_is_not_answered_with_the_tagged_version_before_it() {
        let time = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let versions = [(1, time(10)), (2, time(20)), (5, time(50)), (6, time(60))];
        let found =
            [5, 10, 19, 30, 55, 99].map(|seconds| version_at(&versions, time(seconds)).ok());
        assert_eq!(found, [None, Some(1), Some(1), None, Some(5), Some(6)]);
    }
}
