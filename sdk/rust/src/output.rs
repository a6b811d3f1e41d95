use crate::Result;
use crate::glue::types::{self, Bodies, Change, ChangeKind, Changes, Failure};

/// Takes the events that replace the current one. If it is given none, the event is dropped.
pub struct Output<'a> {
    input: &'a Bodies,
    current: u32,
    /// So far each event was kept once and unchanged, and nothing has been copied.
    untouched: bool,
    /// While `untouched`: whether the current event is kept yet.
    kept: bool,
    output: types::Output,
}

/// An event that was just put out. It starts with the current event's category, time and headers.
pub struct Emitted<'o, 'a>(&'o mut Output<'a>);

impl<'a> Output<'a> {
    pub(crate) fn new(input: &'a Bodies) -> Output<'a> {
        let bodies = Bodies { data: Vec::new(), ends: Vec::new() };
        let changes = Changes { entries: Vec::new(), text: Vec::new() };
        let output = types::Output { bodies, origins: Vec::new(), changes, failures: Vec::new() };
        Output { input, current: 0, untouched: true, kept: false, output }
    }

    /// Passes the current event on.
    #[inline]
    pub fn keep(&mut self) -> Emitted<'_, 'a> {
        if self.untouched && !self.kept {
            self.kept = true;
            return Emitted(self);
        }
        let (input, index) = (self.input, self.current as usize);
        let start = index.checked_sub(1).map_or(0, |previous| input.ends[previous] as usize + 1);
        self.emit(&input.data[start..input.ends[index] as usize])
    }

    /// Puts out an event with this body.
    #[inline]
    pub fn emit(&mut self, body: impl AsRef<[u8]>) -> Emitted<'_, 'a> {
        self.emit_with(|out| out.extend_from_slice(body.as_ref()))
    }

    /// Puts out an event whose body `write` appends to the buffer, which saves a copy.
    #[inline]
    pub fn emit_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Emitted<'_, 'a> {
        self.touch();
        let bodies = &mut self.output.bodies;
        write(&mut bodies.data);
        bodies.ends.push(bodies.data.len() as u32);
        bodies.data.push(b'\n');
        self.output.origins.push(self.current);
        Emitted(self)
    }

    #[inline]
    fn touch(&mut self) {
        if self.untouched {
            self.copy_kept();
        }
    }

    #[cold]
    fn copy_kept(&mut self) {
        let (ends, bodies) =
            (&self.input.ends[..self.current as usize + usize::from(self.kept)], &mut self.output.bodies);
        bodies.data.reserve(self.input.data.len());
        bodies.data.extend_from_slice(&self.input.data[..ends.last().map_or(0, |end| *end as usize + 1)]);
        bodies.ends.extend_from_slice(ends);
        self.output.origins.extend(0..ends.len() as u32);
        self.untouched = false;
    }

    #[inline]
    pub(crate) fn next_event(&mut self, result: Result) {
        if !self.kept || result.is_err() {
            self.touch();
        }
        if let Err(error) = result {
            self.fail(error.to_string());
        }
        (self.current, self.kept) = (self.current + 1, false);
    }

    /// Takes back whatever the failed event put out.
    #[cold]
    fn fail(&mut self, reason: String) {
        let types::Output { bodies, origins, changes, failures } = &mut self.output;
        origins.truncate(origins.partition_point(|origin| *origin < self.current));
        bodies.ends.truncate(origins.len());
        bodies.data.truncate(bodies.ends.last().map_or(0, |end| *end as usize + 1));
        while let Some(change) = changes.entries.pop_if(|change| change.event as usize >= origins.len()) {
            changes.text.truncate(changes.text.len() - (change.name_size + change.value_size) as usize);
        }
        failures.push(Failure { event: self.current, reason });
    }

    pub(crate) fn finish(self) -> Option<types::Output> {
        (!self.untouched).then_some(self.output)
    }
}

impl Emitted<'_, '_> {
    pub fn set_header(&mut self, name: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.change(ChangeKind::Header, name, value.as_ref())
    }

    pub fn remove_header(&mut self, name: &str) -> &mut Self {
        self.change(ChangeKind::NoHeader, name, &[])
    }

    pub fn set_category(&mut self, category: impl AsRef<[u8]>) -> &mut Self {
        self.change(ChangeKind::Category, "", category.as_ref())
    }

    /// Nanoseconds since 1970.
    pub fn set_timestamp(&mut self, timestamp: i64) -> &mut Self {
        self.change(ChangeKind::Timestamp, "", &timestamp.to_le_bytes())
    }

    fn change(&mut self, kind: ChangeKind, name: &str, value: &[u8]) -> &mut Self {
        self.0.touch();
        let types::Output { origins, changes, .. } = &mut self.0.output;
        let event = origins.len() as u32 - 1;
        changes.entries.push(Change { event, kind, name_size: name.len() as u32, value_size: value.len() as u32 });
        changes.text.extend_from_slice(name.as_bytes());
        changes.text.extend_from_slice(value);
        self
    }
}
