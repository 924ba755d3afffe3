//! The hub backend, against an imitation of the hub and of its content network.

mod caching;
mod faults;

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use tempfile::TempDir;
use weightplane_base::Control;
use weightplane_storage::{Environment, Location};

use crate::http::{Reply, Request, Server};
use crate::support::pattern;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_not_a_real_token";
const CONFIG: &[u8] = b"{}\n";
/// From `git hash-object`.
const CONFIG_ID: &str = "0967ef424bce6791893e9a57bb952f80fd536e93";
const EMPTY_ID: &str = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391";
/// Three ranges of a download.
static WEIGHTS: LazyLock<Vec<u8>> = LazyLock::new(|| pattern((16 << 20) + 12_345, 1));
static WEIGHTS_ID: LazyLock<String> = LazyLock::new(|| hex::encode(digest(&SHA256, &WEIGHTS)));

type Tamper = Box<dyn FnMut(&Request, Reply) -> Reply + Send>;

pub(crate) struct FakeHub {
    hub: Server,
    content: Server,
    home: TempDir,
    environment: Environment,
    control: Control,
    tamper: Arc<Mutex<Tamper>>,
}

impl FakeHub {
    pub(crate) fn start() -> Self {
        let tamper: Arc<Mutex<Tamper>> = Arc::new(Mutex::new(Box::new(|_, reply| reply)));
        let (for_content, for_hub) = (tamper.clone(), tamper.clone());
        let content = Server::start(move |request| {
            for_content.lock().unwrap()(request, Reply::ranged(request, &WEIGHTS))
        });
        let signed = format!("{}/content?signature=secret", content.url);
        let hub = Server::start(move |request| for_hub.lock().unwrap()(request, answer(request, &signed)));
        let home = TempDir::new().unwrap();
        let environment = Environment::from_iter([
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &hub.url),
            ("HF_TOKEN", TOKEN),
            ("WEIGHTPLANE_RETRIES", "1"),
        ]);
        Self { hub, content, home, environment, control: Control::default(), tamper }
    }

    fn set(&mut self, name: &str, value: &str) {
        self.environment = self.environment.clone().with(name, value);
    }

    /// Passes the replies to requests whose target holds `part` through `change`.
    fn tamper(&self, part: &'static str, mut change: impl FnMut(Reply) -> Reply + Send + 'static) {
        *self.tamper.lock().unwrap() =
            Box::new(move |request, reply| if request.target.contains(part) { change(reply) } else { reply });
    }

    fn at(&self, url: &str) -> Location {
        Location::parse_in(&self.environment, Path::new(url), &self.control).unwrap()
    }

    pub(crate) fn weights(&self) -> Location {
        self.at("hf://org/name/sub/model.bin")
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--name").join(path)
    }
}

fn answer(request: &Request, signed: &str) -> Reply {
    let error = |status, code| Reply::new(status, "").header("x-error-code", code);
    let file = |path, oid, size| json!({"type": "file", "path": path, "oid": oid, "size": size});
    match request.target.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["api", "models", "org", "name", "revision", "main" | "refs%2Fpr%2F1"] => {
            Reply::new(200, json!({"sha": COMMIT}).to_string())
        }
        ["api", "models", "org", "name", "revision", _] => error(404, "RevisionNotFound"),
        ["api", "models", "org", "name", "tree", page] if page.ends_with("cursor=2") => {
            let mut weights = file("sub/model.bin", CONFIG_ID, WEIGHTS.len());
            weights["lfs"] = json!({"oid": *WEIGHTS_ID, "size": WEIGHTS.len()});
            Reply::new(200, json!([{"type": "directory", "path": "sub", "oid": COMMIT}, weights]).to_string())
        }
        ["api", "models", "org", "name", "tree", _] => {
            let files = json!([file("config.json", CONFIG_ID, CONFIG.len()), file("empty", EMPTY_ID, 0)]);
            Reply::new(200, files.to_string()).header("link", "</tree?cursor=2>; rel=\"next\"")
        }
        ["org", "name", "resolve", COMMIT, "config.json"] => Reply::new(307, "").header("location", "/small"),
        ["org", "name", "resolve", COMMIT, "sub", "model.bin"] => {
            Reply::new(302, "").header("location", signed)
        }
        ["small"] => Reply::ranged(request, CONFIG),
        _ => error(401, "RepoNotFound"),
    }
}
