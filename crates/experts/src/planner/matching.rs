use std::cmp::Reverse;

/// Pairs each of `count` places with one of as many contents, those first that are most often in
/// `shared`. `are_alike` must be an equivalence, and only what is alike is paired.
pub(super) fn match_by_overlap(
    count: usize,
    mut shared: Vec<(usize, usize)>,
    are_alike: impl Fn(usize, usize) -> bool,
) -> Vec<usize> {
    shared.sort_unstable();
    let mut ranked: Vec<_> = shared.chunk_by(|a, b| a == b).map(|run| (Reverse(run.len()), run[0])).collect();
    ranked.sort_unstable();
    let (mut matched, mut is_taken) = (vec![None; count], vec![false; count]);
    for (_, (place, content)) in ranked {
        if matched[place].is_none() && !is_taken[content] && are_alike(place, content) {
            (matched[place], is_taken[content]) = (Some(content), true);
        }
    }
    let complete = |(place, matched): (usize, Option<usize>)| {
        let free = || (0..count).find(|&content| !is_taken[content] && are_alike(place, content));
        let content = matched.or_else(free).unwrap_or(place);
        is_taken[content] = true;
        content
    };
    matched.into_iter().enumerate().map(complete).collect()
}
