//! Reads JSON and NDJSON into values.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, Peek};

use super::flat;
use super::lines::Lines;
use crate::{Error, Limits, MAX_VALUES_PER_ROW, OnError, Problem, Value};

/// A row has room for this many fields from the start. They fit the allocator's fastest size class.
const TYPICAL_FIELDS: usize = 12;

/// Parses a document that holds exactly one JSON value. Python's bare `NaN` and `Infinity` pass.
pub fn parse_json<'a>(bytes: &'a [u8], limits: &Limits) -> Result<Value<'a>, Error> {
    let (text, mut fields) = (utf8(bytes)?, Vec::new());
    if text.starts_with('{') && limits.nesting > 0 {
        fields.reserve(TYPICAL_FIELDS);
        if flat::read_row(text, &mut fields) == Some(text.len()) {
            return Ok(Value::Object(fields));
        }
        fields.clear();
    }
    let mut parser = Parser::new(text, limits);
    parser.spare_fields = fields;
    let value = parser.next_row().map_err(|stop| parser.explain(stop))?;
    let end = parser.reader.finish();
    end.map_err(|error| parser.explain(error.into()))?;
    Ok(value)
}

/// Whether the text is one value of strict JSON.
pub(crate) fn is_document(text: &str) -> bool {
    let mut reader = Jiter::new(text.as_bytes());
    reader.next_skip().and_then(|()| reader.finish()).is_ok()
}

pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, Error> {
    std::str::from_utf8(bytes)
        .map_err(|error| Error::Malformed(format!("JSON must be UTF-8: {error}")))
}

/// Calls `visit` with the position of each row of one array of rows, or of rows that follow one
/// another. In NDJSON, a line that is not JSON can be skipped like any other bad row.
pub(crate) fn for_each_row(
    text: &str,
    limits: &Limits,
    on_error: OnError,
    mut visit: impl FnMut(usize, Result<&Value<'_>, Problem>) -> Result<(), Error>,
) -> Result<(), Error> {
    if text.bytes().take(2).any(|byte| byte == 0) {
        let advice = "invalid JSON: it has zero bytes; if it is in UTF-16, set `encoding`";
        return Err(Error::Malformed(advice.into()));
    }
    let mut parser = Parser::new(text, limits);
    if parser.reader.peek().is_ok_and(|first| first == Peek::Array) {
        let visited = parser.array_of_rows(&mut visit);
        return visited.map_err(|stop| parser.explain(stop));
    }
    let mut is_by_line = None;
    while parser.reader.peek().is_ok() {
        let start = parser.position();
        match parser.next_row_of_sequence() {
            Ok(row) => {
                visit(start, Ok(&row))?;
                parser.recycle(row);
            }
            Err(Stop::Syntax(error))
                if on_error == OnError::Skip
                    && *is_by_line.get_or_insert_with(|| is_one_row_per_line(text)) =>
            {
                let reason = format!("invalid JSON: {}", error.error_type);
                visit(start, Err(Problem::new(reason)))?;
                let line_length = text[start..].find('\n');
                parser.go_to(line_length.map_or(text.len(), |length| start + length));
            }
            Err(stop) => return Err(parser.explain(stop)),
        }
    }
    Ok(())
}

/// Skipping a line of an indented document would make rows of the objects inside it.
fn is_one_row_per_line(text: &str) -> bool {
    let (mut rows, mut all) = (0, 0);
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        rows += usize::from(line.starts_with('{') && line.ends_with('}'));
        all += 1;
    }
    rows > 0 && rows * 2 >= all && !text.contains("\n  {") && !text.contains("\n\t{")
}

enum Stop {
    Syntax(JiterError),
    Refused(Error),
}

impl From<JiterError> for Stop {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

struct Parser<'a> {
    whole: &'a str,
    /// The end of `whole` that the reader reads.
    text: &'a str,
    reader: Jiter<'a>,
    max_nesting: usize,
    values_in_row: usize,
    short_cut_credit: usize,
    /// The last row's allocation, for the next.
    spare_fields: Vec<(Cow<'a, str>, Value<'a>)>,
}

impl<'a> Parser<'a> {
    fn new(whole: &'a str, limits: &Limits) -> Self {
        let text = whole.trim_start_matches('\u{feff}');
        Self {
            whole,
            text,
            reader: Jiter::new(text.as_bytes()).with_allow_inf_nan(),
            max_nesting: limits.nesting,
            values_in_row: 0,
            short_cut_credit: 16,
            spare_fields: Vec::new(),
        }
    }

    fn position(&self) -> usize {
        self.whole.len() - self.text.len() + self.reader.current_index()
    }

    fn go_to(&mut self, position: usize) {
        self.text = &self.whole[position..];
        self.reader = Jiter::new(self.text.as_bytes()).with_allow_inf_nan();
    }

    fn array_of_rows(
        &mut self,
        visit: &mut impl FnMut(usize, Result<&Value<'_>, Problem>) -> Result<(), Error>,
    ) -> Result<(), Stop> {
        let mut next = self.reader.known_array()?;
        while next.is_some() {
            let (start, row) = (self.position(), self.next_row()?);
            visit(start, Ok(&row)).map_err(Stop::Refused)?;
            self.recycle(row);
            next = self.reader.array_step()?;
        }
        Ok(self.reader.finish()?)
    }

    fn recycle(&mut self, row: Value<'a>) {
        if let Value::Object(mut fields) = row {
            for (_, value) in fields.drain(..) {
                // These own nothing, and the destructor of `Value` is too large to inline.
                if matches!(value, Value::Number(_) | Value::Quoted(Cow::Borrowed(_))) {
                    std::mem::forget(value);
                }
            }
            self.spare_fields = fields;
        }
    }

    /// Stops trying the fast path once it has failed often.
    #[inline]
    fn next_row_of_sequence(&mut self) -> Result<Value<'a>, Stop> {
        if self.short_cut_credit > 0 && self.max_nesting > 0 {
            let start = self.position();
            if let Some(length) = flat::read_row(&self.whole[start..], &mut self.spare_fields) {
                self.go_to(start + length);
                self.short_cut_credit += 1;
                return Ok(Value::Object(std::mem::take(&mut self.spare_fields)));
            }
            self.spare_fields.clear();
            self.short_cut_credit -= 1;
        }
        self.next_row()
    }

    fn next_row(&mut self) -> Result<Value<'a>, Stop> {
        self.values_in_row = 0;
        self.value(0)
    }

    fn value(&mut self, depth: usize) -> Result<Value<'a>, Stop> {
        self.values_in_row += 1;
        if depth > self.max_nesting || self.values_in_row > MAX_VALUES_PER_ROW {
            return Err(Stop::Refused(Error::TooLarge(format!(
                "a row may nest {} deep and hold {MAX_VALUES_PER_ROW} values",
                self.max_nesting
            ))));
        }
        let text = self.text;
        Ok(match self.reader.peek()? {
            Peek::Null => self.reader.known_null().map(|()| Value::Null)?,
            flag @ (Peek::True | Peek::False) => Value::Bool(self.reader.known_bool(flag)?),
            Peek::String => Value::Quoted(rebind(text, self.reader.known_str()?)),
            Peek::Array => {
                let mut items = Vec::new();
                let mut next = self.reader.known_array()?;
                while next.is_some() {
                    items.push(self.value(depth + 1)?);
                    next = self.reader.array_step()?;
                }
                Value::List(items)
            }
            Peek::Object => {
                let mut fields = std::mem::take(&mut self.spare_fields);
                fields.reserve(if depth == 0 { TYPICAL_FIELDS } else { 0 });
                let mut next = self.reader.known_object()?.map(|name| rebind(text, name));
                while let Some(name) = next {
                    fields.push((name, self.value(depth + 1)?));
                    next = self.reader.next_key()?.map(|name| rebind(text, name));
                }
                Value::Object(fields)
            }
            first => {
                let start = self.reader.current_index();
                self.reader.known_number_bytes(first)?;
                match &text[start..self.reader.current_index()] {
                    "NaN" => Value::Float64(f64::NAN),
                    "Infinity" => Value::Float64(f64::INFINITY),
                    "-Infinity" => Value::Float64(f64::NEG_INFINITY),
                    digits => Value::Number(digits),
                }
            }
        })
    }

    fn explain(&self, stop: Stop) -> Error {
        let error = match stop {
            Stop::Refused(error) => return error,
            Stop::Syntax(error) => error,
        };
        let position = (self.whole.len() - self.text.len() + error.index).min(self.whole.len());
        let line = Lines::new(self.whole).at(position);
        let before = &self.whole.as_bytes()[..position];
        let column = position - memchr::memrchr(b'\n', before).map_or(0, |end| end + 1) + 1;
        let reason = format!("invalid JSON: {}, in column {column}", error.error_type);
        Error::Syntax { reason, line }
    }
}

/// The reader lends a string only until its next call. One without escapes lies in the document,
/// and can be borrowed from there instead.
#[inline]
fn rebind<'a>(document: &'a str, lent: &str) -> Cow<'a, str> {
    let start = (lent.as_ptr() as usize).wrapping_sub(document.as_ptr() as usize);
    match document.get(start..start.saturating_add(lent.len())) {
        Some(same) => Cow::Borrowed(same),
        None => Cow::Owned(lent.to_owned()),
    }
}
