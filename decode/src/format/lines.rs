//! Line numbers. A line ends with LF, CRLF or CR.

use memchr::memchr2_iter;

/// Tells the lines of positions that never go backwards, reading the text once.
#[derive(Debug)]
pub(crate) struct Lines<'a> {
    text: &'a str,
    position: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self {
            text,
            position: 0,
            line: 1,
        }
    }

    /// Counted from 1.
    pub(crate) fn at(&mut self, position: usize) -> usize {
        let bytes = self.text.as_bytes();
        self.line += ends(bytes, self.position..position).count();
        self.position = position;
        self.line
    }
}

/// The end of the text if it has fewer lines.
pub(crate) fn start_of_line(text: &str, line: usize) -> usize {
    let Some(earlier) = line.checked_sub(2) else {
        return 0;
    };
    ends(text.as_bytes(), 0..text.len())
        .nth(earlier)
        .map_or(text.len(), |end| end + 1)
}

/// The last byte of each line.
fn ends(bytes: &[u8], range: std::ops::Range<usize>) -> impl Iterator<Item = usize> {
    let start = range.start;
    memchr2_iter(b'\n', b'\r', &bytes[range])
        .map(move |found| start + found)
        .filter(|at| !bytes[*at..].starts_with(b"\r\n"))
}
