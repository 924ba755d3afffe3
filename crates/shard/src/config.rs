//! What layouts need from a model's `config.json`.

use serde_json::{Map, Value};
use weightplane_base::Result;
use weightplane_formats::side_files;
use weightplane_plan::Catalog;

/// A parsed `config.json`.
pub(crate) struct Config(Map<String, Value>);

impl Config {
    /// The model's config, if it has one.
    pub(crate) fn of(catalog: &Catalog) -> Result<Option<Self>> {
        Ok(side_files::config(catalog)?.map(Self))
    }

    /// The value of `key`, at the top or in the text part of a multimodal model.
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        let top = self.0.get(key).filter(|value| !value.is_null());
        top.or_else(|| self.0.get("text_config")?.get(key).filter(|value| !value.is_null()))
    }

    pub(crate) fn model_type(&self) -> &str {
        self.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// The value of the first of `formulas` that has a positive one. A formula is a key, a number,
    /// or two of those joined by `+` or `/`.
    pub(crate) fn size(&self, formulas: &[String]) -> Option<u64> {
        formulas.iter().find_map(|formula| self.evaluate(formula).filter(|&size| size > 0))
    }

    fn evaluate(&self, formula: &str) -> Option<u64> {
        let term = |text: &str| text.trim().parse().ok().or_else(|| self.get(text.trim())?.as_u64());
        match (formula.split_once('+'), formula.split_once('/')) {
            (Some((a, b)), _) => term(a)?.checked_add(term(b)?),
            (_, Some((a, b))) => term(a)?.checked_div(term(b)?),
            _ => term(formula),
        }
    }

    /// Whether the model predicts tokens with its embedding. Older configs leave out the key where
    /// it is true, and it means nothing for a model without a head.
    pub(crate) fn ties_embeddings(&self) -> bool {
        let names = self.get("architectures").and_then(Value::as_array);
        self.get("tie_word_embeddings").and_then(Value::as_bool).unwrap_or(true)
            && names.is_none_or(|names| names.iter().filter_map(Value::as_str).any(may_predict_tokens))
    }
}

/// False for the classes of transformers that are known to have no head over the vocabulary.
fn may_predict_tokens(architecture: &str) -> bool {
    const HEADLESS: &[&str] = &[
        "Model",
        "ModelWithProjection",
        "Classification",
        "QuestionAnswering",
        "MultipleChoice",
        "NextSentencePrediction",
        "CTC",
    ];
    const BUT: &[&str] = &["HeadModel", "HeadsModel", "MTModel", "DecoderModel"];
    let ends_with = |ends: &[&str]| ends.iter().any(|end| architecture.ends_with(end));
    !ends_with(HEADLESS) || ends_with(BUT)
}
