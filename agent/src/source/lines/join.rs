//! Joins lines into events: the pieces that a container runtime cut, and multiline records.

use serde::{Deserialize, Serialize};

use super::{Container, Multiline, UNTERMINATED, push_piece, push_within};
use crate::event::{Attribute, Batch, BatchBuilder, Shared, is_piece};

#[derive(Clone)]
pub struct Joiner {
    container: Option<Container>,
    multiline: Option<Multiline>,
    limit: usize,
}

/// An event that may get longer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Open {
    is_open: bool,
    body: Vec<u8>,
    note: Vec<u8>,
}

impl Open {
    fn begin(&mut self, note: &[u8]) {
        self.is_open = true;
        self.note.extend_from_slice(note);
    }

    fn extend(&mut self, text: &[u8], limit: usize, out: &mut BatchBuilder) {
        self.body.extend_from_slice(text);
        while self.body.len() > limit {
            let rest = push_piece(limit, &self.body, &self.note, out).len();
            self.body.drain(..self.body.len() - rest);
        }
    }

    fn close(&mut self, then: impl FnOnce(&[u8], &[u8])) {
        if std::mem::take(&mut self.is_open) {
            then(&self.body, &self.note);
            self.body.clear();
            self.note.clear();
        }
    }
}

/// What one stream has open, for standard output and for standard error.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Joining {
    lines: [Open; 2],
    records: [Open; 2],
}

impl Joining {
    pub fn has_record(&self) -> bool {
        self.records.iter().any(|open| open.is_open)
    }

    pub fn is_empty(&self) -> bool {
        !self.has_record() && self.lines.iter().all(|open| !open.is_open)
    }

    /// Closes the open records, and with `lines_too` the lines whose last piece never came.
    pub fn release(&mut self, lines_too: bool, shared: Shared) -> Batch {
        let mut out = BatchBuilder::default();
        self.records.iter_mut().for_each(|open| open.close(|body, note| out.push(body, note)));
        for open in self.lines.iter_mut().filter(|_| lines_too) {
            open.close(|body, note| out.push(body, &[note, &Attribute::packed([UNTERMINATED])].concat()));
        }
        out.finish(shared)
    }
}

impl Joiner {
    /// `None` if lines are events as they are.
    pub fn new(container: Option<Container>, multiline: Option<Multiline>, limit: usize) -> Option<Joiner> {
        (container.is_some() || multiline.is_some()).then_some(Joiner { container, multiline, limit })
    }

    pub fn join(&self, joining: &mut Joining, lines: Batch) -> Batch {
        let (mut out, mut note) = (BatchBuilder::with_capacity(lines.bodies.data().len()), Vec::new());
        for line in lines.events() {
            let Some(piece) = self.container.and_then(|container| container.unwrap(line.body)) else {
                self.add_line(&mut joining.records[0], line.body, line.note, &mut out);
                continue;
            };
            let (open, record) =
                (&mut joining.lines[usize::from(piece.stderr)], &mut joining.records[usize::from(piece.stderr)]);
            note.clear();
            Attribute::Timestamp(piece.time).pack(&mut note);
            Attribute::Header(b"stream", if piece.stderr { b"stderr" } else { b"stdout" }).pack(&mut note);
            if !open.is_open && !piece.partial {
                self.add_line(record, &piece.text, &note, &mut out);
                continue;
            }
            if !open.is_open {
                open.begin(&note);
            }
            if open.body.len() + piece.text.len() > self.limit {
                record.close(|body, note| out.push(body, note));
            }
            open.extend(&piece.text, self.limit, &mut out);
            if !piece.partial {
                open.close(|body, note| self.add_line(record, body, note, &mut out));
            }
        }
        out.finish(lines.shared)
    }

    #[inline]
    fn add_line(&self, record: &mut Open, line: &[u8], note: &[u8], out: &mut BatchBuilder) {
        let Some(multiline) = &self.multiline else { return push_within(self.limit, line, note, out) };
        // The pieces of an over-long line are marked as such, and joining would undo that.
        if record.is_open && !is_piece(&record.note) && !is_piece(note) && multiline.continues(&record.body, line) {
            record.body.push(b'\n');
        } else {
            record.close(|body, note| out.push(body, note));
            record.begin(note);
        }
        record.extend(line, self.limit, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::tests::{batch, texts};

    /// Feeds one line at a time, through the stored form, as across restarts.
    fn join(container: Option<Container>, multiline: Option<Multiline>, text: &str) -> Vec<Batch> {
        let (joiner, mut joining, mut batches) =
            (Joiner::new(container, multiline, 1000).unwrap(), Joining::default(), Vec::new());
        for line in text.split('\n') {
            batches.push(joiner.join(&mut joining, batch("c", &[line])));
            joining = postcard::from_bytes(&postcard::to_stdvec(&joining).unwrap()).unwrap();
        }
        batches.push(joining.release(true, Shared::default()));
        batches
    }

    fn assert_records(multiline: Multiline, records: &[&str]) {
        assert_eq!(texts(&join(None, Some(multiline), &records.join("\n"))), records);
    }

    #[test]
    fn a_start_pattern_opens_each_record() {
        assert_records(Multiline::Start("^\\d".parse().unwrap()), &["stray\nlines", "1 a\nb\n", "2 c"]);
    }

    #[test]
    fn java_traces_stay_whole() {
        let logged = "12:00 ERROR boom\njava.lang.IllegalStateException: x\n\tat a.B.c(B.java:1)\nCaused by: java.io.IOException\n\t... 3 more";
        assert_records(
            Multiline::Java,
            &["12:00 INFO hi", logged, "java.lang.Error\n\tat a.B.c(B.java:1)", "12:01 INFO bye"],
        );
    }

    #[test]
    fn python_traces_stay_whole() {
        let trace = "Traceback (most recent call last):\n  File \"a.py\", line 1\n    x()\nKeyError: 'k'";
        let chained = format!(
            "ERROR:root:boom\n{trace}\n\nDuring handling of the above exception, another exception occurred:\n\n{trace}"
        );
        assert_records(Multiline::Python, &["INFO hi", trace, "INFO next", &chained, "INFO bye"]);
    }

    #[test]
    fn go_panics_stay_whole() {
        let panic = "panic: oh\n[signal SIGSEGV: x]\n\ngoroutine 1 [running]:\nmain.(*T).f(0x1, {0x2})\n\t/a.go:1 +0x1d\ncreated by main.main\n\t/a.go:2\nexit status 2";
        assert_records(Multiline::Go, &["listening", "call(x)", panic, "restarted"]);
    }

    #[test]
    fn partial_container_lines_are_joined_per_stream() {
        let cri = "2026-01-01T00:00:01Z stdout P a \n2026-01-01T00:00:02Z stderr F oops\n2026-01-01T00:00:03Z stdout F b\n2026-01-01T00:00:04Z stdout F\nnoise";
        let batches = join(Some(Container::Cri), None, cri);
        assert_eq!(texts(&batches), ["oops", "a b", "", "noise"]);
        let joined = batches.iter().flat_map(Batch::events).nth(1).unwrap();
        assert_eq!((joined.timestamp(), joined.header(b"stream")), (1_767_225_601_000_000_000, Some(&b"stdout"[..])));

        let docker = r#"{"log":"a \"q\"","stream":"stdout","time":"2026-01-01T00:00:01Z"}
{"log":"\u00e9\n","stream":"stdout","time":"2026-01-01T00:00:02Z"}"#;
        assert_eq!(texts(&join(Some(Container::Docker), None, docker)), ["a \"q\"é"]);
    }

    #[test]
    fn an_endless_record_is_split_and_nothing_is_lost() {
        let text = format!("1{}", "\n more".repeat(500));
        let pieces = texts(&join(None, Some(Multiline::Java), &text));
        assert_eq!((pieces.len(), pieces.concat()), (4, text));
    }
}
