//! Who has which shard, and who maintains which table. There is no I/O here.

use std::collections::BTreeMap;

use memwal_storage::TableName;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::placement::{Assignment, Peers};

/// The work that a process does.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    All,
    /// Logs and flushes, and leaves the base table to a merger.
    Writer,
    /// Merges, compacts, indexes and collects garbage.
    Merger,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
pub struct Node {
    /// New each time that the node joins.
    #[serde(skip)]
    pub id: String,
    pub address: String,
    pub role: Role,
}

/// The live nodes, as one of them has last seen them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// This node's id. It is absent from `nodes` before the node has joined and after it has left.
    pub own_id: String,
    pub nodes: Vec<Node>,
    /// The tables under an exclusive lease, each with the id of the node that holds it.
    pub leased: BTreeMap<TableName, String>,
}

impl Role {
    pub fn writes(self) -> bool {
        self != Self::Merger
    }

    pub(crate) fn maintains(self) -> bool {
        self != Self::Writer
    }
}

impl Node {
    pub fn new(id: String, address: String, role: Role) -> Self {
        Self { id, address, role }
    }
}

impl Membership {
    /// Shards are assigned in rounds of one per writer, so that writers' counts differ by at most one.
    /// Within a round, rendezvous hashing picks among the free writers, so many shards stay put when a
    /// node comes or goes.
    pub fn owner(&self, table: &TableName, shard: usize) -> Option<&Node> {
        let mut free = self.candidates(table, Role::writes);
        let first_of_round = shard - shard.checked_rem(free.len())?;
        (first_of_round..=shard)
            .map(|dealt| take_highest(&mut free, table, dealt as u64))
            .reduce(|_, later| later)?
    }

    pub fn maintainer(&self, table: &TableName) -> Option<&Node> {
        let mut able = self.candidates(table, Role::maintains);
        take_highest(&mut able, table, u64::MAX)
    }

    pub fn has(&self, id: &str) -> bool {
        self.nodes.iter().any(|node| node.id == id)
    }

    /// The nodes besides this one that take requests.
    pub fn other_writers(&self) -> impl Iterator<Item = &Node> {
        self.nodes
            .iter()
            .filter(|node| node.role.writes() && node.id != self.own_id)
    }

    pub(crate) fn assignment(&self, table: &TableName, shards: usize) -> Assignment {
        let is_us = |node: Option<&Node>| node.is_some_and(|node| node.id == self.own_id);
        Assignment {
            shards: (0..shards)
                .map(|shard| is_us(self.owner(table, shard)))
                .collect(),
            maintains: is_us(self.maintainer(table)),
            peers: Peers::Writers,
            node_id: self.own_id.clone(),
        }
    }

    fn candidates(&self, table: &TableName, is_able: fn(Role) -> bool) -> Vec<&Node> {
        let able = self.nodes.iter().filter(|node| is_able(node.role));
        let lessee = self
            .leased
            .get(table)
            .and_then(|id| able.clone().find(|node| &node.id == id));
        lessee.map_or_else(|| able.collect(), |node| vec![node])
    }
}

/// Rendezvous hashing. Nodes of different releases must agree on it, so it must never change.
fn take_highest<'a>(nodes: &mut Vec<&'a Node>, table: &TableName, job: u64) -> Option<&'a Node> {
    let seed = xxh3_64(table.as_str().as_bytes()).wrapping_add(job);
    let highest = (0..nodes.len())
        .max_by_key(|index| xxh3_64_with_seed(nodes[*index].address.as_bytes(), seed))?;
    Some(nodes.swap_remove(highest))
}

#[cfg(test)]
#[allow(clippy::unwrap_used)]
mod tests {
    use super::*;

    fn membership(roles: &[Role]) -> Membership {
        let node =
            |(n, role): (usize, &Role)| Node::new(n.to_string(), format!("10.0.0.{n}:8470"), *role);
        Membership {
            nodes: roles.iter().enumerate().map(node).collect(),
            ..Membership::default()
        }
    }

    fn owners(membership: &Membership, table: &TableName, shards: usize) -> Vec<String> {
        (0..shards)
            .map(|shard| membership.owner(table, shard).unwrap().id.clone())
            .collect()
    }

    #[test]
    fn shards_are_dealt_evenly_in_whatever_order_the_nodes_are_listed() {
        for (nodes, shards) in (1..8).flat_map(|nodes| (1..20).map(move |shards| (nodes, shards))) {
            let mut membership = membership(&vec![Role::All; nodes]);
            let table: TableName = format!("t{shards}").parse().unwrap();
            let dealt = owners(&membership, &table, shards);
            for node in &membership.nodes {
                let count = dealt.iter().filter(|id| **id == node.id).count();
                assert!((shards / nodes..=shards.div_ceil(nodes)).contains(&count));
            }
            membership.nodes.reverse();
            assert_eq!(owners(&membership, &table, shards), dealt);
        }
    }

    #[test]
    fn roles_and_table_leases_decide_who_may_have_what() {
        let mut membership = membership(&[Role::Writer, Role::Writer, Role::Merger]);
        let table: TableName = "t".parse().unwrap();
        let dealt = owners(&membership, &table, 4);
        assert!(!dealt.contains(&"2".into()));
        membership.leased.insert(table.clone(), "1".into());
        assert_eq!(owners(&membership, &table, 4), ["1"; 4]);
        assert_eq!(membership.maintainer(&table).unwrap().id, "2");
        membership
            .leased
            .insert(table.clone(), "a node that died".into());
        assert_eq!(owners(&membership, &table, 4), dealt);
        membership.nodes.drain(..2);
        assert_eq!(membership.owner(&table, 0), None);
    }
}
