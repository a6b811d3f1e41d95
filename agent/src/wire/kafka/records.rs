//! Record batches, in the form that Kafka has had since 0.11.

use std::borrow::Cow;
use std::io::{Read, Write};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::event::packing::{put_signed, take_signed};

const HEADER_SIZE: usize = 61;
/// The checksum covers all that follows it.
const CHECKSUM: std::ops::Range<usize> = 17..21;
const MAX_UNPACKED: usize = 64 << 20;

/// In the order of their numbers in a batch.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    #[default]
    Lz4,
    Zstd,
}

/// What lets a broker know a batch that comes again.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub producer: i64,
    pub epoch: i16,
    pub sequence: i32,
}

#[derive(Default)]
pub struct Builder {
    records: Vec<u8>,
    pub count: i32,
    /// The first and the latest, in milliseconds.
    times: Option<(i64, i64)>,
    head: Vec<u8>,
}

fn put_nullable(bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    put_signed(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

pub fn put_headers(headers: &[(&[u8], &[u8])], out: &mut Vec<u8>) {
    put_signed(out, headers.len() as i64);
    for (name, value) in headers {
        put_nullable(Some(String::from_utf8_lossy(name).as_bytes()), out);
        put_nullable(Some(value), out);
    }
}

impl Builder {
    /// `headers` is from [`put_headers`].
    #[inline]
    pub fn push(&mut self, time: i64, key: Option<&[u8]>, value: &[u8], headers: &[u8]) {
        let (first, latest) = self.times.get_or_insert((time, time));
        *latest = time.max(*latest);
        self.head.clear();
        self.head.push(0);
        put_signed(&mut self.head, time - *first);
        put_signed(&mut self.head, self.count.into());
        put_nullable(key, &mut self.head);
        put_signed(&mut self.head, value.len() as i64);
        put_signed(&mut self.records, (self.head.len() + value.len() + headers.len()) as i64);
        [&self.head, value, headers].iter().for_each(|part| self.records.extend_from_slice(part));
        self.count += 1;
    }

    pub fn hash(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(&self.records, self.times.unwrap_or_default().0 as u64)
    }

    pub fn finish(&self, compression: Compression, stamp: Stamp) -> Vec<u8> {
        let (mut out, (first, latest)) = (Vec::with_capacity(self.records.len() / 2), self.times.unwrap_or_default());
        // The offset, the length, the leader's epoch, the version and the checksum.
        out.extend([0; 12].into_iter().chain([0xff; 4]).chain([2, 0, 0, 0, 0]));
        out.put_i16(compression as i16);
        out.put_i32(self.count - 1);
        [first, latest, stamp.producer].into_iter().for_each(|number| out.put_i64(number));
        out.put_i16(stamp.epoch);
        [stamp.sequence, self.count].into_iter().for_each(|number| out.put_i32(number));
        compress(compression, &self.records, &mut out).expect("compressing into memory does not fail");
        let (length, checksum) = (out.len() as u32 - 12, crc32c::crc32c(&out[CHECKSUM.end..]));
        out[8..12].copy_from_slice(&length.to_be_bytes());
        out[CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
        out
    }
}

fn compress(compression: Compression, records: &[u8], out: &mut Vec<u8>) -> Result<()> {
    match compression {
        Compression::None => out.extend_from_slice(records),
        Compression::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::new(2));
            encoder.write_all(records).and_then(|()| encoder.try_finish())?;
        }
        Compression::Snappy => out.extend(snap::raw::Encoder::new().compress_vec(records)?),
        Compression::Lz4 => {
            // Kafka's Java reader takes no linked blocks.
            let mut encoder = (lz4::EncoderBuilder::new().block_size(lz4::BlockSize::Max256KB))
                .block_mode(lz4::BlockMode::Independent)
                .block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum)
                .checksum(lz4::ContentChecksum::NoChecksum)
                .build(out)?;
            encoder.write_all(records)?;
            encoder.finish().1?;
        }
        Compression::Zstd => out.extend(zstd::bulk::compress(records, 1)?),
    }
    Ok(())
}

fn decompress(codec: i16, packed: &[u8]) -> Result<Cow<'_, [u8]>> {
    let decoder: Box<dyn Read> = match codec {
        0 => return Ok(packed.into()),
        1 => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        2 => return unsnap(packed).map(Cow::Owned),
        3 => Box::new(lz4::Decoder::new(packed)?),
        4 => Box::new(zstd::Decoder::with_buffer(packed)?),
        _ => bail!("its compression is unknown"),
    };
    let mut records = Vec::new();
    ensure!(decoder.take(MAX_UNPACKED as u64 + 1).read_to_end(&mut records)? <= MAX_UNPACKED, TOO_LARGE);
    Ok(records.into())
}

const TOO_LARGE: &str = "it unpacks to over 64 MiB";

/// Java's clients write a header and blocks with lengths, and others one bare block.
fn unsnap(packed: &[u8]) -> Result<Vec<u8>> {
    let (framed, mut records) = (packed.strip_prefix(b"\x82SNAPPY\0").and_then(|rest| rest.get(8..)), Vec::new());
    let mut rest = framed.unwrap_or(packed);
    while !rest.is_empty() {
        let size = if framed.is_some() { rest.try_get_u32()? as usize } else { rest.len() };
        let block = rest.split_off(..size).context("a block is cut short")?;
        ensure!(records.len() + snap::raw::decompress_len(block)? <= MAX_UNPACKED, TOO_LARGE);
        records.extend(snap::raw::Decoder::new().decompress_vec(block)?);
    }
    Ok(records)
}

pub struct Batch<'a> {
    bytes: &'a [u8],
}

pub struct Record<'a> {
    pub offset: i64,
    pub time: i64,
    pub key: Option<&'a [u8]>,
    pub value: &'a [u8],
    headers: &'a [u8],
}

/// The whole batches of a fetch, which may end with a part of one.
pub fn batches(mut input: &[u8]) -> impl Iterator<Item = Result<Batch<'_>>> {
    std::iter::from_fn(move || {
        let bytes = input.split_off(..12 + input.get(8..12)?.get_u32() as usize)?;
        Some(match bytes.get(16) {
            Some(0 | 1) => Err(anyhow::anyhow!("it is in the format of before Kafka 0.11")),
            _ if bytes.len() < HEADER_SIZE
                || bytes[CHECKSUM] != crc32c::crc32c(&bytes[CHECKSUM.end..]).to_be_bytes() =>
            {
                Err(anyhow::anyhow!("its checksum is wrong"))
            }
            _ => Ok(Batch { bytes }),
        })
    })
}

impl Batch<'_> {
    fn field(&self, at: usize, size: usize) -> i64 {
        (&self.bytes[at..]).get_int(size)
    }

    fn has_flag(&self, bit: u32) -> bool {
        self.field(21, 2) & 1 << bit != 0
    }

    /// The offset after its last record.
    pub fn end(&self) -> i64 {
        self.field(0, 8).saturating_add(self.field(23, 4) + 1)
    }

    /// Whose transaction it is part of.
    pub fn transaction(&self) -> Option<i64> {
        self.has_flag(4).then(|| self.field(43, 8))
    }

    /// It marks a transaction's end, and holds no events.
    pub fn is_control(&self) -> bool {
        self.has_flag(5)
    }

    pub fn each(&self, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
        let records = decompress(self.field(21, 2) as i16 & 7, &self.bytes[HEADER_SIZE..])?;
        let (mut rest, offset, first) = (&records[..], self.field(0, 8), self.field(27, 8));
        let appended = self.has_flag(3).then(|| self.field(35, 8));
        while !rest.is_empty() {
            let mut take = || {
                let mut record = take_nullable(&mut rest)??.get(1..)?;
                let time = first.checked_add(take_signed(&mut record)?)?;
                let offset = offset.checked_add(take_signed(&mut record)?)?;
                let (key, value) = (take_nullable(&mut record)?, take_nullable(&mut record)?.unwrap_or_default());
                take_signed(&mut record)?;
                Some(Record { offset, time: appended.unwrap_or(time), key, value, headers: record })
            };
            visit(take().context("a record is malformed")?)?;
        }
        Ok(())
    }
}

fn take_nullable<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    usize::try_from(take_signed(input)?).map_or(Some(None), |length| input.split_off(..length).map(Some))
}

impl<'a> Record<'a> {
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut rest = self.headers;
        std::iter::from_fn(move || Some((take_nullable(&mut rest)??, take_nullable(&mut rest)?.unwrap_or_default())))
    }
}

/// Murmur2 with Kafka's seed, so that a key has the partition that Java's producer gives it.
pub fn partition_of(key: &[u8], partitions: usize) -> usize {
    let (mix, (words, tail)) = (|number: u32| number.wrapping_mul(0x5bd1_e995), key.as_chunks());
    let words = words.iter().map(|word| mix(u32::from_le_bytes(*word)));
    let mut hash = words.fold(0x9747_b28c ^ key.len() as u32, |hash, word| mix(hash) ^ mix(word ^ word >> 24));
    if !tail.is_empty() {
        hash = mix(hash ^ tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte)));
    }
    hash = mix(hash ^ hash >> 13);
    ((hash ^ hash >> 15) & 0x7fff_ffff) as usize % partitions
}

#[test]
fn batches_come_back_and_broken_ones_never_panic() {
    use Compression::{Gzip, Lz4, Snappy, Zstd};
    let (mut builder, mut headers) = (Builder::default(), Vec::new());
    put_headers(&[(b"zone", b"eu")], &mut headers);
    builder.push(7, Some(b"k"), b"first", &headers);
    builder.push(5, None, b"", &headers);
    let read = |bytes: &[u8]| {
        let mut seen = Vec::new();
        for batch in batches(bytes) {
            batch?.each(|it| {
                seen.push((it.offset, it.time, it.key.is_some(), it.value.len(), it.headers().count()));
                Ok(())
            })?;
        }
        anyhow::Ok(seen)
    };
    for compression in [Compression::None, Gzip, Snappy, Lz4, Zstd] {
        let bytes = builder.finish(compression, Stamp { producer: 1, epoch: 0, sequence: 0 });
        assert_eq!(read(&[&bytes, &bytes[..70]].concat()).unwrap(), [(0, 7, true, 5, 1), (1, 5, false, 0, 1)]);
        crate::fuzz::mutations(&bytes[CHECKSUM.end..], |rest| {
            let (length, checksum) = ((rest.len() as u32 + 9).to_be_bytes(), crc32c::crc32c(rest).to_be_bytes());
            let _ = read(&[&bytes[..8], &length, &bytes[12..17], &checksum, rest].concat());
        });
    }
}
