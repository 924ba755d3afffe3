use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use weightplane_base::Result;

use crate::StorageError;

/// A longer timeout would be a hang by another name.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(600);

/// The variables that configure remote storage. An empty one counts as unset.
///
/// It has no `Debug`, because it holds keys and tokens.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// This process's own, less those that are not text.
    pub fn of_process() -> Self {
        std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect()
    }

    /// The same, with `name` set to `value`.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        match value.into() {
            value if value.is_empty() => self.0.remove(&name.into()),
            value => self.0.insert(name.into(), value),
        };
        self
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    #[cfg(feature = "s3")]
    pub(crate) fn starting_with(&self, prefix: &str) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().filter(move |(name, _)| name.starts_with(prefix))
    }

    pub(crate) fn http_url(&self, name: &'static str) -> Result<Option<Url>> {
        let parse = |text: &str| Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        self.parsed(name, "an http:// or https:// URL", parse)
    }

    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
    }

    /// A path in which a leading `~` stands for the home folder, as no shell may have seen it.
    pub(crate) fn path(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from(self.get(name)?);
        Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| self.home().join(rest)))
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.get("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default()
    }

    /// A time in seconds, where zero stands for `default`.
    pub(crate) fn timeout(&self, name: &'static str, default: Duration) -> Result<Duration> {
        let parse = |text: &str| text.parse::<f64>().ok().filter(|seconds| *seconds >= 0.0);
        let seconds = self.parsed(name, "a number of seconds", parse)?.filter(|seconds| *seconds > 0.0);
        Ok(seconds
            .map_or(default, |seconds| Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64()))))
    }

    /// How often a request that failed for a passing reason is sent again.
    pub(crate) fn retries(&self) -> Result<u8> {
        Ok(self.parsed("WEIGHTPLANE_RETRIES", "a count up to 255", |text| text.parse().ok())?.unwrap_or(4))
    }

    fn parsed<T>(
        &self,
        name: &'static str,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |text: &str| parse(text.trim()).ok_or(StorageError::BadSetting { name, expected });
        Ok(self.get(name).map(parse).transpose()?)
    }
}

impl<Name: Into<String>, Value: Into<String>> FromIterator<(Name, Value)> for Environment {
    fn from_iter<I: IntoIterator<Item = (Name, Value)>>(variables: I) -> Self {
        variables.into_iter().fold(Self::default(), |all, (name, value)| all.with(name, value))
    }
}
