//! Reads the footer with bounds on its lists and on its schema's depth.

use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;

use super::footer_tree::{
    COLUMNS, CONVERTED_TYPE, DICTIONARY_OFFSET, LOGICAL, METADATA, NAME, NUM_CHILDREN, NUM_ROWS,
    Node, ROW_GROUPS, SCHEMA,
};
use super::{MAGIC, malformed};
use crate::{Error, Limits};

const TAIL_BYTES: usize = 8;

/// Also returns for each column of values whether it holds intervals.
pub(super) fn read(
    file: &impl ChunkReader,
    limit_bytes: usize,
    limits: &Limits,
) -> Result<(ParquetMetaData, Vec<bool>), Error> {
    let cut_short = || malformed("its footer is missing, so it may be cut short");
    let end = file.len().checked_sub(TAIL_BYTES as u64);
    let end = end.ok_or_else(cut_short)?;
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
    let mut footer = Node::read_footer(&stored).map_err(damaged)?;
    check_schema(footer.items(SCHEMA), limits)?;
    // Some writers leave the total at 0, and the library reads no more rows than it says.
    let groups = footer.items(ROW_GROUPS).iter();
    let group_rows = groups.map(|group| group.integer(NUM_ROWS));
    let rows = group_rows.fold(0, i64::saturating_add);
    footer.each_mut(NUM_ROWS).fill_with(|| Node::I64(rows));
    drop_zero_offsets(&mut footer);
    let intervals = drop_misread_types(&mut footer);
    let checked = footer.to_bytes().map_err(damaged)?;
    Ok((ParquetMetaDataReader::decode_metadata(&checked)?, intervals))
}

/// Some writers give a column without a dictionary the offset 0, where the library would look for one.
fn drop_zero_offsets(footer: &mut Node) {
    let chunks = footer
        .each_mut(ROW_GROUPS)
        .iter_mut()
        .flat_map(|group| group.each_mut(COLUMNS));
    for metadata in chunks.flat_map(|chunk| chunk.each_mut(METADATA)) {
        metadata.remove_if(DICTIONARY_OFFSET, |offset| matches!(offset, Node::I64(0)));
    }
}

/// A logical type that we do not know is read as its physical type. So is an interval, whose months the
/// library would drop. Returns for each leaf of the schema whether it is an interval.
fn drop_misread_types(footer: &mut Node) -> Vec<bool> {
    const INTERVAL: i32 = 21;
    let mut intervals = Vec::new();
    for element in footer.each_mut(SCHEMA).iter_mut().skip(1) {
        element.remove_if(
            LOGICAL,
            |known| matches!(known, Node::Struct(choice) if choice.is_empty()),
        );
        let is_interval = element.remove_if(CONVERTED_TYPE, |stored| {
            matches!(stored, Node::I32(INTERVAL))
        });
        if element.integer(NUM_CHILDREN) == 0 {
            intervals.push(is_interval);
        }
    }
    intervals
}

/// The elements are a tree, listed depth first. A list or a map takes two levels of it. The library
/// copies the names of all its ancestors into each leaf, so the size of those paths is bounded too.
fn check_schema(elements: &[Node], limits: &Limits) -> Result<(), Error> {
    // For each group that is open: how many children are still to come, and the size of its path.
    let (mut open, mut all_path_bytes) = (Vec::<(usize, usize)>::new(), 0);
    for element in elements {
        let mut path_bytes = size_of::<String>() + element.byte_len(NAME);
        if let Some((children_left, of_parent)) = open.last_mut() {
            *children_left -= 1;
            path_bytes += *of_parent;
        }
        match usize::try_from(element.integer(NUM_CHILDREN)) {
            Ok(children) if children < elements.len() => open.push((children, path_bytes)),
            _ => return Err(malformed("its schema is damaged")),
        }
        let nesting = limits.nesting;
        if open.len() > nesting.saturating_add(2) {
            return Err(Error::TooLarge(format!("a row may nest {nesting} deep")));
        }
        all_path_bytes += path_bytes;
        if all_path_bytes > limits.decoded_bytes {
            return Err(Error::TooLarge(
                "the names of the Parquet columns would not fit in memory".into(),
            ));
        }
        while let Some((0, _)) = open.last() {
            open.pop();
        }
    }
    Ok(())
}
