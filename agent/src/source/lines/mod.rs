//! From bytes to events, for every source that reads lines.
//!
//! What is left over between reads is plain data, so a source that can resume commits it with
//! its offset, and a line or a record that spans a restart still comes out whole.

mod container;
mod join;
mod multiline;
mod split;

pub use container::Container;
pub use join::{Joiner, Joining};
pub use multiline::Multiline;
pub use split::{Charset, Held, Splitter};

use crate::event::{Attribute, BatchBuilder, PARTIAL};
use crate::observe::metrics;

/// On a line that was given up waiting for its newline.
pub const UNTERMINATED: Attribute = Attribute::Header(b"unterminated", b"true");

/// Adds a body, in marked pieces if it is longer than `limit`.
#[inline]
pub fn push_within(limit: usize, mut body: &[u8], note: &[u8], out: &mut BatchBuilder) {
    while body.len() > limit {
        body = push_piece(limit, body, note, out);
    }
    out.push(body, note);
}

/// Adds the first piece of an over-long body, and returns the rest.
#[cold]
fn push_piece<'a>(limit: usize, body: &'a [u8], note: &[u8], out: &mut BatchBuilder) -> &'a [u8] {
    let (piece, rest) = body.split_at(utf8_boundary(body, limit));
    metrics::SPLIT.with(&[]).add(1);
    crate::observe::warn_rarely(
        "long lines",
        format_args!("a line longer than max_event_size ({limit} bytes) is split"),
    );
    out.push(piece, &[note, &Attribute::packed([PARTIAL])].concat());
    rest
}

/// The last place up to `limit` that is not inside a character, if the text is UTF-8 there.
fn utf8_boundary(text: &[u8], limit: usize) -> usize {
    (limit.saturating_sub(3).max(1)..=limit).rev().find(|at| text[*at] & 0xc0 != 0x80).unwrap_or(limit)
}
