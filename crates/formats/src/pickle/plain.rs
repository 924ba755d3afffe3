//! Pickled values as JSON, for reports.

use std::borrow::Cow;

use serde_json::{Number, Value as Json};

use super::{Node, Value};

/// Roughly the longest text that one value may turn into.
const MAX_BYTES: usize = 16 << 10;
const MAX_DEPTH: usize = 16;

impl<'a> Value<'a> {
    /// The value, if it is small and made only of Python's plain types.
    pub(crate) fn to_json(self) -> Option<Json> {
        self.to_json_within(&mut { MAX_BYTES }, MAX_DEPTH)
    }

    /// A dict's key as Python's `str` spells it, if it is text or another simple value.
    pub(crate) fn key_text(self) -> Option<Cow<'a, str>> {
        Some(match *self.node() {
            Node::Str(text) => text.into(),
            Node::Int(value) => value.to_string().into(),
            Node::Float(value) => format!("{value:?}").into(),
            Node::Bool(value) => if value { "True" } else { "False" }.into(),
            Node::None => "None".into(),
            _ => return None,
        })
    }

    fn to_json_within(self, budget: &mut usize, depth: usize) -> Option<Json> {
        *budget = budget.checked_sub(8 + self.str().map_or(0, str::len))?;
        let depth = depth.checked_sub(1)?;
        if let Some(items) = self.items() {
            return items.map(|item| item.to_json_within(budget, depth)).collect();
        }
        if let Some(pairs) = self.pairs() {
            let entry = |(key, value): (Self, Self)| {
                let key = key.key_text()?;
                *budget = budget.checked_sub(key.len())?;
                Some((key.into_owned(), value.to_json_within(budget, depth)?))
            };
            return pairs.map(entry).collect::<Option<_>>().map(Json::Object);
        }
        match *self.node() {
            Node::None => Some(Json::Null),
            Node::Bool(value) => Some(value.into()),
            Node::Int(value) => Number::from_i128(value).map(Json::Number),
            Node::Float(value) if value.is_finite() => Some(value.into()),
            // JSON has no number for the infinity that a best loss often starts as.
            Node::Float(value) => Some(value.to_string().into()),
            Node::Str(text) => Some(text.into()),
            _ => None,
        }
    }
}
