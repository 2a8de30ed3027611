//! Joins small batches. Every batch has a fixed cost in the log, in memory and in a flush.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::error::Result;

const SMALL_BYTES: usize = 64 << 10;
const JOINED_BYTES: usize = 4 << 20;

/// The bytes that the rows take, leaving out the parts of shared buffers that they do not use.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let size = |column: &arrow::array::ArrayRef| {
        if let (Some(width), None) = (column.data_type().primitive_width(), column.nulls()) {
            return column.len() * width;
        }
        let exact = column.to_data().get_slice_memory_size();
        exact.unwrap_or_else(|_| column.get_buffer_memory_size())
    };
    batch.columns().iter().map(size).sum()
}

/// Joins neighbouring small batches, in order. All must have one schema. Large ones are not copied.
pub fn coalesce(batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    let mut groups: Vec<Vec<RecordBatch>> = Vec::new();
    let mut room_bytes = 0;
    for batch in batches {
        let bytes = batch_bytes(&batch);
        let is_small = bytes < SMALL_BYTES;
        match groups.last_mut() {
            Some(group) if is_small && bytes < room_bytes => {
                room_bytes -= bytes;
                group.push(batch);
            }
            _ => {
                room_bytes = if is_small { JOINED_BYTES } else { 0 };
                groups.push(vec![batch]);
            }
        }
    }
    let join = |group: Vec<RecordBatch>| match group.as_slice() {
        [alone] => Ok(alone.clone()),
        several => concat_batches(several[0].schema_ref(), several),
    };
    groups.into_iter().map(join).collect()
}
