//! Turns an index's definition into Lance's parameters. There is no I/O here.

use arrow::datatypes::Schema;
use lance::index::vector::VectorIndexParams;
use lance_index::registry::IndexPluginRegistry;
use lance_index::scalar::{BuiltinIndexType, InvertedIndexParams, ScalarIndexParams};
use lance_index::vector::bq::RQBuildParams;
use lance_index::vector::hnsw::builder::HnswBuildParams;
use lance_index::vector::ivf::IvfBuildParams;
use lance_index::vector::pq::PQBuildParams;
use lance_index::vector::sq::builder::SQBuildParams;
use lance_index::{IndexParams, IndexType};
use lance_linalg::distance::DistanceType;
use memwal_schema::{FieldPath, IndexDefinition, IndexKind, Metric, vector_shape};
use serde::Deserialize;
use serde_json::json;

use crate::{Error, Result};

const TEXT_BUILD_MEMORY_MIB: u64 = 64;
/// It splits at spaces and signs as `simple` does, and also finds words in scripts that have no spaces.
const DEFAULT_TOKENIZER: &str = "icu/split";
/// The parameters of a text index that Lance reads, but does not write back.
const TEXT_INPUTS: [&str; 5] = [
    "analyzer",
    "document_granularity",
    "memory_limit",
    "num_workers",
    "format_version",
];

/// The parameters of all vector indexes, under pylance's names. Lance's own types cannot be read from JSON.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VectorParams {
    pub num_partitions: Option<u32>,
    pub target_partition_size: Option<u32>,
    sample_rate: Option<u32>,
    #[serde(alias = "max_iterations")]
    max_iters: Option<u32>,
    num_sub_vectors: Option<u32>,
    num_bits: Option<u8>,
    m: Option<u32>,
    ef_construction: Option<u32>,
    max_level: Option<u16>,
}

pub fn distance_type(metric: Metric) -> DistanceType {
    match metric {
        Metric::L2 => DistanceType::L2,
        Metric::Cosine => DistanceType::Cosine,
        Metric::Dot => DistanceType::Dot,
        Metric::Hamming => DistanceType::Hamming,
    }
}

/// Fails unless Lance takes the parameters, as far as that can be told without rows.
pub(crate) fn check_params(indexes: &[IndexDefinition], columns: &Schema) -> Result<()> {
    for index in indexes {
        let (_, params) = lance_params(index, 1, 0)?;
        let Some((_, field)) = FieldPath::find(columns, &index.column) else {
            continue;
        };
        if let Some((_, dimension)) = vector_shape(field).filter(|_| index.kind.is_vector()) {
            VectorParams::of(index)?.check(index, dimension)?;
        }
        // For these, `IndexKind::works_on` is the whole rule.
        let is_judged =
            matches!(index.kind, IndexKind::Btree | IndexKind::Bitmap) && index.params.is_empty();
        if !is_judged
            && let Some(ScalarIndexParams { index_type, params }) = params.as_any().downcast_ref()
        {
            let json = params.as_deref().unwrap_or("{}");
            let plugins = IndexPluginRegistry::with_default_plugins();
            let trainer = plugins.get_plugin_by_name(index_type)?.basic_trainer();
            let request = trainer
                .map(|trainer| trainer.new_training_request(json, field))
                .transpose();
            request.map_err(|error| {
                index.invalid(format!(
                    "cannot have this column or these `params`: {}",
                    Error::from(error)
                ))
            })?;
        }
    }
    Ok(())
}

/// `partitions` and `dimension` matter only for a vector index.
pub fn lance_params(
    index: &IndexDefinition,
    partitions: usize,
    dimension: usize,
) -> Result<(IndexType, Box<dyn IndexParams>)> {
    use BuiltinIndexType as Builtin;
    let (index_type, builtin) = match index.kind.family() {
        IndexKind::Btree => (IndexType::BTree, Builtin::BTree),
        IndexKind::Bitmap => (IndexType::Bitmap, Builtin::Bitmap),
        IndexKind::LabelList => (IndexType::LabelList, Builtin::LabelList),
        IndexKind::Ngram => (IndexType::NGram, Builtin::NGram),
        IndexKind::Zonemap => (IndexType::ZoneMap, Builtin::ZoneMap),
        IndexKind::Bloomfilter => (IndexType::BloomFilter, Builtin::BloomFilter),
        IndexKind::Fm => (IndexType::Fm, Builtin::Fm),
        IndexKind::Rtree => (IndexType::RTree, Builtin::RTree),
        IndexKind::Fts => return Ok((IndexType::Inverted, Box::new(text_params(Some(index))?))),
        _ => {
            let params = VectorParams::of(index)?.for_lance(index, partitions, dimension);
            return Ok((IndexType::Vector, Box::new(params)));
        }
    };
    let mut params = ScalarIndexParams::for_builtin(builtin);
    if !index.params.is_empty() {
        params = params.with_params(&index.params);
    }
    Ok((index_type, Box::new(params)))
}

/// With `None`, the parameters by which a column without a text index is searched.
pub fn text_params(index: Option<&IndexDefinition>) -> Result<InvertedIndexParams> {
    let Some(index) = index else {
        return Ok(InvertedIndexParams::default().base_tokenizer(DEFAULT_TOKENIZER.into()));
    };
    let mut given = index.params.clone();
    if !given.contains_key("analyzer") {
        given
            .entry("base_tokenizer")
            .or_insert(DEFAULT_TOKENIZER.into());
    }
    given
        .entry("memory_limit")
        .or_insert(TEXT_BUILD_MEMORY_MIB.into());
    let bad = |error: &dyn std::fmt::Display| index.invalid(format!("has bad `params`: {error}"));
    let params = InvertedIndexParams::deserialize(json!(given)).map_err(|error| bad(&error))?;
    params.build().map_err(|error| bad(&error))?;
    // Lance ignores a name that it does not know.
    let known = json!(params);
    let is_unknown =
        |name: &&String| known.get(name).is_none() && !TEXT_INPUTS.contains(&name.as_str());
    match given.keys().find(is_unknown) {
        Some(name) => Err(bad(&format!("unknown field `{name}`")).into()),
        None => Ok(params),
    }
}

impl VectorParams {
    pub fn of(index: &IndexDefinition) -> Result<Self> {
        let params = Self::deserialize(json!(index.params))
            .map_err(|error| index.invalid(format!("has bad `params`: {error}")))?;
        match index.params.iter().find(|(_, value)| **value == 0) {
            Some((name, _)) => Err(index.invalid(format!("needs a `{name}` above 0")).into()),
            None => Ok(params),
        }
    }

    fn check(&self, index: &IndexDefinition, dimension: usize) -> Result<()> {
        let is_product = matches!(index.kind, IndexKind::IvfPq | IndexKind::IvfHnswPq);
        let problem = match (self.num_sub_vectors, self.num_bits) {
            (Some(parts), _) if is_product && !dimension.is_multiple_of(parts as usize) => {
                format!("needs a `num_sub_vectors` that divides {dimension}")
            }
            (_, Some(bits)) if is_product && ![4, 8].contains(&bits) => {
                "needs a `num_bits` of 4 or 8".into()
            }
            (parts, Some(4))
                if is_product
                    && !parts
                        .map_or(dimension, |parts| parts as usize)
                        .is_multiple_of(2) =>
            {
                "needs an even `num_sub_vectors` for 4 bits".into()
            }
            _ => return Ok(()),
        };
        Err(index.invalid(problem).into())
    }

    /// How many centroids each codebook of a product quantiser has. It trains on at least as many rows.
    pub fn codebook_size(&self) -> usize {
        1 << self.num_bits.unwrap_or(8).min(16)
    }

    fn for_lance(
        &self,
        index: &IndexDefinition,
        partitions: usize,
        dimension: usize,
    ) -> VectorIndexParams {
        let set = |target: &mut usize, given: Option<u32>| {
            *target = given.map_or(*target, |given| given as usize);
        };
        let mut ivf = IvfBuildParams::new(partitions);
        set(&mut ivf.sample_rate, self.sample_rate);
        set(&mut ivf.max_iters, self.max_iters);

        let mut sq = SQBuildParams::default();
        set(&mut sq.sample_rate, self.sample_rate);
        let bits = self.num_bits.unwrap_or(8);
        let mut pq = PQBuildParams::new(sub_vectors(dimension, bits), bits.into());
        set(&mut pq.num_sub_vectors, self.num_sub_vectors);
        set(&mut pq.max_iters, self.max_iters);
        let rq = self.num_bits.map(RQBuildParams::new).unwrap_or_default();

        let mut hnsw = HnswBuildParams::default();
        set(&mut hnsw.m, self.m);
        set(&mut hnsw.ef_construction, self.ef_construction);
        hnsw.max_level = self.max_level.unwrap_or(hnsw.max_level);

        let metric = distance_type(index.metric.unwrap_or_default());
        match index.kind {
            IndexKind::IvfFlat => VectorIndexParams::with_ivf_flat_params(metric, ivf),
            IndexKind::IvfPq => VectorIndexParams::with_ivf_pq_params(metric, ivf, pq),
            IndexKind::IvfRq => VectorIndexParams::with_ivf_rq_params(metric, ivf, rq),
            IndexKind::IvfHnswFlat => VectorIndexParams::ivf_hnsw(metric, ivf, hnsw),
            IndexKind::IvfHnswPq => {
                VectorIndexParams::with_ivf_hnsw_pq_params(metric, ivf, hnsw, pq)
            }
            IndexKind::IvfHnswSq => {
                VectorIndexParams::with_ivf_hnsw_sq_params(metric, ivf, hnsw, sq)
            }
            // Scalar quantisation needs no codebook, so it trains quickly and on any dimension.
            _ => VectorIndexParams::with_ivf_sq_params(metric, ivf, sq),
        }
    }
}

/// The fewest equal parts of at most 16 numbers. Codes of 4 bits are stored in pairs.
fn sub_vectors(dimension: usize, bits: u8) -> usize {
    let fits =
        |count: &usize| dimension.is_multiple_of(*count) && (bits != 4 || count.is_multiple_of(2));
    (dimension.div_ceil(16).max(1)..=dimension)
        .find(fits)
        .unwrap_or(1)
}
