//! Adds up the lengths of a delta-encoded page without storing them.

use prost::encoding::decode_varint;

/// Reads one `DELTA_BINARY_PACKED` run of lengths from the front of `bytes`. `None` if it is
/// damaged, or claims more than `most` values.
pub(super) fn sum(bytes: &mut &[u8], most: usize) -> Option<usize> {
    let mut size = || usize::try_from(decode_varint(bytes).ok()?).ok();
    let (block_values, miniblocks, count) = (size()?, size()?, size()?);
    let miniblock_values = block_values
        .checked_div(miniblocks)
        .filter(|values| *values > 0 && count <= most)?;
    let mut length = signed(bytes)?;
    let Some(mut left) = count.checked_sub(1) else {
        return Some(0);
    };
    let mut total = usize::try_from(length).ok()?;
    while left > 0 {
        let least = signed(bytes)?;
        for &width in bytes.split_off(..miniblocks)? {
            if left == 0 {
                break;
            }
            let width = usize::from(width);
            let bits = miniblock_values
                .checked_mul(width)
                .filter(|_| width <= 32)?;
            let packed = bytes.split_off(..bits / 8)?;
            let present = miniblock_values.min(left);
            for index in 0..present {
                let above_least = unpack(packed, index, width) as i32;
                length = length.wrapping_add(least).wrapping_add(above_least);
                total = total.saturating_add(usize::try_from(length).ok()?);
            }
            left -= present;
        }
    }
    Some(total)
}

fn signed(bytes: &mut &[u8]) -> Option<i32> {
    let zigzag = decode_varint(bytes).ok()?;
    i32::try_from((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)).ok()
}

fn unpack(packed: &[u8], index: usize, width: usize) -> u32 {
    let first_bit = index * width;
    let window = packed.iter().skip(first_bit / 8).take(5).rev();
    let bits = window.fold(0, |bits, byte| bits << 8 | u64::from(*byte));
    (bits >> (first_bit % 8) & ((1 << width) - 1)) as u32
}
