//! Blob columns, whose bytes lie in *packs* beside the data files. A row holds only their place.
//!
//! New bytes are in the log and the MemTable like any cell. A flush writes them to one pack in the
//! generation's directory, and the merge links that into the table's `_blobs/`. From then on patches, merges
//! and compactions copy only the place. These are Lance's *managed* blobs, so its cleanup keeps a pack
//! for as long as a row of any retained version points into it.

mod nested;
mod pack;
mod read;
mod repack;

use lance_table::feature_flags::{FLAG_MANAGED_BLOBS, MANAGED_BLOBS_META_KEY};
use lance_table::format::Manifest;

pub use nested::emptied;
pub use pack::link_generation_pack;
pub(crate) use pack::{Pack, PackWriter};
pub use read::Blob;
pub(crate) use read::{as_locations, load};
pub(crate) use repack::incomplete_packs;
pub use repack::{delete_unused_packs, fragments_to_repack, repack, with_bytes};

/// Without this mark, Lance's cleanup would delete the packs that rows point into.
pub(crate) fn mark_managed(manifest: &mut Manifest) {
    if manifest
        .schema
        .fields_pre_order()
        .any(|field| field.is_blob_v2())
    {
        manifest
            .schema
            .metadata
            .insert(MANAGED_BLOBS_META_KEY.into(), "true".into());
        manifest.reader_feature_flags |= FLAG_MANAGED_BLOBS;
        manifest.writer_feature_flags |= FLAG_MANAGED_BLOBS;
    }
}
