//! The table of model families: the built-in one, and a user's additions.

mod rule;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_storage::Location;

pub(crate) use self::rule::{Experts, Part, Rule};
use crate::LayoutError;
use crate::layers::is_number;
use crate::yaml::{self, Strings};

const BUILT_IN: &str = include_str!("families.yml");
/// The most names that one pattern may stand for.
const MAX_EXPANSIONS: usize = 1024;

/// A family as it is typed.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Entry {
    extends: Option<String>,
    model_types: Option<Strings>,
    prefixes: Option<Strings>,
    embedding: Option<String>,
    head: Option<String>,
    sizes: Sizes,
    cut: BTreeMap<String, Rule>,
    whole: Strings,
}

/// Where `config.json` gives each size: formulas, of which the first with a value counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sizes {
    pub(crate) heads: Option<Strings>,
    pub(crate) kv_heads: Option<Strings>,
    pub(crate) head_size: Option<Strings>,
    pub(crate) experts: Option<Strings>,
}

/// How the tensors of some models are cut, with all that it extends filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Family {
    pub(crate) name: String,
    model_types: Vec<String>,
    prefixes: Vec<String>,
    embedding: Option<String>,
    head: Option<String>,
    pub(crate) sizes: Sizes,
    /// By name without its prefix, and with `*` for each number.
    rules: BTreeMap<String, Rule>,
}

impl Family {
    /// The rule for the tensor `name`, and the last number in that name.
    pub(crate) fn rule(&self, name: &str) -> Option<(&Rule, Option<u64>)> {
        let name = self.without_prefix(name);
        let pattern: Vec<_> = name.split('.').map(|part| if is_number(part) { "*" } else { part }).collect();
        let number = name.rsplit('.').find(|part| is_number(part)).and_then(|part| part.parse().ok());
        Some((self.rules.get(&pattern.join("."))?, number))
    }

    pub(crate) fn is_embedding(&self, name: &str) -> bool {
        self.embedding.as_deref() == Some(self.without_prefix(name))
    }

    pub(crate) fn is_head(&self, name: &str) -> bool {
        self.head.as_deref() == Some(self.without_prefix(name))
    }

    fn without_prefix<'a>(&self, name: &'a str) -> &'a str {
        self.prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
    }

    /// Adds what `entry` says to this, the family that it extends. An error is what is wrong with it.
    fn extended(mut self, name: &str, entry: Entry) -> Result<Self, String> {
        self.name = name.into();
        self.model_types = entry.model_types.map_or_else(|| vec![name.into()], |types| types.0);
        self.prefixes = entry.prefixes.map_or(self.prefixes, |prefixes| prefixes.0);
        self.embedding = entry.embedding.map(|name| self.without_prefix(&name).into()).or(self.embedding);
        self.head = entry.head.map(|name| self.without_prefix(&name).into()).or(self.head);
        self.sizes = Sizes {
            heads: entry.sizes.heads.or(self.sizes.heads),
            kv_heads: entry.sizes.kv_heads.or(self.sizes.kv_heads),
            head_size: entry.sizes.head_size.or(self.sizes.head_size),
            experts: entry.sizes.experts.or(self.sizes.experts),
        };
        let mut rules = BTreeMap::new();
        let whole = entry.whole.0.into_iter().map(|pattern| (pattern, Rule::default()));
        for (pattern, rule) in entry.cut.into_iter().chain(whole) {
            if let Some(problem) = rule.problem() {
                return Err(format!("has a bad rule for {pattern:?}: {problem}"));
            }
            let names = expand_braces(&pattern).ok_or_else(|| {
                format!("has unmatched braces, or over {MAX_EXPANSIONS} choices, in {pattern:?}")
            })?;
            for name in names {
                if rules
                    .insert(self.without_prefix(&name).to_owned(), rule.clone())
                    .is_some_and(|other| other != rule)
                {
                    return Err(format!("has two different rules for {name:?}"));
                }
            }
        }
        self.rules.extend(rules);
        Ok(self)
    }
}

/// `a.{b,c}` as `a.b` and `a.c`.
fn expand_braces(pattern: &str) -> Option<Vec<String>> {
    let mut groups = pattern.split('{');
    let mut names = vec![groups.next()?.to_owned()];
    for group in groups {
        let (choices, rest) = group.split_once('}')?;
        if names.len() * choices.split(',').count() > MAX_EXPANSIONS {
            return None;
        }
        let with_choice =
            |choice: &str| names.iter().map(|name| [name, choice.trim(), rest].concat()).collect::<Vec<_>>();
        names = choices.split(',').flat_map(with_choice).collect();
    }
    Some(names).filter(|names| !names[0].contains('}'))
}

/// A user's families. They come before the built-in ones, which need no mention.
#[derive(Clone, Debug, Default)]
pub struct Families(Vec<Family>);

impl Families {
    /// Reads the file at `location`.
    pub fn read(location: &Location) -> Result<Self> {
        Self::parse(&location.open()?.read_text(yaml::SIZE_LIMIT)?, &location.to_string())
    }

    /// Parses `text`. `path` names it in errors.
    pub fn parse(text: &str, path: &str) -> Result<Self> {
        let families = Self::parse_over(&Self::built_in()?, text, path)?;
        if families.0.is_empty() {
            return Err(LayoutError::Yaml {
                path: path.into(),
                what: "table of families",
                cause: "it is empty".into(),
            }
            .into());
        }
        Ok(families)
    }

    /// The family that has `model_type`, if the user's does.
    pub(crate) fn own(&self, model_type: &str) -> Option<&Family> {
        self.0.iter().find(|family| family.model_types.iter().any(|known| known == model_type))
    }

    /// The family that has `model_type`.
    pub(crate) fn find(&self, model_type: &str) -> Result<Family> {
        let built_in = Self::built_in()?;
        self.own(model_type).or(built_in.own(model_type)).cloned().ok_or_else(|| {
            let mut known: Vec<_> =
                self.0.iter().chain(&built_in.0).flat_map(|family| family.model_types.clone()).collect();
            known.sort();
            LayoutError::UnknownFamily { model_type: model_type.into(), known: known.join(", ") }.into()
        })
    }

    fn built_in() -> Result<Self> {
        Self::parse_over(&Self::default(), BUILT_IN, "the built-in families")
    }

    fn parse_over(built_in: &Self, text: &str, path: &str) -> Result<Self> {
        let mut waiting: BTreeMap<String, Entry> = yaml::parse(text, path, "table of families")?;
        let bad = |family: &str, problem| LayoutError::BadFamily {
            path: path.into(),
            family: family.into(),
            problem,
        };
        let mut done = Self::default();
        // A family that extends its own name extends the built-in one.
        let waits = |waiting: &BTreeMap<String, Entry>, name: &String| {
            waiting[name]
                .extends
                .as_ref()
                .is_some_and(|parent| parent != name && waiting.contains_key(parent))
        };
        while let Some(name) = waiting.keys().find(|name| !waits(&waiting, name)).cloned() {
            let entry = waiting.remove(&name).unwrap_or_default();
            let named = |parent: &String| {
                let is_parent = |family: &&Family| family.name == *parent;
                let found = done
                    .0
                    .iter()
                    .find(is_parent)
                    .or(built_in.0.iter().find(is_parent))
                    .or(built_in.own(parent));
                found.cloned().ok_or_else(|| bad(&name, format!("extends {parent:?}, which is not a family")))
            };
            let parent = entry.extends.as_ref().map(named).transpose()?.unwrap_or_default();
            let family = parent.extended(&name, entry).map_err(|problem| bad(&name, problem))?;
            if let Some(other) = family.model_types.iter().find_map(|model_type| done.own(model_type)) {
                return Err(bad(&name, format!("has a model type that {:?} has too", other.name)).into());
            }
            done.0.push(family);
        }
        match waiting.keys().next() {
            Some(name) => Err(bad(name, "extends itself, through others".into()).into()),
            None => Ok(done),
        }
    }
}

impl From<Family> for Families {
    fn from(family: Family) -> Self {
        Self(vec![family])
    }
}
