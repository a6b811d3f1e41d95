//! A published directory, for the agents' updaters. They check its signature, so it needs no token.

use std::io::Read;
use std::path::Path;

use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header;

use super::Response;
use crate::task::blocking;
use crate::update::manifest;

/// A piece at a time, since a whole fleet may be downloading.
const PIECE: u64 = 64 << 10;

pub async fn serve(dir: &Path, name: &str) -> Option<Response> {
    let path = (name == manifest::FILE_NAME || manifest::is_hash(name)).then(|| dir.join(name))?;
    let (length, file) =
        blocking(|| std::fs::File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)))).await.ok()?;
    let pieces = futures_util::stream::try_unfold(file, |file| {
        blocking(move || {
            let mut piece = Vec::with_capacity(PIECE as usize);
            let size = (&file).take(PIECE).read_to_end(&mut piece)?;
            Ok((size > 0).then(|| (Frame::data(Bytes::from(piece)), file)))
        })
    });
    let response = hyper::Response::builder().header(header::CONTENT_TYPE, "application/octet-stream");
    response.header(header::CONTENT_LENGTH, length).body(StreamBody::new(pieces).boxed_unsync()).ok()
}
