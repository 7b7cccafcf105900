//! The client of Mooncake's HTTP metadata protocol: GET, PUT and DELETE on `?key=`.
//!
//! The protocol's one atomic step is that a key containing `rpc_meta` cannot be overwritten. That
//! settles a race for a free name. Every other condition is read first and acted on afterwards.

use std::{
    hash::{DefaultHasher, Hasher},
    time::Duration,
};

use async_trait::async_trait;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Client, Method, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
    redirect::Policy,
};
use te_net::{
    Denial,
    auth::{Token, digest::Prover},
};
use url::{Position, Url};

use super::{
    Condition, Lease, MAX_VALUE_BYTES, MetadataStore, Version,
    remote::{Remote, root_cause},
    servers::HttpEndpoint,
};
use crate::{Error, Result};

/// Below the time after which servers close an idle connection, so that no request meets a close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

const MAX_REASON_BYTES: usize = 512;

#[derive(Debug)]
pub(crate) struct HttpStore {
    remote: Remote,
    url: Url,
    client: Client,
    prover: Option<Prover>,
    token: Option<Token>,
}

impl HttpStore {
    pub(crate) fn new(endpoint: &HttpEndpoint, name: String, timeout: Duration) -> Result<Self> {
        let remote = Remote { name, timeout };
        let client = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()
            .map_err(|error| remote.unavailable(root_cause(&error)))?;
        Ok(Self {
            remote,
            url: endpoint.url.clone(),
            client,
            prover: endpoint.secret.clone().map(Prover::new),
            token: endpoint.token.clone(),
        })
    }

    async fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut response = self.send(Method::GET, key, None).await?;
        let status = response.status();
        // The body of a 404 is read too, or its connection could not be used again.
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|e| self.broken(&e))? {
            if body.len() + chunk.len() > MAX_VALUE_BYTES {
                let reason = format!("the value of {key:?} is over {MAX_VALUE_BYTES} bytes");
                return Err(self.remote.refused(reason));
            }
            body.extend_from_slice(&chunk);
        }
        match status {
            StatusCode::OK => Ok(Some(body)),
            StatusCode::NOT_FOUND => Ok(None),
            status => Err(self.unexpected(status)),
        }
    }

    async fn holds(&self, when: Condition<'_>) -> Result<bool> {
        Ok(self.read(when.key).await?.as_deref() == when.value)
    }

    /// Returns `false` if the key exists and is of the kind that cannot be overwritten.
    async fn write(&self, key: &str, value: &[u8]) -> Result<bool> {
        match self.send(Method::PUT, key, Some(value)).await?.status() {
            StatusCode::OK => Ok(true),
            StatusCode::BAD_REQUEST if key.contains("rpc_meta") => Ok(false),
            status => Err(self.unexpected(status)),
        }
    }

    async fn write_if(&self, key: &str, value: &[u8], when: Condition<'_>) -> Result<bool> {
        if !self.holds(when).await? {
            return Ok(false);
        }
        if when == Condition::equals(key, value) || self.write(key, value).await? {
            return Ok(true);
        }
        if when == Condition::absent(key) || !self.holds(when).await? {
            return Ok(false);
        }
        self.remove(key).await?;
        self.write(key, value).await
    }

    async fn remove(&self, key: &str) -> Result<()> {
        match self.send(Method::DELETE, key, None).await?.status() {
            StatusCode::OK | StatusCode::NOT_FOUND => Ok(()),
            status => Err(self.unexpected(status)),
        }
    }

    async fn send(&self, method: Method, key: &str, body: Option<&[u8]>) -> Result<Response> {
        let mut url = self.url.clone();
        let key = utf8_percent_encode(key, NON_ALPHANUMERIC);
        url.set_query(Some(&format!("key={key}")));
        let mut response = self.send_once(method.clone(), &url, body).await?;
        if response.status() == StatusCode::FORBIDDEN {
            let text = response.chunk().await.ok().flatten().unwrap_or_default();
            let text = String::from_utf8_lossy(&text[..text.len().min(MAX_REASON_BYTES)]);
            return Err(Error::AccessDenied {
                store: self.remote.name.clone(),
                reason: format!("HTTP status 403: {}", text.trim()),
            });
        }
        let challenge = response.headers().get(WWW_AUTHENTICATE);
        // Mooncake's server asks for its token with no challenge.
        let asks_for_secret = challenge.is_some_and(|it| it.as_bytes().starts_with(b"Digest"));
        if response.status() == StatusCode::UNAUTHORIZED && !asks_for_secret {
            return Err(Error::AccessDenied {
                store: self.remote.name.clone(),
                reason: "it asks for a token; set MC_METADATA_HTTP_TOKEN as on the server".into(),
            });
        }
        match self.prover.as_ref().zip(challenge) {
            Some((prover, challenge)) if response.status() == StatusCode::UNAUTHORIZED => {
                prover.hear(challenge.to_str().unwrap_or_default());
                self.send_once(method, &url, body).await
            }
            _ => Ok(response),
        }
    }

    async fn send_once(&self, method: Method, url: &Url, body: Option<&[u8]>) -> Result<Response> {
        let authorize = |prover: &Prover| {
            prover.authorization(
                method.as_str(),
                &url[Position::BeforePath..Position::AfterQuery],
            )
        };
        let authorization = (self.prover.as_ref().and_then(authorize))
            .or_else(|| self.token.as_ref().map(Token::authorization));
        let mut request = self.client.request(method, url.clone());
        if let Some(authorization) = authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, "application/json");
            request = request.body(body.to_vec());
        }
        request.send().await.map_err(|error| self.broken(&error))
    }

    fn broken(&self, error: &reqwest::Error) -> Error {
        self.remote.unavailable(root_cause(error))
    }

    fn unexpected(&self, status: StatusCode) -> Error {
        let advice = match status {
            StatusCode::UNAUTHORIZED => {
                let denial = self
                    .prover
                    .as_ref()
                    .map_or(Denial::Missing, |_| Denial::Wrong);
                return Error::AccessDenied {
                    store: self.remote.name.clone(),
                    reason: denial.to_string(),
                };
            }
            StatusCode::NOT_FOUND => "; check the path, which is usually /metadata",
            StatusCode::PAYLOAD_TOO_LARGE => "; Mooncake's server takes at most 1 MiB",
            _ => "",
        };
        let reason = format!("HTTP status {status}{advice}");
        if status.is_server_error() && status != StatusCode::INSUFFICIENT_STORAGE {
            self.remote.unavailable(reason)
        } else {
            self.remote.refused(reason)
        }
    }
}

#[async_trait]
impl MetadataStore for HttpStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.remote.within_timeout(self.read(key)).await
    }

    async fn put(
        &self,
        key: &str,
        value: &[u8],
        _: Lease,
        when: Condition<'_>,
    ) -> Result<Option<Version>> {
        let write = self.write_if(key, value, when);
        let written = self.remote.within_timeout(write).await?;
        Ok(written.then(|| version_of(value)))
    }

    async fn delete(&self, key: &str, when: Condition<'_>) -> Result<bool> {
        let delete = async {
            let holds = self.holds(when).await?;
            if holds {
                self.remove(key).await?;
            }
            Ok(holds)
        };
        self.remote.within_timeout(delete).await
    }

    async fn keep_alive(&self, key: &str, version: Version, _: Lease) -> Result<bool> {
        Ok(self.get(key).await?.as_deref().map(version_of) == Some(version))
    }
}

fn version_of(value: &[u8]) -> Version {
    let mut hasher = DefaultHasher::new();
    hasher.write(value);
    Version(hasher.finish())
}
