//! The keys of a run of rows, in a form that compares exactly and cheaply.

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, LargeBinaryBuilder};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, UInt64Type, i256};
use arrow::error::{ArrowError, Result};

use crate::KeyMap;

/// One row's key. Keys of the same table are equal exactly when their columns are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    Word(u64),
    Bytes(&'a [u8]),
}

/// The keys of consecutive rows.
#[derive(Clone, Debug)]
pub struct Keys(Repr);

#[derive(Clone, Debug)]
enum Repr {
    Words(ScalarBuffer<u64>),
    Bytes(LargeBinaryArray),
}

impl Keys {
    /// Takes the key columns in key order. A single column is shared rather than copied where
    /// its type allows.
    pub fn new(columns: &[ArrayRef]) -> Result<Self> {
        if let [column] = columns {
            return Repr::of(column).map(Self);
        }
        Self::tuples(columns).map(|tuples| Self(Repr::Bytes(tuples)))
    }

    /// Whether a single key column of this type gives [`Key::Word`]s.
    pub fn are_words(data_type: &DataType) -> bool {
        data_type.is_integer() || data_type.is_temporal() || data_type == &DataType::Boolean
    }

    /// The MemWAL specification's order-preserving encoding of a composite key.
    pub fn tuples(columns: &[ArrayRef]) -> Result<LargeBinaryArray> {
        let rows = columns.first().map_or(0, |column| column.len());
        let parts = columns.iter().map(Repr::of).collect::<Result<Vec<_>>>()?;
        let mut tuples = LargeBinaryBuilder::with_capacity(rows, rows * columns.len() * 9);
        let mut tuple = Vec::new();
        for row in 0..rows {
            tuple.clear();
            for (part, column) in parts.iter().zip(columns) {
                encode_part(part.get(row), column.data_type(), &mut tuple);
            }
            tuples.append_value(&tuple);
        }
        Ok(tuples.finish())
    }

    #[inline]
    pub fn get(&self, row: u32) -> Key<'_> {
        self.0.get(row as usize)
    }

    /// Row numbers fit `u32`, as they do in a Lance fragment.
    pub fn rows(&self) -> u32 {
        let rows = match &self.0 {
            Repr::Words(words) => words.len(),
            Repr::Bytes(bytes) => bytes.len(),
        };
        rows as u32
    }

    /// For each row, the one before it with its key.
    pub fn previous_rows(&self) -> Vec<Option<u32>> {
        let (mut last, mut previous) = (KeyMap::default(), vec![None; self.rows() as usize]);
        let run = last.add_run(self.clone());
        last.reserve(previous.len());
        last.replace_all(run, 0..self.rows(), |older, row| {
            previous[row as usize] = Some(older.row);
        });
        previous
    }

    pub fn size_bytes(&self) -> usize {
        match &self.0 {
            Repr::Words(words) => words.inner().len(),
            Repr::Bytes(bytes) => bytes.value_data().len() + bytes.len() * size_of::<i64>(),
        }
    }
}

impl Repr {
    fn of(column: &ArrayRef) -> Result<Self> {
        use DataType::*;
        if column.null_count() > 0 {
            return Err(ArrowError::InvalidArgumentError("a key is null".into()));
        }
        Ok(match column.data_type() {
            UInt64 => Self::Words(column.as_primitive::<UInt64Type>().values().clone()),
            narrower if Keys::are_words(narrower) => {
                let wide = cast(column, &Int64)?;
                let values = wide.as_primitive::<Int64Type>().values();
                Self::Words(values.inner().clone().into())
            }
            Utf8 | LargeUtf8 | Binary | LargeBinary => {
                Self::Bytes(cast(column, &LargeBinary)?.as_binary().clone())
            }
            FixedSizeBinary(width) => Self::of_fixed_width(column, *width as usize),
            Decimal128(..) => Self::of_fixed_width(column, size_of::<i128>()),
            Decimal256(..) => Self::of_fixed_width(column, size_of::<i256>()),
            other => {
                let problem = format!("{other} cannot be a key");
                return Err(ArrowError::InvalidArgumentError(problem));
            }
        })
    }

    fn of_fixed_width(column: &ArrayRef, width: usize) -> Self {
        let data = column.to_data();
        let bytes = data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width);
        let offsets = OffsetBuffer::from_repeated_length(width, data.len());
        Self::Bytes(LargeBinaryArray::new(offsets, bytes, None))
    }

    #[inline]
    fn get(&self, row: usize) -> Key<'_> {
        match self {
            Self::Words(words) => Key::Word(words[row]),
            Self::Bytes(bytes) => Key::Bytes(bytes.value(row)),
        }
    }
}

fn encode_part(part: Key<'_>, data_type: &DataType, tuple: &mut Vec<u8>) {
    const PRESENT: u8 = 1;
    const SIGN_BIT: u64 = 1 << 63;
    tuple.push(PRESENT);
    match part {
        Key::Word(word) if data_type == &DataType::Boolean => tuple.push(word as u8),
        Key::Word(word) if data_type.is_signed_integer() => {
            tuple.extend((word ^ SIGN_BIT).to_be_bytes());
        }
        Key::Word(word) => tuple.extend(word.to_be_bytes()),
        Key::Bytes(bytes) => {
            for (index, piece) in bytes.split(|byte| *byte == 0).enumerate() {
                if index > 0 {
                    tuple.extend([0x00, 0xff]);
                }
                tuple.extend_from_slice(piece);
            }
            tuple.extend([0x00, 0x00]);
        }
    }
}
