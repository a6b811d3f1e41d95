//! `/metrics`, `/healthz` and `/releases/` for anyone who can reach the port; the page and its API for the token.

mod page;
mod prometheus;
mod releases;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::tap::Tap;
use super::{Agent, Selection};
use crate::config::Config;
use crate::event::json::JsonWriter;
use crate::event::{Batch, Event};
use crate::process::{self};
use crate::source::listener::{Bound, Connection, Door, Endpoint};
use crate::task::Crew;

type Response = hyper::Response<UnsyncBoxBody<Bytes, std::io::Error>>;

/// Bound before anything else changes, so that a port that is taken fails a reload cleanly.
pub struct Port(Endpoint, Arc<Bound>);

impl PartialEq for Port {
    fn eq(&self, other: &Port) -> bool {
        Arc::ptr_eq(&self.1, &other.1)
    }
}

impl Port {
    pub fn bind(config: &Config) -> Result<Option<Port>> {
        let Some(http) = &config.http else { return Ok(None) };
        let endpoint = http.listen.clone().map_or_else(|| "4546".parse(), Ok)?.stream_endpoint(&config.origin)?;
        Ok(Some(Port(endpoint.clone(), endpoint.bind()?)))
    }
}

pub struct Server {
    pub port: Port,
    token: Arc<str>,
    crew: Crew,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crew.stop();
    }
}

impl Server {
    pub fn start(agent: &Arc<Agent>, port: Port, data_dir: &Path) -> Result<Server> {
        let server = Server { port, token: token(&data_dir.join("token"))?, crew: Crew::new() };
        let (agent, token, crew) = (agent.clone(), server.token.clone(), server.crew.clone());
        Door::new(None, 512).open("http", &server.port.0, &server.crew, move |connection: Connection| {
            let (agent, token, crew) = (agent.clone(), token.clone(), crew.clone());
            async move {
                let service =
                    hyper::service::service_fn(|request| async { anyhow::Ok(respond(&agent, &token, request).await) });
                let mut http = hyper::server::conn::http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(20)).max_buf_size(32 << 10);
                // Clients close as they please, and that is nobody's business.
                crew.unless_stopping(http.serve_connection(TokioIo::new(connection.stream), service)).await;
                Ok(())
            }
        })?;
        Ok(server)
    }

    pub fn link(&self) -> Option<String> {
        let address =
            self.port.0.to_string().replace("0.0.0.0", &process::HOST_NAME).replace("[::]", &process::HOST_NAME);
        (!self.port.0.is_unix()).then(|| format!("http://{address}/?token={}", self.token))
    }
}

/// It lasts, so that a bookmark does. Deleting the file makes a new one at the next start.
fn token(path: &Path) -> Result<Arc<str>> {
    let saved = std::fs::read_to_string(path)
        .ok()
        .filter(|token| token.len() == 32 && token.bytes().all(|byte| byte.is_ascii_hexdigit()));
    if let Some(token) = saved {
        return Ok(token.into());
    }
    let token = format!("{:016x}{:016x}", process::random(), process::random());
    crate::disk::replace(path, token.as_bytes(), 0o600).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(token.into())
}

fn reply(status: StatusCode, kind: &str, body: impl Into<Bytes>) -> Response {
    let response = hyper::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))
        .header(header::CONTENT_SECURITY_POLICY, &*page::POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::REFERRER_POLICY, "no-referrer")
        .header(header::CACHE_CONTROL, "no-store");
    response.body(Full::new(body.into()).map_err(|never| match never {}).boxed_unsync()).expect("the headers are valid")
}

async fn respond(agent: &Agent, token: &str, request: Request<Incoming>) -> Response {
    let parameter = |wanted: &str| {
        let mut pairs = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        pairs.find(|(name, value)| name == wanted && !value.is_empty()).map(|(_, value)| value.into_owned())
    };
    let bearer =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let offered = bearer.map(str::to_owned).or_else(|| parameter("token")).unwrap_or_default();
    let admitted = aws_lc_rs::constant_time::verify_slices_are_equal(offered.as_bytes(), token.as_bytes()).is_ok();
    match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            reply(StatusCode::METHOD_NOT_ALLOWED, "text/plain", "use GET\n")
        }
        "/metrics" => {
            agent.status(false, false).await;
            reply(StatusCode::OK, "text/plain; version=0.0.4", prometheus::render())
        }
        "/healthz" => match agent.status(false, false).await.delivering {
            true => reply(StatusCode::OK, "text/plain", format!("ok {}\n", process::version())),
            false => reply(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not delivering; run `edge-agent status`\n"),
        },
        path if let Some(name) = path.strip_prefix("/releases/") => {
            let config = |config: &Config| Some(config.origin.resolve(config.http.as_ref()?.releases.as_ref()?));
            let dir = config(&agent.pipeline.read().await.config);
            let served = async { releases::serve(&dir?, name).await };
            served
                .await
                .unwrap_or_else(|| reply(StatusCode::NOT_FOUND, "text/plain", "no such release is served here\n"))
        }
        _ if !admitted => {
            reply(StatusCode::UNAUTHORIZED, "text/plain", "open the link that `edge-agent status` prints\n")
        }
        "/" => reply(StatusCode::OK, "text/html", page::HTML.as_str()),
        "/api/status" => {
            let status = agent.status(false, parameter("hosts").is_some()).await;
            reply(StatusCode::OK, "application/json", serde_json::to_vec(&status).expect("plain data serializes"))
        }
        "/api/tail" => reply(
            StatusCode::OK,
            "application/jsonl",
            sample(agent, Selection { category: parameter("category"), host: parameter("host") }).await,
        ),
        _ => reply(StatusCode::NOT_FOUND, "text/plain", "there is nothing here\n"),
    }
}

/// The next few events. It stops looking once it has a screenful, or has done a bounded amount of work.
async fn sample(agent: &Agent, selection: Selection) -> Vec<u8> {
    const MOST: usize = 40;
    const MOST_FRAMES: usize = 200;
    const SHOWN_BYTES: usize = 1000;
    let (tap, mut batches) = (Tap::open(&agent.pipeline.read().await.data.spool, selection), Vec::new());
    let gather = async {
        for _ in 0..MOST_FRAMES {
            batches.extend(tap.next().await);
            if batches.iter().map(Batch::len).sum::<usize>() >= MOST {
                break;
            }
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(1), gather).await;
    let (mut json, mut out) = (JsonWriter::default(), Vec::new());
    for event in batches.iter().flat_map(Batch::events).take(MOST) {
        let text = crate::observe::excerpt(event.body, SHOWN_BYTES);
        json.write_line(&Event { body: text.as_bytes(), ..event }, &mut out);
    }
    out
}
