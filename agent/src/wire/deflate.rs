//! Flume's compression: one zlib stream each way for the whole connection.

use async_compression::Level;
use async_compression::tokio::{bufread::ZlibDecoder, write::ZlibEncoder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::{BufReader, join, split};

use super::Stream;

/// With TLS, Flume up to 1.9 compresses and then encrypts, and later releases do the reverse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Deflate {
    #[default]
    None,
    #[serde(rename = "deflate")]
    InsideTls,
    #[serde(rename = "deflate_outside_tls")]
    OutsideTls,
}

impl Deflate {
    /// Compresses the stream if this is the place for it.
    pub fn at(self, place: Deflate, stream: Box<dyn Stream>) -> Box<dyn Stream> {
        if self != place {
            return stream;
        }
        let (input, output) = split(stream);
        let input = ZlibDecoder::new(BufReader::with_capacity(32 << 10, input));
        Box::new(join(input, ZlibEncoder::with_quality(output, Level::Fastest)))
    }
}
