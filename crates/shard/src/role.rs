//! Where in a model a tensor or a stack of layers runs, as far as its name tells.

use crate::family::Family;

/// Whole parts of names. Any name with `emb` in it is an input too.
const INPUTS: &[&str] = &[
    "cls_token",
    "mask_token",
    "stem",
    "conv1",
    "conv2",
    "bn1",
    "conv_in",
    "wpe",
    "project_in",
    "feature_extractor",
    "feature_projection",
    "pre_layrnorm",
    "pre_layernorm",
    "layernorm_pre",
    "ln_pre",
    "norm_pre",
];
const TOKEN_TABLES: &[&str] =
    &["embed_tokens", "wte", "shared", "word_embeddings", "tok_embeddings", "token_embedding", "embed_in"];
const BRIDGES: &[&str] = &["multi_modal_projector", "mm_projector", "connector", "image_newline"];
/// These follow the layers, though their names speak of embeddings.
const FINAL_NORMS: &[&str] = &["embedding_norm", "emb_layer_norm_after"];
const HEADS: &[&str] =
    &["lm_head", "head", "output", "embed_out", "unembed", "proj_out", "classifier", "score", "cls", "fc"];
/// Stacks of layers that run before a model's other stacks.
const EARLY_STACKS: &[&str] = &["encoder", "vision", "visual", "audio"];

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// The token embedding.
    Tokens,
    /// What else comes before a stack.
    Input,
    /// What leads from a tower to the language model.
    Bridge,
    Other,
    Head,
}

impl Role {
    pub(crate) fn of(name: &str, family: Option<&Family>) -> Self {
        let has_part = |names: &[&str]| name.split('.').any(|part| names.contains(&part));
        match family {
            Some(family) if family.is_embedding(name) => Self::Tokens,
            Some(family) if family.is_head(name) => Self::Head,
            _ if has_part(BRIDGES) => Self::Bridge,
            _ if has_part(HEADS) => Self::Head,
            _ if has_part(TOKEN_TABLES) => Self::Tokens,
            _ if has_part(FINAL_NORMS) => Self::Other,
            _ if has_part(INPUTS) || name.contains("emb") => Self::Input,
            _ => Self::Other,
        }
    }
}

/// Sorts stacks of layers in the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Input,
    /// An encoder or a tower.
    Early,
    Bridge,
    Main,
    Head,
}

impl Phase {
    pub(crate) fn of(stack: &str) -> Self {
        match Role::of(stack, None) {
            Role::Tokens | Role::Input => Self::Input,
            Role::Other if EARLY_STACKS.iter().any(|early| stack.contains(early)) => Self::Early,
            Role::Bridge => Self::Bridge,
            Role::Other => Self::Main,
            Role::Head => Self::Head,
        }
    }
}
