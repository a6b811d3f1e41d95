//! What machines say to each other: the native protocol, the others' protocols, and TLS.

pub mod avro;
pub mod certificates;
pub mod deflate;
pub mod dialer;
pub mod kafka;
pub mod native;
pub mod otlp;
pub mod outside;
pub mod resp;
pub mod scribe;
pub mod tls;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// What some input begins with.
#[derive(Debug, PartialEq)]
pub enum Framed<T> {
    /// A message, and how many bytes it took.
    Whole(T, usize),
    /// Nothing can be said until there are this many bytes.
    Needs(usize),
}

impl<T> Framed<T> {
    #[inline]
    pub fn then<U>(self, handle: impl FnOnce(T) -> Result<U>) -> Result<Framed<U>> {
        Ok(match self {
            Framed::Whole(message, size) => Framed::Whole(handle(message)?, size),
            Framed::Needs(size) => Framed::Needs(size),
        })
    }
}

/// Puts a 4-byte big-endian length before what `write` appends.
fn put_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    write(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

#[derive(Debug)]
pub struct Closed;

impl std::fmt::Display for Closed {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the other side closed the connection")
    }
}

impl std::error::Error for Closed {}
