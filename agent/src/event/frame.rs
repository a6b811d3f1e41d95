//! Batches, compressed and checksummed once for the spool, the wire and the next spool.
//!
//! Little-endian: CRC-32 of the rest (4), version (1), codec (1), flags (1), events (4),
//! payload size before compression (4), the categories, the payload. Routing reads the
//! categories without touching the payload.

use std::cell::RefCell;
use std::hash::Hash;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::packing::{put_bytes, put_number, take_array, take_bytes, take_number};
use super::{Attributes, Batch, BatchBuilder, Bodies, Codec, Event, Nanos, Shared};

/// No frame is larger, before or after compression, which bounds what a sender can inflate.
pub const MAX_FRAME_SIZE: usize = 32 << 20;
/// Frames are cut near this size: large enough to compress well, small enough to pipeline.
const USUAL_FRAME_SIZE: usize = 1 << 20;
/// What a batch weighs when decoded, beyond its contents.
const BATCH_OVERHEAD: usize = 128;
const MAX_BATCHES: usize = 2 * USUAL_FRAME_SIZE / BATCH_OVERHEAD;

const VERSION: u8 = 1;
const FIXED_SIZE: usize = 15;
const DEAD: u8 = 1;

thread_local! {
    static PAYLOAD: RefCell<Vec<u8>> = RefCell::default();
}

#[derive(Clone, Debug)]
pub struct Frame {
    bytes: Bytes,
    /// Kept beside the bytes, so that a collector stamps it without unpacking them.
    pub agent: Option<Arc<str>>,
}

impl Frame {
    /// Packs batches in order, into as many frames as their size and their agents need.
    pub fn pack(batches: Vec<Batch>, codec: Codec) -> Vec<Frame> {
        Frame::pack_flagged(batches, codec, 0)
    }

    /// Packs dead letters, which no route takes.
    pub fn pack_dead(batches: Vec<Batch>) -> Vec<Frame> {
        Frame::pack_flagged(batches, Codec::Zstd, DEAD)
    }

    fn pack_flagged(batches: Vec<Batch>, codec: Codec, flags: u8) -> Vec<Frame> {
        let (mut frames, mut group, mut size) = (Vec::new(), Vec::<Batch>::new(), 0);
        for batch in batches.into_iter().filter(|batch| !batch.is_empty()).flat_map(cut) {
            let weight = batch.size() + BATCH_OVERHEAD;
            if let Some(last) = group.last()
                && (size + weight > USUAL_FRAME_SIZE || last.shared.agent != batch.shared.agent)
            {
                frames.push(Frame::encode(&std::mem::take(&mut group), codec, flags));
                size = 0;
            }
            size += weight;
            group.push(batch);
        }
        frames.extend((!group.is_empty()).then(|| Frame::encode(&group, codec, flags)));
        frames
    }

    fn encode(batches: &[Batch], codec: Codec, flags: u8) -> Frame {
        let events: usize = batches.iter().map(Batch::len).sum();
        let mut out = vec![0, 0, 0, 0, VERSION, codec as u8, flags];
        out.extend_from_slice(&(events as u32).to_le_bytes());
        out.extend_from_slice(&[0; 4]);
        put_bytes(&mut out, &list_categories(batches));
        let size = match codec {
            Codec::Plain => put_batches(&mut out, batches),
            _ => PAYLOAD.with_borrow_mut(|payload| {
                let size = put_batches(payload, batches);
                codec.compress(payload, &mut out);
                payload.clear();
                payload.shrink_to(USUAL_FRAME_SIZE);
                size
            }),
        };
        out[11..FIXED_SIZE].copy_from_slice(&(size as u32).to_le_bytes());
        let checksum = crc32fast::hash(&out[4..]);
        out[..4].copy_from_slice(&checksum.to_le_bytes());
        Frame { bytes: out.into(), agent: batches[0].shared.agent.clone() }
    }

    /// Checks all that can be checked without unpacking.
    pub fn parse(bytes: Bytes, agent: Option<Arc<str>>) -> Result<Frame> {
        ensure!(bytes.len() > FIXED_SIZE, "the frame is cut short");
        let frame = Frame { bytes, agent };
        ensure!(crc32fast::hash(&frame.bytes[4..]) == frame.checksum(), "wrong frame checksum");
        let (version, codec) = (frame.bytes[4], frame.bytes[5]);
        ensure!(
            version == VERSION && Codec::from_number(codec).is_some(),
            "unknown frame version {version} or codec {codec}"
        );
        ensure!(frame.payload_size() <= MAX_FRAME_SIZE, "the frame unpacks to over 32 MiB");
        ensure!(frame.events() <= frame.payload_size() as u64, "the frame miscounts its events");
        let listed: u64 = frame.census().map(|(_, events)| events).sum();
        ensure!(listed == frame.events() && listed > 0, "the frame miscounts its categories");
        Ok(frame)
    }

    fn field(&self, at: usize) -> u32 {
        u32::from_le_bytes(take_array(&mut &self.bytes[at..]).expect("within the fixed part"))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn checksum(&self) -> u32 {
        self.field(0)
    }

    pub fn is_dead(&self) -> bool {
        self.bytes[6] & DEAD != 0
    }

    pub fn events(&self) -> u64 {
        self.field(7).into()
    }

    pub fn payload_size(&self) -> usize {
        self.field(11) as usize
    }

    pub fn categories(&self) -> impl Iterator<Item = &[u8]> {
        self.census().map(|(category, _)| category)
    }

    /// Each category, and how many events have it.
    pub fn census(&self) -> impl Iterator<Item = (&[u8], u64)> {
        let mut list = take_bytes(&mut &self.bytes[FIXED_SIZE..]).unwrap_or_default();
        std::iter::from_fn(move || Some((take_bytes(&mut list)?, take_number(&mut list)? as u64)))
    }

    pub fn unpack(&self) -> Result<Vec<Batch>> {
        let mut packed = &self.bytes[FIXED_SIZE..];
        take_bytes(&mut packed);
        let codec = Codec::from_number(self.bytes[5]).context("an unknown codec")?;
        let payload = codec.decompress(self.bytes.slice_ref(packed), self.payload_size())?;
        let (mut rest, mut batches) = (&payload[..], Vec::new());
        while !rest.is_empty() {
            ensure!(batches.len() < MAX_BATCHES, "the frame holds too many batches");
            let mut batch = take_batch(&payload, &mut rest).context("a batch is malformed")?;
            batch.shared.agent.clone_from(&self.agent);
            batches.push(batch);
        }
        let events: usize = batches.iter().map(Batch::len).sum();
        ensure!(events as u64 == self.events(), "the frame miscounts its events");
        Ok(batches)
    }

    /// Sorts the events into one frame per key, keeping their order. `sort` may shorten a body.
    pub fn partition<K: Hash + Eq>(
        batches: Vec<Batch>,
        codec: Codec,
        mut sort: impl FnMut(&mut Event) -> Option<K>,
    ) -> Vec<(K, Frame)> {
        let mut parts = IndexMap::<K, Vec<Batch>, RandomState>::default();
        for batch in batches {
            let mut builders = IndexMap::<K, BatchBuilder, RandomState>::default();
            for mut event in batch.events() {
                if let Some(key) = sort(&mut event) {
                    builders.entry(key).or_default().push_event(&event);
                }
            }
            for (key, builder) in builders {
                parts.entry(key).or_default().push(builder.finish(batch.shared.clone()));
            }
        }
        parts.into_iter().map(|(key, part)| (key, Frame::encode(&part, codec, 0))).collect()
    }

    /// Like [`Frame::partition`], but a frame whose categories all sort alike is not unpacked.
    pub fn partition_by_category<K: Hash + Eq>(
        &self,
        codec: Codec,
        sort: impl Fn(&[u8]) -> Option<K>,
    ) -> Result<Vec<(K, Frame)>> {
        let mut keys = self.categories().map(&sort);
        let first = keys.next().flatten();
        if keys.all(|key| key == first) {
            return Ok(first.map(|key| (key, self.clone())).into_iter().collect());
        }
        Ok(Frame::partition(self.unpack()?, codec, |event| sort(event.category())))
    }
}

/// Cuts a batch that an interceptor or a client made too large for one frame.
fn cut(batch: Batch) -> Vec<Batch> {
    if batch.size() <= 2 * USUAL_FRAME_SIZE {
        return vec![batch];
    }
    let (mut pieces, mut piece) = (Vec::new(), BatchBuilder::default());
    for event in batch.events() {
        if !piece.is_empty() && piece.size() + event.size() > USUAL_FRAME_SIZE {
            pieces.push(std::mem::take(&mut piece).finish(batch.shared.clone()));
        }
        piece.push_event(&event);
    }
    pieces.push(piece.finish(batch.shared.clone()));
    pieces
}

/// Each category, and how many events have it.
fn list_categories(batches: &[Batch]) -> Vec<u8> {
    let mut counts = IndexMap::<&[u8], usize, RandomState>::default();
    for batch in batches {
        let noted = batch
            .notes()
            .take_while(|(index, _)| *index < batch.len())
            .filter_map(|(_, note)| Attributes(note).category());
        if let rest @ 1.. = batch.len() - noted.map(|name| *counts.entry(name).or_default() += 1).count() {
            *counts.entry(&batch.shared.category).or_default() += rest;
        }
    }
    let mut list = Vec::new();
    for (name, count) in counts {
        put_bytes(&mut list, name);
        put_number(&mut list, count);
    }
    list
}

/// Returns how many bytes it added.
fn put_batches(out: &mut Vec<u8>, batches: &[Batch]) -> usize {
    let start = out.len();
    out.reserve(batches.iter().map(|batch| batch.size() + 32).sum());
    for batch in batches {
        put_bytes(out, &batch.shared.category);
        out.extend_from_slice(&batch.shared.timestamp.to_le_bytes());
        put_bytes(out, &batch.shared.headers);
        put_bytes(out, &batch.notes);
        let listed = batch.bodies.explicit_ends().is_some();
        put_number(out, if listed { batch.len() } else { 0 });
        if listed {
            batch.bodies.iter().for_each(|body| put_number(out, body.len()));
        }
        put_bytes(out, batch.bodies.data());
    }
    out.len() - start
}

fn take_batch(payload: &Bytes, rest: &mut &[u8]) -> Option<Batch> {
    let category = payload.slice_ref(take_bytes(rest)?);
    let timestamp = Nanos::from_le_bytes(take_array(rest)?);
    let headers = payload.slice_ref(take_bytes(rest)?);
    let notes = payload.slice_ref(take_bytes(rest)?);
    let (mut ends, mut start) = (Vec::new(), 0u32);
    for _ in 0..take_number(rest)? {
        let end = start.checked_add(take_number(rest)? as u32)?;
        ends.push(end);
        start = end.checked_add(1)?;
    }
    let data = payload.slice_ref(take_bytes(rest)?);
    let bodies = match ends.is_empty() {
        true => Bodies::from_lines(data)?,
        false => Bodies::from_parts(data, &ends)?,
    };
    Some(Batch { shared: Shared { category, timestamp, headers, agent: None }, bodies, notes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::tests::{batch, texts};

    fn mixed(codec: Codec) -> Frame {
        Frame::pack(vec![batch("web", &["a", "", "b\nc"]), batch("db", &["d"])], codec).remove(0)
    }

    #[test]
    fn all_codecs_give_back_what_went_in() {
        for codec in [Codec::Plain, Codec::Lz4, Codec::Zstd] {
            let frame = Frame::parse(mixed(codec).bytes, None).unwrap();
            assert_eq!(frame.categories().collect::<Vec<_>>(), [&b"web"[..], b"db"]);
            assert_eq!(texts(&frame.unpack().unwrap()), ["a", "", "b\nc", "d"]);
        }
    }

    #[test]
    fn a_frame_is_unpacked_only_to_separate_categories() {
        let frame = mixed(Codec::Zstd);
        let whole = frame.partition_by_category(Codec::Plain, |_| Some(())).unwrap();
        assert_eq!(whole[0].1.bytes.as_ptr(), frame.bytes.as_ptr());
        let db = frame.partition_by_category(Codec::Plain, |name| (name == b"db").then_some(()));
        assert_eq!(texts(&db.unwrap()[0].1.unpack().unwrap()), ["d"]);
    }

    #[test]
    fn a_huge_batch_becomes_several_frames() {
        let line = "x".repeat(1000);
        let frames = Frame::pack(vec![batch("web", &vec![line.as_str(); 5000])], Codec::Plain);
        assert_eq!(frames.len(), 5);
        assert_eq!(frames.iter().map(Frame::events).sum::<u64>(), 5000);
    }

    #[test]
    fn altered_frames_fail_the_checksum_and_forged_ones_never_panic() {
        for codec in [Codec::Plain, Codec::Zstd] {
            let whole = mixed(codec).bytes;
            crate::fuzz::mutations(&whole, |bytes| {
                assert_eq!(Frame::parse(bytes.to_vec().into(), None).is_ok(), bytes == whole);
                let rest = bytes.get(4..).unwrap_or_default();
                let Ok(forged) = Frame::parse([&crc32fast::hash(rest).to_le_bytes(), rest].concat().into(), None)
                else {
                    return;
                };
                if let Ok(batches) = forged.unpack() {
                    assert_eq!(batches.iter().flat_map(Batch::events).count() as u64, forged.events());
                }
            });
        }
    }
}
