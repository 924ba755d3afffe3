//! A fresh folder for one test, on any backend.

use std::path::Path;

use tempfile::TempDir;
use weightplane_base::{Control, Result};
use weightplane_storage::{EntryKind, Environment, Location, Output, Stage};

pub(crate) struct Site {
    pub(crate) url: String,
    pub(crate) environment: Environment,
    pub(crate) control: Control,
    /// On local disk this is the site. Elsewhere it lends its unique name, and room for settings.
    pub(crate) scratch: TempDir,
    /// Shared by tests that need a healthy cluster, and held alone by those that upset it.
    _cluster: Option<std::fs::File>,
}

impl Site {
    pub(crate) fn local() -> Option<Self> {
        let scratch = TempDir::new().unwrap();
        let url = scratch.path().to_str().unwrap().into();
        Some(Self {
            url,
            environment: Environment::default(),
            control: Control::default(),
            scratch,
            _cluster: None,
        })
    }

    #[cfg(feature = "s3")]
    pub(crate) fn s3() -> Option<Self> {
        let site = Self::under(&server("WEIGHTPLANE_TEST_S3")?);
        // Nothing else is taken from the process, so no test can reach a real service.
        let variables = ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
        let values = variables.map(|name| std::env::var(name).unwrap());
        assert!(values[0].starts_with("http://127.0.0.1:") && !values.contains(&String::new()));
        Some(Self { environment: variables.into_iter().zip(values).collect(), ..site })
    }

    #[cfg(feature = "hdfs")]
    pub(crate) fn hdfs() -> Option<Self> {
        Self::on_cluster(std::fs::File::lock_shared)
    }

    #[cfg(feature = "hdfs")]
    pub(crate) fn on_cluster(lock: fn(&std::fs::File) -> std::io::Result<()>) -> Option<Self> {
        let site = Self::under(&server("WEIGHTPLANE_TEST_HDFS")?);
        // A file lock also holds between the processes of nextest.
        let file = std::fs::File::open(std::env::var("WEIGHTPLANE_TEST_HDFS_ADMIN").unwrap()).unwrap();
        lock(&file).unwrap();
        Some(Self { _cluster: Some(file), ..site })
    }

    #[cfg(any(feature = "hdfs", feature = "s3"))]
    fn under(root: &str) -> Self {
        let site = Self::local().unwrap();
        Self { url: format!("{root}/{}", site.url.rsplit('.').next().unwrap()), ..site }
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        self.environment = self.environment.clone().with(name, value);
    }

    pub(crate) fn parse(&self, url: &str) -> Result<Location> {
        Location::parse_in(&self.environment, Path::new(url), &self.control)
    }

    pub(crate) fn at(&self, path: &str) -> Location {
        self.parse(&format!("{}/{path}", self.url)).unwrap()
    }

    pub(crate) fn stage(&self, path: &str, kind: EntryKind, force: bool) -> Result<Box<dyn Stage>> {
        Output { location: &self.at(path), kind, force, inputs: &[], is_earlier_output: &|_| true }.stage()
    }

    pub(crate) fn write_file(&self, path: &str, bytes: &[u8]) {
        let stage = self.stage(path, EntryKind::File, true).unwrap();
        stage.put("", bytes).unwrap();
        stage.commit().unwrap();
    }

    /// A folder that is ready to be committed.
    pub(crate) fn staged(&self, path: &str, files: &[(&str, &[u8])]) -> Box<dyn Stage> {
        let stage = self.stage(path, EntryKind::Folder, true).unwrap();
        files.iter().for_each(|(name, bytes)| stage.put(name, bytes).unwrap());
        stage
    }

    /// All that the site holds, hidden entries included.
    pub(crate) fn names(&self) -> Vec<String> {
        let root = self.at("");
        root.kind().unwrap().map_or_else(Vec::new, |_| crate::support::names(&root))
    }
}

#[cfg(any(feature = "hdfs", feature = "s3"))]
fn server(variable: &str) -> Option<String> {
    use std::io::Write;
    let url = std::env::var(variable).ok();
    if url.is_none() {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        // The harness would swallow `eprintln!`.
        let _ = writeln!(std::io::stderr(), "{test} is skipped: {variable} is not set (see scripts/servers)");
    }
    url
}
