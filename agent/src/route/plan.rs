//! Which store owes which stretch of the spool, through changes of configuration.
//!
//! A frame is routed by the table in force when it was committed. When the table changes, each
//! store's open leg ends and a new one begins. The backlog of a store that is gone passes to the
//! stores that take its categories now, except those that were sent it anyway.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Routes;
use crate::delivery::Children;
use crate::spool::Position;
use crate::succession;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    /// Names the leg's bookmark, and its stream wherever repeats are dropped.
    pub id: u64,
    /// `None` is the way to the dead letters.
    pub store: Option<String>,
    pub from: Position,
    pub until: Option<Position>,
    /// A category belongs to the leg if each of these holds.
    conditions: Vec<Condition>,
    /// The stores that have their own leg over this stretch and have existed ever since: the
    /// name that each had then, and has now.
    siblings: Vec<(String, String)>,
    pub children: Children,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Condition {
    Sends(Routes, String),
    DoesNotSend(Routes, String),
    HasNoRoute(Routes),
}

impl Leg {
    pub fn takes(&self, category: &[u8]) -> bool {
        self.conditions.iter().all(|condition| match condition {
            Condition::Sends(routes, store) => routes.sends(category, store),
            Condition::DoesNotSend(routes, store) => !routes.sends(category, store),
            Condition::HasNoRoute(routes) => !routes.has_route(category),
        })
    }

    /// Whether frames that were dead from the start go this way. Only one leg at a time says yes.
    pub fn takes_dead(&self) -> bool {
        matches!(self.conditions[..], [Condition::HasNoRoute(_)])
    }

    fn first_routes(&self) -> &Routes {
        let (Condition::Sends(routes, _) | Condition::DoesNotSend(routes, _) | Condition::HasNoRoute(routes)) =
            &self.conditions[0];
        routes
    }
}

/// Where each store writes, and what the stores below it take; by its name.
pub type Places = BTreeMap<String, (String, Children)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    routes: Routes,
    places: Places,
    /// Counts the changes, so that no two legs get one id.
    generation: u64,
    /// Oldest first.
    pub legs: Vec<Leg>,
}

impl Plan {
    /// After damage, the spool may end before a place that the plan names.
    pub fn clamp(&mut self, head: Position) {
        for leg in &mut self.legs {
            (leg.from, leg.until) = (leg.from.min(head), leg.until.map(|until| until.min(head)));
        }
    }

    pub fn changed_to(
        &self,
        routes: &Routes,
        places: &Places,
        head: Position,
        reached: impl Fn(&Leg) -> Position,
    ) -> Plan {
        let names = self.names_now(routes, places);
        let now_named = |store: &String| names.get(store).copied().cloned();
        let children = |places: &Places, store: &String| places.get(store).map(|(_, children)| children.clone());
        let is_same =
            |store| names.get(store) == Some(&store) && children(&self.places, store) == children(places, store);
        let unchanged = *routes == self.routes && routes.0.keys().all(is_same) && !self.legs.is_empty();
        let generation = self.generation + u64::from(!unchanged);
        let (mut legs, mut orphans) = (Vec::new(), Vec::new());
        for leg in &self.legs {
            let until = if unchanged { leg.until } else { leg.until.or(Some(head)) };
            if until.is_some_and(|until| reached(leg) >= until) {
                continue;
            }
            let siblings =
                leg.siblings.iter().filter_map(|(then, now)| Some((then.clone(), now_named(now)?))).collect();
            match leg.store.as_ref().map(now_named) {
                Some(None) => orphans.push(Leg { until, siblings, from: reached(leg), ..leg.clone() }),
                store => legs.push(Leg { until, siblings, store: store.flatten(), ..leg.clone() }),
            }
        }
        // What several of them owed alike is passed on once, by the one that is furthest behind.
        orphans.sort_by_key(|leg| leg.from);
        for (index, orphan) in orphans.iter().enumerate() {
            let twins = orphans[..index].iter().filter(|other| other.until == orphan.until).filter_map(|other| {
                match &other.conditions[..] {
                    [Condition::Sends(routes, store)] => Some(Condition::DoesNotSend(routes.clone(), store.clone())),
                    _ => None,
                }
            });
            legs.extend(heirs(
                &Leg { conditions: orphan.conditions.iter().cloned().chain(twins).collect(), ..orphan.clone() },
                routes,
            ));
        }
        legs.sort_by_key(|leg| (leg.until.is_none(), leg.until));
        if !unchanged {
            // With no earlier plan, all that the spool holds is still owed.
            let from = if self.legs.is_empty() { Position::default() } else { head };
            legs.extend(takers(routes).map(|(store, condition)| Leg {
                id: leg_id(generation, &store),
                children: store.as_ref().and_then(|store| children(places, store)).unwrap_or_default(),
                store,
                from,
                until: None,
                conditions: vec![condition],
                siblings: routes.0.keys().map(|name| (name.clone(), name.clone())).collect(),
            }));
        }
        Plan { routes: routes.clone(), places: places.clone(), generation, legs }
    }

    /// What each store that is still there is called now. One that is renamed, or whose address is
    /// corrected, carries on the same stream, so a collector still knows its repeats.
    fn names_now<'a>(&'a self, routes: &'a Routes, places: &'a Places) -> BTreeMap<&'a String, &'a String> {
        let stores = |routes: &'a Routes, places: &'a Places| {
            let place = |name| places.get(name).map(|(place, _)| place);
            Vec::from_iter(routes.0.iter().map(|(name, categories)| (name, place(name), categories)))
        };
        let pairs = succession::pairs(
            stores(&self.routes, &self.places),
            stores(routes, places),
            &[
                &|a, b| (a.0, a.1) == (b.0, b.1),
                &|a, b| (a.1, a.2) == (b.1, b.2),
                &|a, b| a.0 == b.0,
                &|a, b| a.1 == b.1,
                &|a, b| a.2 == b.2,
            ],
        );
        pairs.into_iter().map(|(old, new)| (old.0, new.0)).collect()
    }
}

fn takers(routes: &Routes) -> impl Iterator<Item = (Option<String>, Condition)> {
    let stores = routes.0.keys().map(|name| (Some(name.clone()), Condition::Sends(routes.clone(), name.clone())));
    stores.chain([(None, Condition::HasNoRoute(routes.clone()))])
}

fn heirs(leg: &Leg, routes: &Routes) -> impl Iterator<Item = Leg> {
    takers(routes).map(move |(store, condition)| {
        let served = leg.siblings.iter().filter(|(_, now)| Some(now) == store.as_ref());
        let unserved = served.map(|(then, _)| Condition::DoesNotSend(leg.first_routes().clone(), then.clone()));
        let conditions = leg.conditions.iter().cloned().chain([condition]).chain(unserved).collect();
        Leg { id: leg_id(leg.id, &store), store, conditions, ..leg.clone() }
    })
}

/// Not random, so that a plan that is lost and made again names the same streams.
fn leg_id(seed: u64, store: &Option<String>) -> u64 {
    xxh3_64_with_seed(format!("{store:?}").as_bytes(), seed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::table::tests::routes;

    const HEAD: Position = Position { seq: 10, events: 10 };

    /// A store's place is its name up to a space.
    fn changed(plan: &Plan, stores: &[(&str, &[&str])], head: Position, reached: fn(&Leg) -> Position) -> Plan {
        let places =
            stores.iter().map(|(name, _)| (name.to_string(), (name.split(' ').take(1).collect(), Children::new())));
        plan.changed_to(&routes(stores), &places.collect(), head, reached)
    }

    fn change(old: &[(&str, &[&str])], new: &[(&str, &[&str])]) -> (Plan, Plan) {
        let first = changed(&Plan::default(), old, Position::default(), |leg| leg.from);
        let second = changed(&first, new, HEAD, |leg| leg.from);
        (first, second)
    }

    /// Who gets an event of this category that was spooled before the change.
    fn backlog_goes_to<'a>(plan: &'a Plan, category: &str) -> Vec<&'a str> {
        let legs = plan.legs.iter().filter(|leg| leg.until.is_some() && leg.takes(category.as_bytes()));
        legs.map(|leg| leg.store.as_deref().unwrap_or("dead")).collect()
    }

    #[test]
    fn a_moved_category_leaves_its_backlog_with_the_old_store() {
        let (_, plan) = change(&[("a", &["web"]), ("b", &[])], &[("a", &["db"]), ("b", &[])]);
        assert_eq!((backlog_goes_to(&plan, "web"), backlog_goes_to(&plan, "db")), (vec!["a"], vec!["b"]));
    }

    #[test]
    fn a_removed_store_passes_its_backlog_on_once() {
        let (_, plan) = change(&[("a", &["web", "db", "x"]), ("b", &["db"])], &[("b", &["db", "web"])]);
        assert_eq!(backlog_goes_to(&plan, "web"), ["b"]);
        assert_eq!(backlog_goes_to(&plan, "db"), ["b"]);
        assert_eq!(backlog_goes_to(&plan, "x"), ["dead"]);
    }

    #[test]
    fn two_stores_that_become_one_pass_their_backlog_on_once() {
        let (_, plan) = change(&[("a", &[]), ("b", &[])], &[("c", &[])]);
        assert_eq!(backlog_goes_to(&plan, "web"), ["c"]);
    }

    #[test]
    fn a_store_that_was_away_does_not_count_as_served() {
        let (_, mut plan) = change(&[("a", &[]), ("b", &[])], &[("a", &[])]);
        for stores in [&[("a", &[][..]), ("b", &[])][..], &[("b", &[])]] {
            plan = changed(&plan, stores, HEAD, |leg| leg.from);
        }
        assert!(backlog_goes_to(&plan, "web").contains(&"b"));
    }

    #[test]
    fn a_corrected_address_keeps_the_stream() {
        let (first, second) = change(&[("network:typo", &[])], &[("network:right", &[])]);
        assert_eq!(backlog_goes_to(&second, "web"), ["network:right"]);
        assert_eq!(second.legs[0].id, first.legs[0].id);
    }

    #[test]
    fn stores_that_are_named_at_once_keep_their_own_backlogs() {
        let (first, second) = change(&[("a", &[]), ("b", &[]), ("c", &[])], &[("a named", &[]), ("b named", &[])]);
        let owners = second.legs.iter().filter(|leg| leg.until.is_some() && leg.takes(b"web"));
        assert!(owners.map(|leg| leg.id).eq(first.legs[..2].iter().map(|leg| leg.id)));
    }

    #[test]
    fn finished_legs_go_and_the_same_routes_change_nothing() {
        let (first, second) = change(&[("a", &[])], &[("a", &[])]);
        assert_eq!(first, second);
        assert_eq!(changed(&first, &[("b", &["x"])], HEAD, |_| HEAD).legs.len(), 2);
    }
}
