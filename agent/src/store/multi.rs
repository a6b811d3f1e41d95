//! `multi`: every child gets every parcel.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Prepared, Site, compose};
use crate::delivery::{Health, Parcel, Receipt, Store};
use crate::event::Codec;
use crate::route::Categories;
use crate::{dead_letters, observe};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The children. One with `categories` takes only those.
    pub stores: Vec<super::Settings>,
    /// `"all"` waits for every child. `"any"` gives up, and counts, the copies of children that are down.
    #[serde(default)]
    pub success: Success,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Success {
    #[default]
    All,
    Any,
}

struct Child {
    /// Set if a sibling writes to the same place, which must not take the copy for a repeat. The others
    /// keep the parcel's stream, so that they know their repeats after any change to the `multi`.
    branch: Option<String>,
    place: String,
    categories: Categories,
    store: Arc<dyn Store>,
}

struct Multi {
    children: Vec<Child>,
    success: Success,
    codec: Codec,
    dead_end: Arc<dyn Store>,
    health: Health,
}

impl Settings {
    pub fn prepare(&self, codec: Codec, site: &Site) -> anyhow::Result<Prepared> {
        anyhow::ensure!(!self.stores.is_empty(), "`stores` is empty; list at least one");
        let places = |store: &super::Settings| Vec::from_iter(store.leaves().map(super::Settings::place));
        let (places, success) = (Vec::from_iter(self.stores.iter().map(places)), self.success);
        let shares =
            |own: &Vec<String>| places.iter().filter(|other| own.iter().any(|it| other.contains(it))).count() > 1;
        let branches =
            super::distinct_names(&self.stores).into_iter().zip(&places).map(|(name, own)| shares(own).then_some(name));
        let below = Site { copied: true, ..site.clone() };
        let prepared = self.stores.iter().map(|store| store.prepare(&below)).collect::<anyhow::Result<_>>()?;
        let categories = self.stores.iter().map(|store| (store.place(), store.categories.to_vec()));
        let labels = Vec::from_iter(branches.zip(categories));
        Ok(Box::new(move |yard| {
            let stores = super::start_children(prepared, yard)?;
            let needed = if success == Success::All { stores.len() } else { 1 };
            let healths = stores.iter().map(|store| store.health()).collect();
            let health = compose::combined_health(healths, &yard.crew, move |up| up >= needed);
            let children = labels.into_iter().zip(stores).map(|((branch, (place, categories)), store)| Child {
                branch,
                place,
                categories,
                store,
            });
            Ok(Arc::new(Multi {
                children: children.collect(),
                success,
                codec,
                dead_end: yard.dead_end.clone(),
                health,
            }))
        }))
    }
}

impl Multi {
    fn copy(&self, takers: &[usize], parcel: Parcel) -> Receipt {
        if takers.is_empty() {
            return self.dead_end.send(parcel);
        }
        let mut children = Vec::from_iter(takers.iter().map(|index| &self.children[*index]));
        // A child that is down would only hold its copies in memory until it next tries.
        let up = Vec::from_iter(children.iter().copied().filter(|child| *child.store.health().borrow()));
        if self.success == Success::Any && !up.is_empty() {
            (up.len()..children.len()).for_each(|_| give_up(parcel.frame.events()));
            children = up;
        }
        let copies = children.into_iter().map(|child| {
            let branch = child.branch.as_ref().map(|name| parcel.branch(name.as_bytes(), parcel.frame.clone()));
            (child, child.store.send(branch.unwrap_or_else(|| parcel.clone())))
        });
        match self.success {
            Success::All => compose::all(copies.map(|(_, receipt)| receipt).collect()),
            Success::Any => {
                any(copies.map(|(child, receipt)| (child.store.health(), receipt)).collect(), parcel.frame.events())
            }
        }
    }
}

fn give_up(events: u64) {
    observe::metrics::ADDED.with(&["(routes)"]).add(events);
    observe::lose(events, "copy_given_up", "a child of a multi store with success = \"any\" is down");
}

/// Waits for one copy to be stored, and for each other one until it is too, or its store is down.
fn any(copies: Vec<(Health, Receipt)>, events: u64) -> Receipt {
    let one_stored = tokio_util::sync::CancellationToken::new();
    let copies = copies.into_iter().map(|(mut health, receipt)| {
        let one_stored = one_stored.clone();
        async move {
            let hopeless = async {
                one_stored.cancelled().await;
                if health.wait_for(|up| !up).await.is_err() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                biased;
                () = receipt => one_stored.cancel(),
                () = hopeless => give_up(events),
            }
        }
    });
    copies.collect::<FuturesUnordered<_>>().collect::<()>().boxed()
}

impl Store for Multi {
    fn send(&self, parcel: Parcel) -> Receipt {
        let takers = |category: &[u8]| {
            let takes = |child: &Child| parcel.is_for(&child.place, &child.categories, category);
            Some(Vec::from_iter((0..self.children.len()).filter(|index| takes(&self.children[*index]))))
        };
        let parts = match self.children.iter().all(|child| child.categories.is_empty()) {
            true => Ok(vec![(Vec::from_iter(0..self.children.len()), parcel.frame.clone())]),
            false => parcel.frame.partition_by_category(self.codec, takers),
        };
        let parts = parts.unwrap_or_else(|error| dead_letters::count_malformed(&parcel.frame, error));
        compose::all(parts.into_iter().map(|(takers, frame)| self.copy(&takers, parcel.part(frame))).collect())
    }

    fn health(&self) -> Health {
        self.health.clone()
    }
}
