use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;

use crate::error::usage;

/// How the ranks of a call pass data on. Within each of several hosts it is always `Direct`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    /// Chosen from the size of the call and the hosts.
    #[default]
    Auto,
    /// Every rank talks to every other, and a slice's owner adds all contributions in order.
    Direct,
    /// Every rank talks to its two neighbours.
    Ring,
    /// Up and down a binary tree.
    Tree,
}

impl Algorithm {
    pub(crate) const ALL: [Self; 4] = [Self::Auto, Self::Direct, Self::Ring, Self::Tree];

    /// The name in lower case.
    pub fn name(self) -> &'static str {
        ["auto", "direct", "ring", "tree"][self as usize]
    }
}

impl FromStr for Algorithm {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|each| each.name().eq_ignore_ascii_case(name));
        known.ok_or("use auto, direct, ring or tree")
    }
}

/// What carries data between the ranks of one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Shared memory, or TCP where there is too little of it.
    #[default]
    Auto,
    /// TCP, as between hosts.
    Tcp,
}

impl FromStr for Transport {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "auto" | "shm" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            _ => Err("use auto or tcp"),
        }
    }
}

/// Asked a few times a second while a call waits. An error ends the wait, and is returned from it.
pub type Interrupt = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// The settings of a group. [`from_env`](Self::from_env) reads each from the variable named here.
#[derive(Clone)]
pub struct GroupOptions {
    /// How long to wait for a rank that is alive, but busy. 30 minutes by default.
    pub timeout: Duration,
    /// `WEIGHTPLANE_SILENCE`, in seconds: how soon a frozen or cut-off rank is named. 60 by default.
    pub silence: Duration,
    /// `WEIGHTPLANE_ALGORITHM`.
    pub algorithm: Algorithm,
    /// `WEIGHTPLANE_TRANSPORT`.
    pub transport: Transport,
    /// `WEIGHTPLANE_SECRET`: what a peer must know to be let in.
    pub secret: Option<String>,
    /// `WEIGHTPLANE_INTERFACE`, or else `GLOO_SOCKET_IFNAME`: the name or address to listen on. By
    /// default, the interface that reaches the other hosts.
    pub interface: Option<String>,
    /// `WEIGHTPLANE_HOST`: the name of this host. Ranks with different names count as on different hosts.
    pub host: Option<String>,
    /// `WEIGHTPLANE_HOSTS`, with commas: the names or addresses of the hosts in ring order. By default
    /// they follow their lowest ranks.
    pub hosts: Vec<String>,
    /// A way to stop waiting, such as for Ctrl-C.
    pub interrupt: Interrupt,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(1800),
            silence: Duration::from_secs(60),
            algorithm: Algorithm::Auto,
            transport: Transport::Auto,
            secret: None,
            interface: None,
            host: None,
            hosts: Vec::new(),
            interrupt: Arc::new(|| Ok(())),
        }
    }
}

impl GroupOptions {
    /// The defaults, with what the environment sets.
    pub fn from_env() -> Result<Self> {
        let defaults = Self::default();
        let silence = parsed::<f64>(&variable, "WEIGHTPLANE_SILENCE")?.map(Duration::try_from_secs_f64);
        let silence = silence.transpose().map_err(|why| usage(format!("WEIGHTPLANE_SILENCE: {why}")))?;
        let gloo = || Some(variable("GLOO_SOCKET_IFNAME")?.split(',').next()?.to_owned());
        let hosts = variable("WEIGHTPLANE_HOSTS").unwrap_or_default();
        Ok(Self {
            silence: silence.unwrap_or(defaults.silence),
            algorithm: parsed(&variable, "WEIGHTPLANE_ALGORITHM")?.unwrap_or_default(),
            transport: parsed(&variable, "WEIGHTPLANE_TRANSPORT")?.unwrap_or_default(),
            secret: variable("WEIGHTPLANE_SECRET"),
            interface: variable("WEIGHTPLANE_INTERFACE").or_else(gloo),
            host: variable("WEIGHTPLANE_HOST"),
            hosts: hosts.split([',', ' ', '\n']).filter(|host| !host.is_empty()).map(Into::into).collect(),
            ..defaults
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.timeout.is_zero() || self.silence < Duration::from_millis(100) {
            return Err(usage("the timeout must be above 0, and the silence at least 0.1 seconds"));
        }
        if self.secret.as_deref() == Some("") {
            return Err(usage("the secret is empty"));
        }
        Ok(())
    }
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

pub(crate) fn parsed<T: FromStr<Err: Display>>(
    variable: &impl Fn(&str) -> Option<String>,
    name: &str,
) -> Result<Option<T>> {
    let parse = |text: String| text.parse().map_err(|why| usage(format!("{name} is {text:?}: {why}")));
    variable(name).map(parse).transpose()
}
