//! From events to the bytes of a file, in two steps: each event becomes a record, and a run of
//! records is laid out for a given place in a file. Both give the same bytes every time, which
//! is what lets recovery compare.

use std::io::Write;

use bytes::Bytes;

use super::settings::{Compression, Format, Newline, SequenceValue, Settings};
use crate::event::json::JsonWriter;
use crate::event::{Bodies, Event, Shared};

const THRIFT_CHUNK: u64 = 16 << 20;
/// A SequenceFile can be split only at its sync points.
const SEQUENCE_BLOCK: usize = 256 << 10;

pub struct Formatter {
    format: Format,
    newline: Newline,
    write_category: bool,
    sequence_value: SequenceValue,
    compression: Compression,
    chunk_size: Option<u64>,
    json: JsonWriter,
}

/// What a run of records adds to a file.
pub struct Laid {
    pub chunks: Vec<Bytes>,
    /// Its size before compression.
    pub raw_size: u64,
}

impl Formatter {
    pub fn new(settings: &Settings) -> Formatter {
        Formatter {
            format: settings.format,
            newline: settings.newline,
            write_category: settings.write_category,
            sequence_value: settings.sequence_value,
            compression: settings.compression,
            chunk_size: settings
                .chunk_size
                .map(|size| size.0)
                .or((settings.format == Format::Thrift).then_some(THRIFT_CHUNK)),
            json: JsonWriter::default(),
        }
    }

    /// Whether a batch's bodies are its records as they are.
    pub fn is_verbatim(&self) -> bool {
        self.format == Format::Text && self.newline != Newline::IfMissing && !self.write_category
    }

    /// Whether the newline that follows each record in memory belongs in the file.
    fn keeps_newlines(&self) -> bool {
        matches!(self.format, Format::Text | Format::Json) && self.newline != Newline::Never
    }

    /// How much a record adds to a file, apart from padding.
    pub fn size_of(&self, record: &[u8]) -> u64 {
        record.len() as u64 + u64::from(self.keeps_newlines())
    }

    /// About how much each record gets from what its batch shares.
    pub fn repeated_size(&self, shared: &Shared) -> usize {
        match self.format {
            Format::Json => 80 + shared.category.len() + shared.headers.len(),
            _ if self.write_category => shared.category.len(),
            _ => 0,
        }
    }

    pub fn may_refuse(&self) -> bool {
        self.format == Format::Thrift
    }

    /// Whether the format has no way to hold this body. Thrift reads a length of zero as padding.
    pub fn refuses(&self, body: &[u8]) -> bool {
        self.format == Format::Thrift
            && (body.is_empty() || self.chunk_size.is_some_and(|chunk| body.len() as u64 + 4 > chunk))
    }

    #[inline]
    pub fn record(&mut self, event: &Event, out: &mut Vec<u8>) {
        let body = event.body;
        match self.format {
            Format::Text => {
                if self.write_category {
                    out.extend_from_slice(event.category());
                    out.push(b'\n');
                }
                let bare = body.strip_suffix(b"\n").filter(|_| self.newline == Newline::IfMissing);
                out.reserve(body.len() + 1);
                out.extend_from_slice(bare.unwrap_or(body));
            }
            Format::Json => self.json.write(event, out),
            Format::Thrift => {
                out.extend_from_slice(&(body.len() as u32).to_le_bytes());
                out.extend_from_slice(body);
            }
            Format::Sequence => {
                let start = out.len();
                out.extend_from_slice(&[0, 0, 0, 0, 0, 0, 0, 8]);
                out.extend_from_slice(&event.timestamp().div_euclid(1_000_000).to_be_bytes());
                match self.sequence_value {
                    SequenceValue::Bytes => out.extend_from_slice(&(body.len() as u32).to_be_bytes()),
                    SequenceValue::Text => hadoop_number(body.len(), out),
                }
                out.extend_from_slice(body);
                let length = (out.len() - start - 8) as u32;
                out[start..start + 4].copy_from_slice(&length.to_be_bytes());
            }
        }
    }

    /// Lays records out from `raw_offset` in the file that `salt` names.
    pub fn lay(&self, records: &[Bodies], raw_offset: u64, salt: &[u8]) -> Laid {
        if records.iter().all(Bodies::is_empty) {
            return Laid { chunks: Vec::new(), raw_size: 0 };
        }
        if self.format == Format::Sequence {
            return self.lay_sequence(records, raw_offset == 0, salt);
        }
        let chunks = match self.keeps_newlines() && self.chunk_size.is_none() {
            true => records.iter().map(|run| run.data().clone()).collect(),
            false => vec![self.lay_one_by_one(records, raw_offset).into()],
        };
        let raw_size = chunks.iter().map(|chunk: &Bytes| chunk.len() as u64).sum();
        match self.compression {
            Compression::None => Laid { chunks, raw_size },
            _ => Laid { chunks: vec![self.compress(&chunks).into()], raw_size },
        }
    }

    fn lay_one_by_one(&self, records: &[Bodies], raw_offset: u64) -> Vec<u8> {
        let mut out = Vec::with_capacity(records.iter().map(|run| run.data().len()).sum());
        for record in records.iter().flat_map(Bodies::iter) {
            if let Some(chunk) = self.chunk_size {
                let left = chunk - (raw_offset + out.len() as u64) % chunk;
                if self.size_of(record) > left && left < chunk {
                    out.resize(out.len() + left as usize, 0);
                }
            }
            out.extend_from_slice(record);
            out.extend(self.keeps_newlines().then_some(b'\n'));
        }
        out
    }

    /// One whole gzip member or zstd frame, so that the file is readable after every write.
    fn compress(&self, parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let feed = |encoder: &mut dyn Write| parts.iter().try_for_each(|part| encoder.write_all(part.as_ref()));
        let compressed = if self.compression == Compression::Gzip {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(2));
            feed(&mut encoder).and_then(|()| encoder.finish())
        } else {
            zstd::Encoder::new(Vec::new(), 1).and_then(|mut encoder| {
                encoder.set_pledged_src_size(Some(parts.iter().map(|part| part.as_ref().len() as u64).sum()))?;
                feed(&mut encoder)?;
                encoder.finish()
            })
        };
        compressed.expect("compressing into memory does not fail")
    }

    fn lay_sequence(&self, records: &[Bodies], first: bool, salt: &[u8]) -> Laid {
        let marker = xxhash_rust::xxh3::xxh3_128(salt).to_be_bytes();
        let mut out = if first { self.sequence_header(&marker) } else { Vec::new() };
        let (mut records, mut raw_size) = (records.iter().flat_map(Bodies::iter).peekable(), 0);
        while records.peek().is_some() {
            let (mut block, mut size) = (Vec::new(), 0);
            while let Some(record) = records.next_if(|_| size < SEQUENCE_BLOCK) {
                size += record.len();
                block.push(record);
            }
            raw_size += size as u64;
            out.extend_from_slice(&[0xff; 4]);
            out.extend_from_slice(&marker);
            match self.compression {
                Compression::None => block.iter().for_each(|record| out.extend_from_slice(record)),
                _ => self.compress_block(&block, &mut out),
            }
        }
        Laid { chunks: vec![out.into()], raw_size }
    }

    fn sequence_header(&self, marker: &[u8]) -> Vec<u8> {
        let mut out = b"SEQ\x06".to_vec();
        let class = |name: &str, out: &mut Vec<u8>| {
            let name = format!("org.apache.hadoop.io.{name}");
            hadoop_number(name.len(), out);
            out.extend_from_slice(name.as_bytes());
        };
        class("LongWritable", &mut out);
        class(if self.sequence_value == SequenceValue::Text { "Text" } else { "BytesWritable" }, &mut out);
        out.extend_from_slice(&[u8::from(self.compression != Compression::None); 2]);
        match self.compression {
            Compression::None => {}
            Compression::Gzip => class("compress.GzipCodec", &mut out),
            Compression::Zstd => class("compress.ZStandardCodec", &mut out),
        }
        out.extend_from_slice(&[0; 4]);
        out.extend_from_slice(marker);
        out
    }

    /// Hadoop's block compression: key lengths, keys, value lengths and values, each on its own.
    fn compress_block(&self, block: &[&[u8]], out: &mut Vec<u8>) {
        let mut columns: [Vec<u8>; 4] = Default::default();
        for (key, value) in block.iter().map(|record| record[8..].split_at(8)) {
            hadoop_number(key.len(), &mut columns[0]);
            columns[1].extend_from_slice(key);
            hadoop_number(value.len(), &mut columns[2]);
            columns[3].extend_from_slice(value);
        }
        hadoop_number(block.len(), out);
        for column in columns.map(|column| self.compress(&[column])) {
            hadoop_number(column.len(), out);
            out.extend(column);
        }
    }
}

/// Hadoop's VInt: one byte up to 127, else -112 less the count of big-endian bytes, then those.
fn hadoop_number(number: usize, out: &mut Vec<u8>) {
    if number <= 127 {
        return out.push(number as u8);
    }
    let bytes = &number.to_be_bytes()[number.leading_zeros() as usize / 8..];
    out.push((-112 - bytes.len() as i8) as u8);
    out.extend_from_slice(bytes);
}
