//! Many bodies in one buffer, each followed by a newline.
//!
//! That is how log files hold them, so a read becomes a batch, and a batch a write, with no
//! work per line. Offsets are kept only when some body has a newline of its own.

use std::sync::Arc;

use bytes::Bytes;
use memchr::{Memchr, memchr_iter};

#[derive(Clone, Debug, Default)]
pub struct Bodies {
    data: Bytes,
    count: usize,
    /// Where each body's closing newline is.
    ends: Option<Arc<[u32]>>,
}

fn newlines(data: &[u8]) -> usize {
    memchr_iter(b'\n', data).count()
}

impl Bodies {
    /// One body per line; `None` if the last line is not closed.
    pub fn from_lines(data: Bytes) -> Option<Bodies> {
        let closed = data.last().is_none_or(|last| *last == b'\n');
        closed.then(|| Bodies { count: newlines(&data), data, ends: None })
    }

    /// Bodies that end at `ends`; `None` unless those rise and name newlines, the last included.
    pub fn from_parts(data: Bytes, ends: &[u32]) -> Option<Bodies> {
        let mut start = 0;
        for end in ends.iter().map(|end| *end as usize) {
            if end < start || data.get(end) != Some(&b'\n') {
                return None;
            }
            start = end + 1;
        }
        (start == data.len()).then(|| Bodies::trusting(data, ends))
    }

    fn trusting(data: Bytes, ends: &[u32]) -> Bodies {
        let count = ends.len();
        Bodies { ends: (newlines(&data) != count).then(|| ends.into()), data, count }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn data(&self) -> &Bytes {
        &self.data
    }

    pub(super) fn explicit_ends(&self) -> Option<&[u32]> {
        self.ends.as_deref()
    }

    /// The offset of each body's closing newline.
    pub fn ends(&self) -> impl Iterator<Item = usize> {
        match &self.ends {
            Some(ends) => Ends::Listed(ends.iter()),
            None => Ends::Found(memchr_iter(b'\n', &self.data)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let (data, mut start) = (&self.data[..], 0);
        self.ends().map(move |end| &data[std::mem::replace(&mut start, end + 1)..end])
    }

    /// Removes and returns the first `count` bodies, without copying them.
    pub fn split_to(&mut self, count: usize) -> Bodies {
        if count >= self.count {
            return std::mem::take(self);
        }
        let size = self.ends().take(count).last().map_or(0, |end| end + 1);
        let mut first = Bodies { data: self.data.split_to(size), count, ends: None };
        if let Some(ends) = self.ends.take() {
            first.ends = Some(ends[..count].into());
            self.ends = Some(ends[count..].iter().map(|end| end - size as u32).collect());
        }
        self.count -= count;
        first
    }
}

enum Ends<'a> {
    Listed(std::slice::Iter<'a, u32>),
    Found(Memchr<'a>),
}

impl Iterator for Ends<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        match self {
            Ends::Listed(ends) => ends.next().map(|end| *end as usize),
            Ends::Found(newlines) => newlines.next(),
        }
    }
}

#[derive(Default)]
pub struct BodiesBuilder {
    data: Vec<u8>,
    ends: Vec<u32>,
}

impl BodiesBuilder {
    pub fn with_capacity(bytes: usize) -> BodiesBuilder {
        BodiesBuilder { data: Vec::with_capacity(bytes), ends: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, body: &[u8]) {
        self.data.reserve(body.len() + 1);
        self.write(|out| out.extend_from_slice(body));
    }

    /// Adds the body that `write` appends.
    #[inline]
    pub fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.data);
        self.ends.push(self.data.len() as u32);
        self.data.push(b'\n');
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn size(&self) -> usize {
        self.data.len()
    }

    pub fn finish(mut self) -> Bodies {
        // Queues are measured by length, so a mostly empty buffer must not wait in one.
        if self.data.len() < self.data.capacity() / 4 {
            self.data.shrink_to_fit();
        }
        Bodies::trusting(self.data.into(), &self.ends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_with_newlines_keep_their_bounds_when_split() {
        let mut builder = BodiesBuilder::default();
        ["a\nb", "", "c\n"].iter().for_each(|body| builder.push(body.as_bytes()));
        let mut rest = builder.finish();
        let first = rest.split_to(1);
        assert_eq!(first.iter().collect::<Vec<_>>(), [b"a\nb"]);
        assert_eq!(rest.iter().collect::<Vec<_>>(), [&b""[..], b"c\n"]);
    }

    #[test]
    fn offsets_that_do_not_fit_the_data_are_refused() {
        let fits = |ends: &[u32]| Bodies::from_parts("a\nb\n".into(), ends).is_some();
        assert!(fits(&[1, 3]) && fits(&[3]));
        assert!(!fits(&[1]) && !fits(&[3, 1]) && !fits(&[1, 9]) && !fits(&[2, 3]));
    }
}
