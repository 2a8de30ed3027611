//! Reads the footer with bounds on its lists and on its schema's depth.

// The generated structures are deprecated, but only they can be read with limits.
#![allow(deprecated)]

use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;
use parquet::format::{FileMetaData, SchemaElement};
use parquet::thrift::TSerializable;
use thrift::TConfiguration;
use thrift::protocol::{TCompactInputProtocol, TCompactOutputProtocol};

use super::{MAGIC, malformed};
use crate::{Error, Limits};

const TAIL_BYTES: usize = 8;
/// Room for a list is set aside before its items are read.
const MAX_LIST_ITEMS: usize = 1 << 18;

pub(super) fn read(
    file: &impl ChunkReader,
    limit_bytes: usize,
    limits: &Limits,
) -> Result<ParquetMetaData, Error> {
    let cut_short = || malformed("its footer is missing, so it may be cut short");
    let end = file
        .len()
        .checked_sub(TAIL_BYTES as u64)
        .ok_or_else(cut_short)?;
    let tail = file.get_bytes(end, TAIL_BYTES)?;
    let length = tail
        .strip_suffix(MAGIC)
        .and_then(|length| length.try_into().ok());
    let length = u32::from_le_bytes(length.ok_or_else(cut_short)?) as usize;
    let start = end.checked_sub(length as u64).ok_or_else(cut_short)?;
    if length > limit_bytes {
        return Err(Error::TooLarge(format!(
            "the Parquet footer is over {limit_bytes} bytes; write fewer row groups"
        )));
    }
    let stored = file.get_bytes(start, length)?;
    let damaged = |_| malformed("its footer is damaged");
    let bounds = TConfiguration::builder()
        .max_container_size(Some(length.min(MAX_LIST_ITEMS)))
        .max_string_size(Some(length))
        .max_message_size(None)
        .max_frame_size(None);
    let mut input =
        TCompactInputProtocol::with_config(&stored[..], bounds.build().map_err(damaged)?);
    let mut footer = FileMetaData::read_from_in_protocol(&mut input).map_err(damaged)?;
    check_schema(&footer.schema, limits)?;
    // Some writers leave the total at 0, and the library reads no more rows than it says.
    let groups = footer.row_groups.iter();
    footer.num_rows = groups
        .map(|group| group.num_rows)
        .fold(0, i64::saturating_add);
    // Writing it again makes sure that the library's own parser sees what was checked.
    let mut checked = Vec::with_capacity(length);
    footer
        .write_to_out_protocol(&mut TCompactOutputProtocol::new(&mut checked))
        .map_err(damaged)?;
    Ok(ParquetMetaDataReader::decode_metadata(&checked)?)
}

/// The elements are a tree, listed depth first. A list or a map takes two levels of it.
fn check_schema(elements: &[SchemaElement], limits: &Limits) -> Result<(), Error> {
    let mut children_left: Vec<usize> = Vec::new();
    for element in elements {
        children_left
            .last_mut()
            .into_iter()
            .for_each(|left| *left -= 1);
        let children = usize::try_from(element.num_children.unwrap_or(0))
            .ok()
            .filter(|children| *children < elements.len());
        children_left.push(children.ok_or_else(|| malformed("its schema is damaged"))?);
        if children_left.len() > limits.nesting.saturating_add(2) {
            return Err(Error::TooLarge(format!(
                "a row may nest {} deep",
                limits.nesting
            )));
        }
        while children_left.pop_if(|left| *left == 0).is_some() {}
    }
    Ok(())
}
