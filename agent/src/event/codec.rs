//! How a frame's payload is compressed. This is the largest cost on the path.

use std::cell::RefCell;

use anyhow::Result;
use bytes::Bytes;
use lz4::block::CompressionMode::FAST;
use zstd::bulk::{Compressor, Decompressor};

/// In the order of how much they compress. The numbers are part of the frame's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Codec {
    /// For frames that stay on this machine, where a copy costs less than compression.
    Plain = 0,
    #[default]
    Lz4 = 1,
    Zstd = 2,
}

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::new(Compressor::new(1).expect("a valid level"));
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
    /// Kept at its size, so that it is not cleared for each frame.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::default();
}

impl Codec {
    pub(super) fn from_number(number: u8) -> Option<Codec> {
        [Codec::Plain, Codec::Lz4, Codec::Zstd].into_iter().find(|codec| *codec as u8 == number)
    }

    pub(super) fn compress(self, payload: &[u8], out: &mut Vec<u8>) {
        const KEPT: usize = 2 << 20;
        let bound = lz4::block::compress_bound(payload.len()).expect("a frame is far below 2 GiB");
        let bound = bound.max(zstd::zstd_safe::compress_bound(payload.len()));
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(scratch.len().max(bound), 0);
            let size = match self {
                Codec::Plain => return out.extend_from_slice(payload),
                Codec::Lz4 => lz4::block::compress_to_buffer(payload, Some(FAST(4)), false, scratch).ok(),
                Codec::Zstd => {
                    COMPRESSOR.with_borrow_mut(|zstd| zstd.compress_to_buffer(payload, &mut scratch[..]).ok())
                }
            };
            out.extend_from_slice(&scratch[..size.expect("there is room for the bound")]);
            scratch.truncate(KEPT);
            scratch.shrink_to(KEPT);
        })
    }

    /// Fails if the payload is larger than `size`.
    pub(super) fn decompress(self, packed: Bytes, size: usize) -> Result<Bytes> {
        Ok(match self {
            Codec::Plain => packed,
            Codec::Lz4 => lz4::block::decompress(&packed, Some(size.try_into()?))?.into(),
            Codec::Zstd => DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(&packed, size))?.into(),
        })
    }
}
