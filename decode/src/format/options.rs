//! What a sender can say about its data where the data itself is ambiguous.

use arrow::datatypes::TimeUnit;
use encoding_rs::Encoding;
use memwal_schema::shorten;

const DELIMITERS: [(&str, u8); 5] = [
    (",", b','),
    (";", b';'),
    ("tab", b'\t'),
    ("\t", b'\t'),
    ("|", b'|'),
];
const MARKS: [(&str, DecimalMark); 4] = [
    ("point", DecimalMark::Point),
    ("comma", DecimalMark::Comma),
    (".", DecimalMark::Point),
    (",", DecimalMark::Comma),
];
const ORDERS: [(&str, DateOrder); 3] = [
    ("dmy", DateOrder::DayFirst),
    ("mdy", DateOrder::MonthFirst),
    ("ymd", DateOrder::YearFirst),
];
const UNITS: [(&str, TimeUnit); 4] = [
    ("s", TimeUnit::Second),
    ("ms", TimeUnit::Millisecond),
    ("us", TimeUnit::Microsecond),
    ("ns", TimeUnit::Nanosecond),
];

/// Whatever is not set is told from the data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReadOptions {
    pub(crate) delimiter: Option<u8>,
    /// Counted from 1.
    pub(crate) header_line: Option<usize>,
    pub(crate) encoding: Option<&'static Encoding>,
    pub(crate) conventions: Conventions,
}

/// The text format of one column's numbers and dates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Conventions {
    /// With `None`, `1.234` is a fraction and `1,234` is ambiguous.
    pub(crate) decimal: Option<DecimalMark>,
    pub(crate) dates: Option<DateOrder>,
    pub(crate) epoch: Option<TimeUnit>,
    /// The columns of a CSV file differ, so none is evidence for another.
    pub(crate) is_by_column: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DecimalMark {
    Point,
    Comma,
    /// There is reason to think that points group digits, so `1.234` is ambiguous too.
    Unsure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::enum_variant_names)]
pub(crate) enum DateOrder {
    DayFirst,
    MonthFirst,
    YearFirst,
}

impl ReadOptions {
    /// Sets `delimiter`, `header_line`, `encoding`, `decimal`, `dates`, `epoch` or `evidence`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let wrong =
            |expected: &str| format!("`{name}` must be {expected}, not `{}`", shorten(value));
        let conventions = &mut self.conventions;
        match name {
            "delimiter" => {
                let single = match *value.as_bytes() {
                    [b'"' | b'\r' | b'\n'] => None,
                    [byte] if !byte.is_ascii_alphanumeric() => Some(byte),
                    _ => None,
                };
                let delimiter = named(&DELIMITERS, value).or(single);
                self.delimiter = Some(delimiter.ok_or_else(|| wrong("one sign, or tab"))?);
            }
            "header_line" => {
                let line = value.parse().ok().filter(|line| *line > 0);
                self.header_line = Some(line.ok_or_else(|| wrong("a line's number, from 1"))?);
            }
            "encoding" => {
                let encoding = Encoding::for_label_no_replacement(value.as_bytes());
                let expected = "a name such as utf-8, utf-16le or windows-1252";
                self.encoding = Some(encoding.ok_or_else(|| wrong(expected))?);
            }
            "decimal" => {
                let mark = named(&MARKS, value).ok_or_else(|| wrong("point or comma"))?;
                conventions.decimal = Some(mark);
            }
            "dates" => {
                let order = named(&ORDERS, value).ok_or_else(|| wrong("dmy, mdy or ymd"))?;
                conventions.dates = Some(order);
            }
            "epoch" => {
                let unit = named(&UNITS, value).ok_or_else(|| wrong("s, ms, us or ns"))?;
                conventions.epoch = Some(unit);
            }
            "evidence" => {
                let is_by_column = named(&[("file", false), ("column", true)], value);
                conventions.is_by_column = is_by_column.ok_or_else(|| wrong("file or column"))?;
            }
            _ => return Err(format!("`{}` is not an option", shorten(name))),
        }
        Ok(())
    }

    /// Sets those of `options` that have a value.
    pub fn from_pairs<'a>(
        options: impl IntoIterator<Item = (&'a str, &'a Option<String>)>,
    ) -> Result<Self, String> {
        let mut all = Self::default();
        for (name, value) in options {
            if let Some(value) = value {
                all.set(name, value)?;
            }
        }
        Ok(all)
    }

    /// The options that are set, as [`Self::set`] takes them.
    pub fn pairs(&self) -> Vec<(&'static str, String)> {
        let given = self.conventions;
        let delimiter = self.delimiter.map(|byte| char::from(byte).to_string());
        let all = [
            ("delimiter", delimiter),
            ("header_line", self.header_line.map(|line| line.to_string())),
            ("encoding", self.encoding.map(|known| known.name().into())),
            ("decimal", name_of(&MARKS, given.decimal)),
            ("dates", name_of(&ORDERS, given.dates)),
            ("epoch", name_of(&UNITS, given.epoch)),
            ("evidence", given.is_by_column.then(|| "column".into())),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }
}

fn named<T: Copy>(choices: &[(&str, T)], name: &str) -> Option<T> {
    let mut choices = choices.iter();
    choices.find_map(|(known, choice)| known.eq_ignore_ascii_case(name).then_some(*choice))
}

fn name_of<T: PartialEq>(choices: &[(&str, T)], choice: Option<T>) -> Option<String> {
    let choice = choice?;
    let (name, _) = choices.iter().find(|(_, known)| *known == choice)?;
    Some((*name).into())
}
