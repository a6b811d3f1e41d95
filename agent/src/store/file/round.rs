//! Gathers parcels, and sorts their events into one pile of records per file.

use std::path::{Path, PathBuf};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use tokio::sync::oneshot;

use super::format::Formatter;
use super::naming::{self, Key};
use super::settings::{PathTime, Settings};
use crate::dead_letters::unpack_or_count;
use crate::delivery::{Mark, Parcel};
use crate::event::{Attributes, Batch, Bodies, BodiesBuilder, Event};
use crate::store::mailbox::Delivery;
use crate::template::{Renderer, Template};

/// The most that one batch may grow to.
const MAX_FORMATTED: usize = 256 << 20;

#[derive(Default)]
pub struct Pile {
    runs: Vec<Bodies>,
    /// Records that come after `runs`.
    loose: BodiesBuilder,
    pub link: Option<Key>,
}

impl Pile {
    pub fn runs(&mut self) -> &mut Vec<Bodies> {
        if !self.loose.is_empty() {
            self.runs.push(std::mem::take(&mut self.loose).finish());
        }
        &mut self.runs
    }

    pub fn len(&mut self) -> usize {
        self.runs().iter().map(Bodies::len).sum()
    }

    /// The records in a range, without copying them.
    pub fn slice(&mut self, range: &std::ops::Range<usize>) -> Vec<Bodies> {
        let (mut start, mut slices) = (0, Vec::new());
        for run in self.runs().iter() {
            let (from, to) = (range.start.saturating_sub(start), range.end.saturating_sub(start).min(run.len()));
            if from < to {
                let mut slice = run.clone().split_to(to);
                slice.split_to(from);
                slices.push(slice);
            }
            start += run.len();
        }
        slices
    }
}

#[derive(Default)]
pub struct Round {
    pub parcels: Vec<(Mark, u64)>,
    /// Whom to confirm to, and how many events.
    pub waiting: Vec<(oneshot::Sender<()>, u64)>,
    pub piles: IndexMap<Key, Pile, RandomState>,
    /// Events that the format cannot hold.
    pub refused: Vec<Batch>,
    pub size: usize,
}

impl Round {
    /// A round with many files grows larger, so that each file's write is still worth its cost.
    pub fn is_full(&self) -> bool {
        const MAX_FILES: usize = 20_000;
        self.size >= (self.piles.len() * (32 << 10)).clamp(4 << 20, 32 << 20) || self.piles.len() >= MAX_FILES
    }
}

pub struct Sorter {
    template: Template,
    path: Renderer,
    link: Option<Renderer>,
    path_time: PathTime,
    pub formatter: Formatter,
    key: Vec<u8>,
    /// The directory above all that the template can name.
    pub root: PathBuf,
}

impl Sorter {
    pub fn new(settings: &Settings, base: &Path) -> Sorter {
        let renderer = |template| {
            Renderer::for_path(
                template,
                base,
                settings.timezone.0.clone(),
                settings.round.map(|period| (period.nanos(), settings.round_offset.map_or(0, |span| span.nanos()))),
            )
        };
        Sorter {
            template: settings.path.clone(),
            path: renderer(&settings.path),
            link: settings.symlink.as_ref().map(renderer),
            path_time: settings.path_time,
            formatter: Formatter::new(settings),
            key: Vec::new(),
            root: base.join(settings.path.fixed_dir()),
        }
    }

    pub fn add(&mut self, Delivery { parcel, done }: Delivery, round: &mut Round) {
        round.waiting.push((done, parcel.frame.events()));
        let mark = parcel.mark();
        if round.parcels.iter().any(|(other, _)| *other == mark) {
            return;
        }
        round.parcels.push((mark, parcel.floor));
        let refused_before = round.refused.len();
        for mut batch in unpack_or_count(&parcel.frame) {
            if self.formatter.may_refuse() && batch.bodies.iter().any(|body| self.formatter.refuses(body)) {
                round.refused.push(batch.select(|event| self.formatter.refuses(event.body)));
                batch = batch.select(|event| !self.formatter.refuses(event.body));
            }
            // Some formats repeat for each event what a batch states once.
            let size = batch.size() + self.formatter.repeated_size(&batch.shared) * batch.len();
            if size > MAX_FORMATTED {
                round.refused.push(batch);
                continue;
            }
            round.size += size;
            self.add_batch(&batch, &parcel, round);
        }
        parcel.diverted.add(round.refused[refused_before..].iter().map(|batch| batch.len() as u64).sum());
    }

    fn add_batch(&mut self, batch: &Batch, parcel: &Parcel, round: &mut Round) {
        let scattered = batch.notes().any(|(_, note)| Attributes(note).any(|attribute| self.template.reads(attribute)));
        if scattered {
            for event in batch.events() {
                let pile = self.pile(&event, parcel, round);
                pile.loose.write(|out| self.formatter.record(&event, out));
            }
        } else if !batch.is_empty() {
            let pile = self.pile(&batch.common(), parcel, round);
            match self.formatter.is_verbatim() {
                true => pile.runs().push(batch.bodies.clone()),
                false => batch.events().for_each(|event| pile.loose.write(|out| self.formatter.record(&event, out))),
            }
        }
    }

    fn pile<'r>(&mut self, event: &Event, parcel: &Parcel, round: &'r mut Round) -> &'r mut Pile {
        let time = if self.path_time == PathTime::Event { event.timestamp() } else { parcel.arrived };
        self.key.clear();
        self.path.render(event, time, parcel.bucket, &mut self.key);
        let mut index = round.piles.get_index_of(&self.key[..]);
        if index.is_none() && self.template.has_values() && naming::is_blocked(&self.key, &self.root) {
            self.key = naming::divert(&self.key, &self.root);
            index = round.piles.get_index_of(&self.key[..]);
        }
        let index = index.unwrap_or_else(|| {
            let link = self.link.as_mut().map(|link| {
                let mut path = Vec::new();
                link.render(event, time, parcel.bucket, &mut path);
                path.into()
            });
            round.piles.insert_full(self.key[..].into(), Pile { link, ..Pile::default() }).0
        });
        &mut round.piles[index]
    }
}
