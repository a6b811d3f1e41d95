//! An event as one line of JSON.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Event, Shared, to_timestamp};

#[derive(Default)]
pub struct JsonWriter {
    /// All but the body of the last event that had no note, and what it was made from.
    head: Vec<u8>,
    head_of: Option<Shared>,
}

impl JsonWriter {
    pub fn write_line(&mut self, event: &Event, out: &mut Vec<u8>) {
        self.write(event, out);
        out.push(b'\n');
    }

    /// A body that is not UTF-8 goes into `body_base64` in place of `body`, so that no byte is lost.
    pub fn write(&mut self, event: &Event, out: &mut Vec<u8>) {
        if !event.note.is_empty() {
            write_head(event, out);
        } else {
            if self.head_of.as_ref() != Some(event.shared) {
                self.head.clear();
                write_head(event, &mut self.head);
                self.head_of = Some(event.shared.detached());
            }
            out.extend_from_slice(&self.head);
        }
        match std::str::from_utf8(event.body) {
            Ok(text) => {
                out.extend_from_slice(b"\"body\":");
                write_string(text, out);
            }
            Err(_) => {
                out.extend_from_slice(b"\"body_base64\":");
                write_string(&BASE64_STANDARD.encode(event.body), out);
            }
        }
        out.push(b'}');
    }
}

fn write_head(event: &Event, out: &mut Vec<u8>) {
    let text = |bytes, out: &mut Vec<u8>| write_string(&String::from_utf8_lossy(bytes), out);
    out.extend_from_slice(b"{\"timestamp\":\"");
    let printer = jiff::fmt::temporal::DateTimePrinter::new();
    printer.print_timestamp(&to_timestamp(event.timestamp()), &mut *out).expect("printing into memory does not fail");
    out.extend_from_slice(b"\",\"category\":");
    text(event.category(), out);
    out.extend_from_slice(b",\"headers\":{");
    let mut headers = Vec::with_capacity(8);
    event.collect_headers(&mut headers);
    for (index, (name, value)) in headers.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        text(name, out);
        out.push(b':');
        text(value, out);
    }
    out.extend_from_slice(b"},");
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("writing into memory does not fail");
}
