//! Pairs what a new configuration lacks with what it has gained, so that an edit keeps a backlog.

type Likeness<'a, T> = &'a dyn Fn(&T, &T) -> bool;

/// Each of `gone` with its successor among `new`. The likenesses are tried in order, and one
/// counts only where it leaves no doubt.
pub fn pairs<T>(mut gone: Vec<T>, mut new: Vec<T>, likenesses: &[Likeness<T>]) -> Vec<(T, T)> {
    let mut pairs = Vec::new();
    for alike in likenesses {
        for index in (0..gone.len()).rev() {
            let heirs = Vec::from_iter((0..new.len()).filter(|at| alike(&gone[index], &new[*at])));
            if let [heir] = heirs[..]
                && gone.iter().filter(|other| alike(other, &new[heir])).count() == 1
            {
                pairs.push((gone.remove(index), new.remove(heir)));
            }
        }
    }
    pairs
}

#[test]
fn a_doubtful_likeness_waits_for_a_later_one() {
    let same = |at: usize| move |a: &&str, b: &&str| a.as_bytes()[at] == b.as_bytes()[at];
    let found = pairs(vec!["a1", "b2", "b3", "c4"], vec!["b3", "a2", "c5", "c6"], &[&same(0), &same(1)]);
    assert_eq!(found, [("a1", "a2"), ("b3", "b3")]);
}
