//! Reads CSV and TSV.
//!
//! `dialect` finds the delimiter and the header, and `records` splits the rest. Plain rows are decoded in
//! one pass. At the first number or date in a local text format, `survey` looks at all rows for how such
//! values are meant, and decoding starts again.

mod dialect;
mod profile;
mod records;
mod survey;

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::ManuallyDrop;

use arrow::datatypes::{FieldRef, Fields};
use memwal_schema::{column_for, takes_dotted_name};

use super::lines::Lines;
use crate::decoded::Tally;
use crate::error::ValueError;
use crate::value::text_format;
use crate::{
    Decoded, Error, Limits, OnError, Problem, ReadOptions, RowsBuilder, Target, UnknownFields,
    Value,
};
use dialect::malformed;
use records::{Flaw, Records};

pub(crate) use dialect::Dialect;
pub(crate) use records::Record;
pub(crate) use survey::Survey;

/// A text whose header has been found.
pub(crate) struct Sheet<'a> {
    text: &'a str,
    dialect: Dialect,
}

struct Rows<'s, 'a> {
    sheet: &'s Sheet<'a>,
    records: Records<'a>,
    record: Record<'a>,
}

struct Row<'r, 'a> {
    start: usize,
    cells: Result<&'r [Value<'a>], Problem>,
}

/// A value that only borrows its text. It skips the destructor of [`Value`], which is too large to inline.
struct PlainCell<'a>(ManuallyDrop<Value<'a>>);

impl<'a> PlainCell<'a> {
    #[inline(always)]
    fn new(field: Option<&'a str>) -> Self {
        Self(ManuallyDrop::new(match field {
            Some(text) => Value::Cell(text.into()),
            None => Value::Null,
        }))
    }
}

impl<'a> Borrow<Value<'a>> for PlainCell<'a> {
    fn borrow(&self) -> &Value<'a> {
        &self.0
    }
}

impl<'a> Sheet<'a> {
    /// `None` if the text is blank.
    pub(crate) fn new(
        text: &'a str,
        options: &ReadOptions,
        limits: &Limits,
    ) -> Result<Option<Self>, Error> {
        let dialect = Dialect::detect(text, options, limits)?;
        if dialect.is_some() && !text.contains(['\n', '\r']) {
            return Err(malformed(
                "the body is one line, so it has no rows; `curl -d` removes line ends, use --data-binary",
            ));
        }
        Ok(dialect.map(|dialect| Self { text, dialect }))
    }

    pub(crate) fn decode(&self, target: &Target, on_error: OnError) -> Result<Decoded, Error> {
        if self.dialect.delimiter != b';'
            && let Some(decoded) =
                self.decode_with(RowsBuilder::new(target), target, on_error, true)?
        {
            return Ok(decoded);
        }
        let mut survey = Survey::default();
        let fields = target.schema.fields();
        survey.observe(self, fields, target.conventions, &target.limits)?;
        let found: HashMap<_, _> = survey
            .conventions()
            .map(|(name, _, conventions)| (name, conventions))
            .collect();
        let builder = RowsBuilder::with_conventions(target, |name| {
            found.get(name).copied().unwrap_or_default()
        });
        let decoded = self.decode_with(builder, target, on_error, false)?;
        Ok(decoded.unwrap_or_default())
    }

    /// With `only_plain`, gives up with `None` at the first value in another text format.
    fn decode_with(
        &self,
        mut builder: RowsBuilder,
        target: &Target,
        on_error: OnError,
        only_plain: bool,
    ) -> Result<Option<Decoded>, Error> {
        let names = self.column_names(target.schema.fields())?;
        let place = |name: &String| target.schema.fields().find(name).map(|(place, _)| place);
        let places: Vec<_> = names.iter().map(place).collect();
        let is_wanted = |field: &usize| {
            places[*field].is_none() && target.unknown_fields != UnknownFields::Ignore
        };
        let unknown: Vec<_> = (0..names.len()).filter(is_wanted).collect();
        let mut tally = Tally::of_text(self.text, on_error);
        let mut left_out = BTreeSet::new();
        let mut rows = self.rows();
        let mut fields = Vec::new();
        loop {
            // Most lines need none of what follows.
            while unknown.is_empty()
                && let Some(start) = rows.next_plain_row(&mut fields)
            {
                let placed = places.iter().zip(&fields);
                let cells =
                    placed.filter_map(|(place, field)| Some(((*place)?, PlainCell::new(*field))));
                let problem = builder.push_placed(cells)?;
                if only_plain && builder.context.has_respelled {
                    return Ok(None);
                }
                tally.count(start, problem)?;
            }
            let Some(Row { start, cells }) = rows.next_row()? else {
                break;
            };
            let mut push = |cells: &[Value<'_>]| {
                for field in &unknown {
                    match cells.get(*field).and_then(Value::as_text).map(str::trim) {
                        None | Some("") => {}
                        Some(marker) if text_format::is_missing(marker) => {
                            left_out.extend([*field])
                        }
                        Some(_) => {
                            let refusal = builder.context.unknown_field(&names[*field]).err();
                            return refusal.map(ValueError::into_problem).transpose();
                        }
                    }
                }
                let placed = places.iter().zip(cells);
                builder.push_placed(placed.filter_map(|(place, cell)| Some(((*place)?, cell))))
            };
            let problem = match cells {
                Ok(cells) => push(cells)?,
                Err(problem) => Some(problem),
            };
            if only_plain && builder.context.has_respelled {
                return Ok(None);
            }
            tally.count(start, problem)?;
        }
        let mut decoded = tally.finish(vec![builder.finish()?]);
        decoded.left_out = left_out.iter().map(|field| names[*field].clone()).collect();
        Ok(Some(decoded))
    }

    /// The header's names, each replaced by that of its column among `known`. A name that differs from a
    /// single column's only in case counts as that.
    fn column_names(&self, known: &Fields) -> Result<Vec<String>, Error> {
        let names = &self.dialect.names;
        let folded = |name: &str| name.to_lowercase().replace('.', "_");
        let mut by_case: HashMap<String, (Vec<&FieldRef>, usize)> = HashMap::new();
        for column in known {
            by_case
                .entry(folded(column.name()))
                .or_default()
                .0
                .push(column);
        }
        for name in names {
            by_case.entry(folded(name)).or_default().1 += 1;
        }
        let column = |name: &String| {
            let found = match (column_for(known, name), by_case.get(&folded(name))) {
                (Some((_, column)), _) => Some(column),
                (None, Some((columns, 1))) if columns.len() == 1 => Some(columns[0])
                    .filter(|column| !name.contains('.') || takes_dotted_name(column)),
                _ => None,
            };
            found.map_or(name, |column| column.name()).clone()
        };
        let (columns, mut seen): (Vec<_>, _) = (names.iter().map(column).collect(), HashSet::new());
        match columns.iter().find(|name| !seen.insert(*name)) {
            Some(twice) => Err(Error::named_twice(twice)),
            None => Ok(columns),
        }
    }

    /// Whether this line repeats the header, as in files that were joined with `cat`.
    #[inline]
    fn repeats_header(&self, line: std::ops::Range<usize>) -> bool {
        let (bytes, dialect) = (self.text.as_bytes(), &self.dialect);
        let line = &bytes[line];
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        dialect.width > 1 && *line == bytes[dialect.header.clone()]
    }

    fn rows(&self) -> Rows<'_, 'a> {
        Rows {
            sheet: self,
            records: self.dialect.records(self.text, self.dialect.header.end),
            record: Record::default(),
        }
    }
}

impl<'a> Rows<'_, 'a> {
    /// Returns where the row starts. `None` if the next line needs [`Self::next_row`].
    #[inline]
    fn next_plain_row(&mut self, fields: &mut Vec<Option<&'a str>>) -> Option<usize> {
        let (mut ahead, width) = (self.records.clone(), self.sheet.dialect.names.len());
        let start = ahead.position();
        ahead.read_plain(fields, width)?;
        let is_row = fields.len() == width
            && fields.iter().any(Option::is_some)
            && !self.sheet.repeats_header(start..ahead.position());
        is_row.then(|| self.records = ahead).map(|()| start)
    }

    #[inline]
    fn next_row(&mut self) -> Result<Option<Row<'_, 'a>>, Error> {
        let Sheet { text, dialect } = self.sheet;
        loop {
            if !self.records.read(&mut self.record) {
                return Ok(None);
            }
            let line = self.record.start..self.records.position();
            if !self.sheet.repeats_header(line) {
                break;
            }
        }
        let (start, cells) = (self.record.start, self.record.cells.as_slice());
        let cells = match self.record.flaw {
            Some(Flaw::UnclosedQuote) => {
                let line = Lines::new(text).at(start);
                let reason = "invalid CSV: a quote is never closed, in the row".into();
                return Err(Error::Syntax { reason, line });
            }
            Some(Flaw::TextAfterQuote) => Err(Problem::new(
                "a quoted field does not end at its closing quote",
            )),
            None if cells.len() >= dialect.width && self.record.width() <= dialect.names.len() => {
                Ok(cells)
            }
            _ => Err(Problem::new(format!(
                "expected {} fields as in the header, found {}; if the header or the delimiter was mistaken, set `header_line` or `delimiter`",
                dialect.width,
                cells.len()
            ))),
        };
        Ok(Some(Row { start, cells }))
    }
}
