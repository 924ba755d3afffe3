//! Builds the S3 clients from the usual variables, and explains their errors.

use std::error::Error as StdError;
use std::fs;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use reqwest::header::{HeaderMap, HeaderValue, IF_NONE_MATCH};
use weightplane_base::Result;

use crate::net::{self, Failure, PerProcess};
use crate::store::{Call, Session};
use crate::{Environment, StorageError};

pub(super) struct Clients {
    bucket: String,
    environment: Environment,
    plain: PerProcess<AmazonS3>,
    creating: PerProcess<AmazonS3>,
}

impl Clients {
    pub(super) fn new(bucket: &str, environment: &Environment) -> Result<Self> {
        for name in ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"] {
            environment.http_url(name)?;
        }
        let (plain, creating) = (PerProcess::new(), PerProcess::new());
        Ok(Self { bucket: bucket.into(), environment: environment.clone(), plain, creating })
    }

    pub(super) fn plain(&self, session: &Session) -> Result<&AmazonS3> {
        self.plain.get_or_make(|| self.build(self.builder(session, HeaderMap::new())?))
    }

    /// A client whose every request says "only if the key is free". The library has no other way to
    /// complete a multipart upload on that condition.
    pub(super) fn creating(&self, session: &Session) -> Result<&AmazonS3> {
        self.creating.get_or_make(|| {
            let headers = HeaderMap::from_iter([(IF_NONE_MATCH, HeaderValue::from_static("*"))]);
            let credentials = self.plain(session)?.credentials().clone();
            self.build(self.builder(session, headers)?.with_credentials(credentials))
        })
    }

    fn builder(&self, session: &Session, headers: HeaderMap) -> Result<AmazonS3Builder> {
        // The session keeps the deadlines. As with the AWS tools, an http:// endpoint needs no flag.
        let options = ClientOptions::new().with_timeout_disabled().with_allow_http(true);
        let options = self.certificates()?.into_iter().fold(options, ClientOptions::with_root_certificate);
        let retry = RetryConfig {
            backoff: BackoffConfig::default(),
            max_retries: session.retries.into(),
            retry_timeout: session.timeout,
        };
        let builder = AmazonS3Builder::new().with_client_options(options.with_default_headers(headers));
        let settings = self.environment.starting_with("AWS_").filter_map(|(name, value)| {
            Some((name.to_ascii_lowercase().parse::<AmazonS3ConfigKey>().ok()?, value))
        });
        let builder = settings.fold(builder, |builder, (key, value)| builder.with_config(key, value));
        Ok(builder.with_bucket_name(&self.bucket).with_retry(retry))
    }

    fn certificates(&self) -> Result<Vec<Certificate>> {
        let name = "AWS_CA_BUNDLE";
        let Some(path) = self.environment.path(name) else { return Ok(Vec::new()) };
        let bundle = fs::read(path).ok().and_then(|pem| Certificate::from_pem_bundle(&pem).ok());
        Ok(bundle.ok_or(StorageError::BadSetting { name, expected: "a readable PEM file" })?)
    }

    fn build(&self, builder: AmazonS3Builder) -> Result<AmazonS3> {
        let url = format!("s3://{}", self.bucket);
        let check = "the AWS_* variables";
        builder
            .build()
            .map_err(|error| StorageError::BadConfig { url, cause: net::describe(&error), check }.into())
    }
}

/// The library has retried all that is worth it, so every failure is a lasting one.
pub(super) fn explain(call: &Call<'_>, error: &(dyn StdError + 'static)) -> Failure {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let text = net::describe(error);
    // After its message, an error from S3 may echo the request, session token included.
    let text = text.split_inclusive("</Message>").next().unwrap_or_default();
    match error.downcast_ref() {
        // The library's last resort, when no variable gives it keys, is the instance metadata service.
        _ if text.contains("/latest/api/token") => {
            let check = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (profiles in ~/.aws are not read)";
            call.denied("no credentials were found".into(), check).into()
        }
        Some(NotFound { .. }) if call.action != "write" => {
            StorageError::NotFound { path: call.path.clone() }.into()
        }
        Some(PermissionDenied { .. } | Unauthenticated { .. }) => {
            let check = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and the bucket's policy";
            call.denied("access is denied".into(), check).into()
        }
        _ => call.failed(text.into()).into(),
    }
}

#[cfg(test)]
mod tests {
    use std::{future, io};

    use weightplane_base::Control;

    use super::*;

    fn message(from_library: &str) -> String {
        let session = Session::new(&Environment::default(), &Control::default(), explain).unwrap();
        let failure = future::ready(Err::<(), _>(io::Error::other(from_library)));
        session.call("read", "s3://b/k".into()).once(failure).unwrap_err().to_string()
    }

    #[test]
    fn messages_name_missing_keys_and_echo_none() {
        assert!(message("Error performing PUT /latest/api/token in 2s").contains("no credentials"));
        let expired =
            message("400: <Error><Message>It has expired.</Message><Token-0>secret</Token-0></Error>");
        assert!(expired.contains("It has expired.") && !expired.contains("secret"));
    }
}
