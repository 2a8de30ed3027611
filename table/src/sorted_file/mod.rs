//! An immutable file that maps keys to small values of one size. Key files and delete files are such files.
//!
//! | part | holds |
//! |---|---|
//! | blocks | the entries, sorted by their keys' digests; each block ends with a CRC-32 |
//! | fence pointers | for each block, the high half of its first digest |
//! | header | JSON |
//! | trailer | the number of blocks (8 bytes), the header's length (4), and a CRC-32 of the two parts above |

mod block;
mod read;
mod write;

use serde::{Deserialize, Serialize};

pub(crate) use block::{Digest, Entry, Value, Width, array};
pub(crate) use read::{FileError, SortedFile};
pub(crate) use write::{MergeError, Writer};

const TRAILER_BYTES: usize = 16;

#[derive(Debug, Deserialize, Serialize)]
struct Header<Details> {
    width: Width,
    entries: usize,
    details: Details,
}
