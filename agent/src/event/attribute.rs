//! What an event has besides its body, packed as a list in which later entries win.

use super::Nanos;
use super::packing::{put_bytes, take_array, take_bytes};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attribute<'a> {
    Category(&'a [u8]),
    Timestamp(Nanos),
    Header(&'a [u8], &'a [u8]),
    NoHeader(&'a [u8]),
}

impl<'a> Attribute<'a> {
    #[inline]
    pub fn pack(self, out: &mut Vec<u8>) {
        match self {
            Attribute::Category(name) => {
                out.push(0);
                put_bytes(out, name);
            }
            Attribute::Timestamp(time) => {
                out.push(1);
                out.extend_from_slice(&time.to_le_bytes());
            }
            Attribute::Header(name, value) => {
                out.push(2);
                put_bytes(out, name);
                put_bytes(out, value);
            }
            Attribute::NoHeader(name) => {
                out.push(3);
                put_bytes(out, name);
            }
        }
    }

    pub fn packed(attributes: impl IntoIterator<Item = Attribute<'a>>) -> Vec<u8> {
        let mut out = Vec::new();
        attributes.into_iter().for_each(|attribute| attribute.pack(&mut out));
        out
    }
}

/// Reads packed attributes, up to the first malformed one.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    #[inline]
    pub fn category(self) -> Option<&'a [u8]> {
        self.fold(None, |found, attribute| match attribute {
            Attribute::Category(name) => Some(name),
            _ => found,
        })
    }

    #[inline]
    pub fn timestamp(self) -> Option<Nanos> {
        self.fold(None, |found, attribute| match attribute {
            Attribute::Timestamp(time) => Some(time),
            _ => found,
        })
    }

    /// Packs these and then `changes`, leaving out the values that those replace: an interceptor
    /// may have replaced them because they are secret.
    #[inline]
    pub fn pack_changed(self, changes: &[u8], out: &mut Vec<u8>) {
        if changes.is_empty() {
            return out.extend_from_slice(self.0);
        }
        let stays = |attribute: &Attribute| match attribute {
            Attribute::Header(name, _) => Attributes(changes).header(name).is_none(),
            _ => true,
        };
        self.filter(stays).for_each(|attribute| attribute.pack(out));
        out.extend_from_slice(changes);
    }

    /// `Some(None)` if the header was removed, `None` if it is not mentioned.
    pub fn header(self, wanted: &[u8]) -> Option<Option<&'a [u8]>> {
        self.fold(None, |found, attribute| match attribute {
            Attribute::Header(name, value) if name == wanted => Some(Some(value)),
            Attribute::NoHeader(name) if name == wanted => Some(None),
            _ => found,
        })
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = Attribute<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Attribute<'a>> {
        let rest = &mut self.0;
        Some(match rest.split_off_first()? {
            0 => Attribute::Category(take_bytes(rest)?),
            1 => Attribute::Timestamp(Nanos::from_le_bytes(take_array(rest)?)),
            2 => Attribute::Header(take_bytes(rest)?, take_bytes(rest)?),
            3 => Attribute::NoHeader(take_bytes(rest)?),
            _ => return None,
        })
    }
}
