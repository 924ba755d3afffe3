//! Picking and renaming by dotted name.

use std::collections::HashMap;

use weightplane_base::{ErrorKind, Fault, Result};

/// Patterns that do not fit a model's names.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum NameError {
    #[error("{cause}")]
    BadGlob { cause: globset::Error },
    #[error("{option} {pattern:?} matches no tensor of {model}, whose names are like {example:?}")]
    NoMatch { option: &'static str, pattern: String, model: String, example: String },
    #[error("renaming makes a collision: {first:?} and {second:?} would both be {name:?}")]
    Collision { first: String, second: String, name: String },
    #[error(
        "renaming turns {old:?} into {new:?}, which is empty or has an empty part; put the dots in the rule too"
    )]
    EmptyPart { old: String, new: String },
}

impl Fault for NameError {
    fn kind(&self) -> ErrorKind {
        if matches!(self, Self::BadGlob { .. }) { ErrorKind::Usage } else { ErrorKind::Mismatch }
    }
}

fn no_match(option: &'static str, pattern: &str, names: &[String], model: &str) -> NameError {
    NameError::NoMatch {
        option,
        pattern: pattern.into(),
        model: model.into(),
        example: names.last().cloned().unwrap_or_default(),
    }
}

/// The positions of the `names` of `model` that match one of the globs `patterns`, or that lie under a
/// name that does. With no patterns, all of them.
pub fn pick(names: &[String], patterns: &[String], model: &str) -> Result<Vec<usize>> {
    let mut kept = vec![patterns.is_empty(); names.len()];
    for pattern in patterns {
        let glob =
            globset::Glob::new(pattern).map_err(|cause| NameError::BadGlob { cause })?.compile_matcher();
        let matches = |name: &str| {
            glob.is_match(name) || name.match_indices('.').any(|(end, _)| glob.is_match(&name[..end]))
        };
        let matching = names.iter().zip(&mut kept).filter(|(name, _)| matches(name));
        if matching.map(|(_, kept)| *kept = true).count() == 0 {
            return Err(no_match("the pattern", pattern, names, model).into());
        }
    }
    Ok((0..names.len()).filter(|&index| kept[index]).collect())
}

/// Applies `rules` in order: each replaces the first occurrence of some whole parts of a name.
pub fn rename(names: &mut [String], rules: &[(String, String)], model: &str) -> Result<()> {
    if rules.is_empty() {
        return Ok(());
    }
    let before = names.to_vec();
    for (old, new) in rules {
        let found = names.iter_mut().filter_map(|name| Some((find_parts(name, old)?, name)));
        if found.map(|(start, name)| name.replace_range(start..start + old.len(), new)).count() == 0 {
            return Err(no_match("the renaming of", old, names, model).into());
        }
    }
    let has_empty_part = |name: &str| name.split('.').any(str::is_empty);
    if let Some((new, old)) =
        names.iter().zip(&before).find(|(new, old)| has_empty_part(new) && !has_empty_part(old))
    {
        return Err(NameError::EmptyPart { old: old.clone(), new: new.clone() }.into());
    }
    let mut taken = HashMap::new();
    for (name, second) in names.iter().zip(&before) {
        if let Some(first) = taken.insert(name, second).filter(|&first| first != second) {
            return Err(NameError::Collision {
                first: first.clone(),
                second: second.clone(),
                name: name.clone(),
            }
            .into());
        }
    }
    Ok(())
}

/// Where `parts` first occurs in `name` without starting or ending inside a part, so that
/// `layers.1` leaves `layers.10` alone.
fn find_parts(name: &str, parts: &str) -> Option<usize> {
    let is_boundary =
        |at: usize| at == 0 || at == name.len() || name[..at].ends_with('.') || name[at..].starts_with('.');
    let mut starts = name.char_indices().map(|(start, _)| start);
    starts.find(|&start| {
        name[start..].starts_with(parts) && is_boundary(start) && is_boundary(start + parts.len())
    })
}
