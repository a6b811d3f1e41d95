//! The interceptors that label events: `set`, `remove` and `uuid`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::rewrite::rewrite;
use super::text::subject;
use super::{Interceptor, Outcome};
use crate::event::{AGENT_HEADER, Attribute, Attributes, Batch, BatchBuilder, Event};
use crate::settings::{List, Pattern, Zone};
use crate::template::{Renderer, Template};
use crate::wildcard;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Set {
    /// The new category.
    pub category: Option<Template>,
    /// Headers to set.
    #[serde(default)]
    pub headers: BTreeMap<String, Template>,
    /// Leaves alone the headers that an event has already.
    #[serde(default)]
    pub keep_existing: bool,
    /// Only for events that match.
    pub when: Option<Pattern>,
    /// Has `when` match this header in place of the body.
    pub header: Option<String>,
    /// The zone of the times in the templates; UTC by default.
    #[serde(default)]
    pub timezone: Zone,
}

struct Setter {
    settings: Set,
    /// Each with its header's name, or with none for the category.
    renderers: Vec<(Option<String>, Renderer)>,
    value: Vec<u8>,
}

impl Set {
    fn templates(&self) -> impl Iterator<Item = (Option<&String>, &Template)> {
        self.category
            .iter()
            .map(|template| (None, template))
            .chain(self.headers.iter().map(|(name, template)| (Some(name), template)))
    }

    pub fn build(&self) -> Result<Box<dyn Interceptor>> {
        ensure!(self.templates().count() > 0, "`set` needs `category` or `headers`");
        ensure!(
            self.when.is_some() || self.header.is_none(),
            "`header` says what `when` matches; to set a header, write headers = {{ NAME = \"value\" }}"
        );
        ensure!(
            !self.headers.keys().any(|name| name.as_bytes() == AGENT_HEADER),
            "the collector sets the `agent` header; choose another name"
        );
        ensure!(
            self.templates().all(|(_, template)| !template.has_bucket() && template.seq_widths().count() == 0),
            "{{seq}} and {{bucket}} belong in a store's path"
        );
        let renderers = self
            .templates()
            .map(|(name, template)| (name.cloned(), Renderer::for_text(template, self.timezone.0.clone())));
        Ok(Box::new(Setter { settings: self.clone(), renderers: renderers.collect(), value: Vec::new() }))
    }
}

impl Setter {
    fn note(&mut self, event: &Event, note: &mut Vec<u8>) {
        if self.settings.when.as_ref().is_some_and(|when| !when.0.is_match(subject(event, &self.settings.header))) {
            return;
        }
        for (name, renderer) in &mut self.renderers {
            self.value.clear();
            renderer.render(event, event.timestamp(), None, &mut self.value);
            match name.as_ref().map(String::as_bytes) {
                None => Attribute::Category(&self.value).pack(note),
                Some(name) if self.settings.keep_existing && event.header(name).is_some() => {}
                Some(name) => Attribute::Header(name, &self.value).pack(note),
            }
        }
    }
}

impl Interceptor for Setter {
    fn apply(&mut self, mut batch: Batch, outcome: &mut Outcome) {
        if !batch.is_uniform() || (self.settings.when.is_some() && self.settings.header.is_none()) {
            return rewrite(batch, outcome, |event, edit| self.note(event, &mut edit.note));
        }
        let mut note = Vec::new();
        self.note(&batch.common(), &mut note);
        batch.shared = batch.shared.with(Attributes(&note));
        outcome.passed.push(batch);
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    /// Names, or patterns with `*` and `?`.
    #[serde(default)]
    pub headers: List<String>,
    /// Also the headers whose names match this.
    pub pattern: Option<Pattern>,
}

impl Remove {
    pub fn build(&self) -> Result<Box<dyn Interceptor>> {
        ensure!(!self.headers.is_empty() || self.pattern.is_some(), "`remove` needs `headers` or `pattern`");
        Ok(Box::new(self.clone()))
    }

    /// The values are taken out, not masked, so that they never reach the spool.
    fn strip(&self, attributes: &[u8], out: &mut Vec<u8>) {
        let listed = |name| self.headers.iter().any(|pattern| wildcard::matches(pattern.as_bytes(), name));
        let goes = |name| listed(name) || self.pattern.as_ref().is_some_and(|pattern| pattern.0.is_match(name));
        out.clear();
        Attributes(attributes)
            .filter(|attribute| !matches!(attribute, Attribute::Header(name, _) if goes(name)))
            .for_each(|kept| kept.pack(out));
    }
}

impl Interceptor for Remove {
    fn apply(&mut self, mut batch: Batch, outcome: &mut Outcome) {
        let mut kept = Vec::new();
        if !batch.is_uniform() {
            let mut out = BatchBuilder::with_capacity(batch.bodies.data().len());
            for event in batch.events() {
                self.strip(event.note, &mut kept);
                out.push(event.body, &kept);
            }
            batch = out.finish(batch.shared);
        }
        self.strip(&batch.shared.headers, &mut kept);
        batch.shared.headers = kept.into();
        outcome.passed.push(batch);
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Uuid {
    /// Where the id goes, unless the event has that header already; `id` by default.
    pub header: Option<String>,
    /// Put before each id.
    #[serde(default)]
    pub prefix: String,
}

impl Interceptor for Uuid {
    fn apply(&mut self, batch: Batch, outcome: &mut Outcome) {
        let (name, mut value) = (self.header.as_deref().unwrap_or("id").as_bytes(), self.prefix.clone().into_bytes());
        value.resize(self.prefix.len() + uuid::fmt::Hyphenated::LENGTH, 0);
        let mut random = vec![[0; 16]; batch.len()];
        aws_lc_rs::rand::fill(random.as_flattened_mut()).expect("the kernel gives random bytes");
        rewrite(batch, outcome, |event, edit| {
            if let Some(bytes) = random.pop().filter(|_| event.header(name).is_none()) {
                uuid::Builder::from_random_bytes(bytes)
                    .into_uuid()
                    .hyphenated()
                    .encode_lower(&mut value[self.prefix.len()..]);
                Attribute::Header(name, &value).pack(&mut edit.note);
            }
        });
    }
}
