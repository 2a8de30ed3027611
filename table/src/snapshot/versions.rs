//! Earlier versions of the base table.

use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use lance::dataset::refs::check_valid_tag;

use super::TableReader;
use super::error::{Error, Result, invalid};
use crate::Base;

/// When to read a table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum At {
    /// With every acknowledged write.
    #[default]
    Now,
    Version(u64),
    /// The version of the base table that was the latest at that time.
    Time(SystemTime),
    Tag(String),
    /// A version of a branch, or its latest.
    Branch(String, Option<u64>),
}

impl At {
    /// Without a `version`, the latest. Lance calls the table itself the branch `main`.
    pub fn on_branch(branch: Option<String>, version: Option<u64>) -> Self {
        match branch.filter(|name| name != "main") {
            Some(name) => Self::Branch(name, version),
            None => version.map_or(Self::Now, Self::Version),
        }
    }
}

impl FromStr for At {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text.parse(), chrono::DateTime::parse_from_rfc3339(text)) {
            (Ok(version), _) => Ok(Self::Version(version)),
            (_, Ok(time)) => Ok(Self::Time(time.into())),
            _ if check_valid_tag(text).is_ok() => Ok(Self::Tag(text.into())),
            _ => Err(invalid(format!(
                "`{text}` is neither a version, a tag nor a time such as 2025-03-04T12:00:00Z"
            ))),
        }
    }
}

/// The versions of the base table, up to the latest that a reader knows.
#[derive(Debug)]
pub struct Versions<'a>(pub(super) &'a TableReader);

impl Versions<'_> {
    /// The base table alone.
    pub async fn at(&self, at: At) -> Result<Arc<Base>> {
        match self.past(at).await? {
            Some(base) => Ok(base),
            None => self.0.refresh().await,
        }
    }

    /// `None` for [`At::Now`].
    pub(crate) async fn past(&self, at: At) -> Result<Option<Arc<Base>>> {
        match at {
            At::Now => Ok(None),
            At::Version(version) => self.get(version).await.map(Some),
            At::Time(time) => self.latest_at(time).await.map(Some),
            At::Tag(name) => {
                let tag = self.0.table.refs().tag(&name).await?;
                Ok(Some(match tag.branch {
                    Some(branch) => {
                        self.0
                            .table
                            .refs()
                            .checkout(&branch, Some(tag.version))
                            .await?
                    }
                    None => self.get(tag.version).await?,
                }))
            }
            At::Branch(name, version) => {
                Ok(Some(self.0.table.refs().checkout(&name, version).await?))
            }
        }
    }

    /// It reads a few manifests, and lists them all only if the search ends among expired versions.
    async fn latest_at(&self, time: SystemTime) -> Result<Arc<Base>> {
        // An offline reader knows no version after the one that it opened.
        let (table, latest) = (&self.0.table, self.0.refresh().await?.version());
        let found = self
            .count_until(time, latest as usize, |index| index as u64 + 1)
            .await?;
        if found > 0
            && let Some(base) = table.checkout(found as u64).await?
        {
            return Ok(base);
        }
        let mut stored = table.version_numbers().await?;
        stored.retain(|version| *version <= latest);
        let before = self
            .count_until(time, stored.len(), |index| stored[index])
            .await?;
        self.get(last_before(&stored, before)?).await
    }

    /// By bisection, how many of `count` ascending versions have expired or were committed by `time`.
    async fn count_until(
        &self,
        time: SystemTime,
        count: usize,
        version: impl Fn(usize) -> u64,
    ) -> Result<usize> {
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            match self.0.table.committed_at(version(middle)).await? {
                Some(committed) if committed > time => high = middle,
                _ => low = middle + 1,
            }
        }
        Ok(low)
    }

    pub async fn get(&self, version: u64) -> Result<Arc<Base>> {
        let latest = self.0.refresh().await?.version();
        if !(1..=latest).contains(&version) {
            return Err(Error::NoSuchVersion(format!(
                "there is no version {version}; the latest is {latest}"
            )));
        }
        let base = self.0.table.checkout(version).await?;
        base.ok_or_else(|| Error::Expired(format!("version {version}")))
    }
}

/// The version that was the latest at a time by which the first `count` of the stored ones were committed.
fn last_before(stored: &[u64], count: usize) -> Result<u64> {
    let (before, after) = stored.split_at(count);
    let last_before = before.last().copied().unwrap_or(0);
    match after.first() {
        // An expired version between these two may have been the latest at that time.
        Some(next) if *next != last_before + 1 => {
            Err(Error::Expired("the version of that time".into()))
        }
        _ if last_before == 0 => Err(Error::NoSuchVersion("it did not exist at that time".into())),
        _ => Ok(last_before),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_in_a_gap_is_not_answered_with_the_tagged_version_before_it() {
        let found = [0, 1, 2, 3, 4].map(|count| last_before(&[1, 2, 5, 6], count).ok());
        assert_eq!(found, [None, Some(1), None, Some(5), Some(6)]);
    }
}
