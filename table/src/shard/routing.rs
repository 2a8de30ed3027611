//! Which shard a row belongs to: the specification's bucket hash of its first key column.

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::Int32Type;
use lance::dataset::mem_wal::evaluate_sharding_spec_with_embedded_columns;
use lance_core::datatypes::Schema as LanceSchema;
use lance_table::system_index::mem_wal::{MemWalIndexDetails, ShardingField, ShardingSpec};
use memwal_memtable::Keys;
use memwal_schema::is_binary;
use uuid::{Uuid, uuid};
use xxhash_rust::xxh3::xxh3_64;

use super::ShardId;
use crate::dataset::top_level_field;
use crate::mem_wal_index::is_lance_key;
use crate::{Base, Result};

const BUCKET: &str = "bucket";
const BUCKET_COUNT: &str = "num_buckets";

impl ShardId {
    /// Whether the id is a bucket's, from [`Self::of_bucket`]. Lance's own writers use random ids.
    pub(crate) fn is_bucket(self) -> bool {
        self.0.get_version() == Some(uuid::Version::Sha1)
    }

    /// LanceDB's name for a bucket's shard.
    pub(crate) fn of_bucket(bucket: u32) -> Self {
        const NAMESPACE: Uuid = uuid!("4c534d57-5249-5445-5f53-484152443031");
        let name = format!("bucket-{bucket}");
        Self(Uuid::new_v5(&NAMESPACE, name.as_bytes()))
    }

    /// The shards of a table that has this many, in bucket order.
    pub(crate) fn buckets(count: u32) -> Vec<Self> {
        (0..count).map(Self::of_bucket).collect()
    }
}

/// Assigns the rows of a keyed table to its shards.
#[derive(Debug)]
pub struct Router {
    shards: u32,
    spec: Option<ShardingSpec>,
    /// Set if the specification has no hash for the type of the first key column, which has this name.
    own_hash_of: Option<String>,
}

impl Router {
    pub fn new(base: &Base) -> Self {
        Self::with_shards(base, base.settings().shards)
    }

    /// Routes as the table did when it had this many shards.
    pub fn with_shards(base: &Base, shards: u32) -> Self {
        let key = &base.settings().key;
        let mut spec = sharding_spec(base.dataset().schema(), key, shards);
        if let Some(spec) = &mut spec {
            let parameters = &mut spec.fields[0].parameters;
            parameters.insert("column".into(), key[0].clone());
        }
        let first = base.layout().key().fields().first();
        let own_hash_of = first
            .filter(|column| !is_lance_key(column))
            .map(|column| column.name().clone());
        Self {
            shards,
            spec,
            own_hash_of,
        }
    }

    /// For each shard, the indices of the rows that belong to it, ascending.
    pub fn route(&self, stored: &RecordBatch) -> Result<Vec<UInt32Array>> {
        let mut rows_by_shard = vec![Vec::new(); self.shards as usize];
        if let Some(name) = &self.own_hash_of {
            let column = stored.column(stored.schema_ref().index_of(name)?);
            for (key, row) in Keys::tuples(std::slice::from_ref(column))?
                .iter()
                .flatten()
                .zip(0..)
            {
                rows_by_shard[(xxh3_64(key) % u64::from(self.shards)) as usize].push(row);
            }
        } else if let Some(spec) = &self.spec {
            let buckets = evaluate_sharding_spec_with_embedded_columns(stored, spec)?;
            let buckets = buckets.column(0).as_primitive::<Int32Type>();
            for (bucket, row) in buckets.values().iter().zip(0..) {
                rows_by_shard[*bucket as usize].push(row);
            }
        }
        Ok(rows_by_shard.into_iter().map(UInt32Array::from).collect())
    }

    /// The shards that some of these keys belong to, each with the indices of its keys.
    pub fn shards_of(base: &Base, keys: &RecordBatch) -> Result<Vec<(usize, UInt32Array)>> {
        if base.settings().shards == 1 {
            let all = UInt32Array::from_iter_values(0..keys.num_rows() as u32);
            return Ok(vec![(0, all)]);
        }
        let by_shard = Self::new(base).route(keys)?.into_iter().enumerate();
        Ok(by_shard.filter(|(_, rows)| !rows.is_empty()).collect())
    }
}

/// An append-only table has no specification, because any shard may take any row.
pub(crate) fn sharding_spec(
    schema: &LanceSchema,
    key: &[String],
    shards: u32,
) -> Option<ShardingSpec> {
    let source = top_level_field(schema, key.first()?)?;
    let mut field = ShardingField {
        field_id: BUCKET.into(),
        source_ids: Vec::new(),
        transform: Some("unsharded".into()),
        expression: None,
        result_type: "int32".into(),
        parameters: Default::default(),
    };
    if !is_binary(&source.into()) {
        field.source_ids.push(source.id);
        field.transform = Some(BUCKET.into());
        field.parameters = [(BUCKET_COUNT.into(), shards.to_string())].into();
    }
    Some(ShardingSpec {
        spec_id: 1,
        fields: vec![field],
    })
}

/// The number of shards that an existing specification fixes.
pub(crate) fn bucket_count(details: &MemWalIndexDetails) -> Option<u32> {
    let field = details.sharding_specs.first()?.fields.first()?;
    let count = field.parameters.get(BUCKET_COUNT);
    count.map_or(Some(1), |count| count.parse().ok())
}
