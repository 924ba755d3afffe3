//! Files that people type.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weightplane_base::Result;

use crate::LayoutError;

/// The largest topology or family file.
pub(crate) const SIZE_LIMIT: u64 = 4 << 20;

/// Parses the file `path`, which should be a `what`.
pub(crate) fn parse<T: DeserializeOwned>(text: &str, path: &str, what: &'static str) -> Result<T> {
    serde_saphyr::from_str(text).map_err(|cause| {
        // The default wording advises the programmer who calls the library.
        let cause = cause.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        LayoutError::Yaml { path: path.into(), what, cause }.into()
    })
}

/// For a field that counts as not given when nothing follows its colon.
pub(crate) fn default_if_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A list of strings, which may be typed as a single one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub(crate) struct Strings(pub(crate) Vec<String>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Scalar {
            Text(String),
            Number(u64),
        }
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a name, or a list of names")]
        enum Typed {
            One(Scalar),
            Many(Vec<Scalar>),
            Nothing(()),
        }
        let text = |scalar| match scalar {
            Scalar::Text(text) => text.trim().to_owned(),
            Scalar::Number(number) => number.to_string(),
        };
        Ok(Self(match Typed::deserialize(deserializer)? {
            Typed::One(one) => vec![text(one)],
            Typed::Many(many) => many.into_iter().map(text).collect(),
            Typed::Nothing(()) => Vec::new(),
        }))
    }
}
