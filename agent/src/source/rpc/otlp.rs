//! `otlp`: OpenTelemetry logs over HTTP.

use std::io::Read;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderName};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::Service;
use super::budget::{self, Charge};
use crate::event::{Attribute, Attributes, Batch, Shared};
use crate::source::gather::{Gatherer, fits};
use crate::source::listener::Connection;
use crate::source::stream::Sender;
use crate::source::{Prepared, Site};
use crate::wire::otlp;

super::settings! {}

const JSON: &str = "application/json";
/// Exporters give up after ten seconds.
const PATIENCE: Duration = Duration::from_secs(3);

type Refusal = (StatusCode, String);

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let takes_category = !site.has_category;
        self.listener().prepare(site, move |connection, service| serve(connection, service, takes_category))
    }
}

async fn serve(connection: Connection, service: Service, takes_category: bool) -> Result<()> {
    let receiver = Receiver { sender: Sender::of(&connection), service, takes_category };
    let respond = hyper::service::service_fn(|request| async { receiver.respond(request).await });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(receiver.service.idle_timeout).max_buf_size(64 << 10);
    let mut talk = std::pin::pin!(http.serve_connection(TokioIo::new(connection.stream), respond));
    if receiver.service.funnel.crew.unless_stopping(talk.as_mut()).await.is_none() {
        // A request that is being synced still gets its reply, so that it is not sent again.
        talk.as_mut().graceful_shutdown();
        let _ = tokio::time::timeout(Duration::from_secs(1), talk).await;
    }
    Ok(())
}

struct Receiver {
    service: Service,
    sender: Sender,
    takes_category: bool,
}

fn header_of(request: &Request<Incoming>, name: HeaderName) -> String {
    let value = request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_lowercase()
}

fn refuse<E: std::fmt::Display>(status: StatusCode) -> impl Fn(E) -> Refusal {
    move |error| (status, format!("{error:#}"))
}

impl Receiver {
    async fn respond(&self, request: Request<Incoming>) -> hyper::http::Result<Response<Full<Bytes>>> {
        let is_json = header_of(&request, header::CONTENT_TYPE) == JSON;
        let response = Response::builder().header(header::CONTENT_TYPE, if is_json { JSON } else { otlp::PROTOBUF });
        let Err((status, why)) = self.take(request, is_json).await else {
            return response.body(Full::from(if is_json { "{}" } else { "" }));
        };
        let name = self.service.funnel.intake.name();
        crate::observe::warn_rarely(name, format_args!("source {name}: answered {status}: {why}"));
        let body = if is_json { serde_json::json!({ "message": why }).to_string().into() } else { otlp::status(&why) };
        let retry = status == StatusCode::SERVICE_UNAVAILABLE;
        if retry { response.header(header::RETRY_AFTER, 1) } else { response }.status(status).body(body.into())
    }

    async fn take(&self, request: Request<Incoming>, is_json: bool) -> Result<(), Refusal> {
        let encoding = header_of(&request, header::CONTENT_ENCODING);
        let is_known = is_json || header_of(&request, header::CONTENT_TYPE) == otlp::PROTOBUF;
        let faults = [
            (request.uri().path() != otlp::PATH, StatusCode::NOT_FOUND, "only /v1/logs is served"),
            (request.method() != Method::POST, StatusCode::METHOD_NOT_ALLOWED, "send it with POST"),
            (!is_known, StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/x-protobuf or application/json"),
            (!["", "identity", "gzip"].contains(&&*encoding), StatusCode::UNSUPPORTED_MEDIA_TYPE, "use gzip"),
        ];
        if let Some((_, status, why)) = faults.into_iter().find(|(holds, ..)| *holds) {
            return Err((status, why.into()));
        }
        let mut charge = Charge::on(&budget::REQUESTS);
        let body = tokio::time::timeout(budget::ARRIVAL, self.read(request.into_body(), &mut charge)).await;
        let mut body = body.map_err(refuse(StatusCode::REQUEST_TIMEOUT))??;
        if self.service.is_busy(Some(PATIENCE)).await {
            return Err((StatusCode::SERVICE_UNAVAILABLE, "the source is paused".into()));
        }
        if encoding == "gzip" {
            body = self.inflate(&body, &mut charge).await?;
        }
        let (shared, limit) = (self.sender.stamp(self.service.funnel.intake.shared()), self.service.max_event_size);
        let takes_category = self.takes_category;
        let batches = crate::task::blocking(move || {
            decode(&if is_json { otlp::json::to_protobuf(&body)? } else { body }, shared, limit, takes_category)
        });
        let batches = batches.await.map_err(refuse(StatusCode::BAD_REQUEST))?;
        self.service.commit(batches).await.map_err(refuse(StatusCode::SERVICE_UNAVAILABLE))
    }

    async fn allow(&self, size: usize, charge: &mut Charge) -> Result<(), Refusal> {
        if size > self.service.max_request_size {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "the request is over `max_request_size`".into()));
        }
        charge.set(size).await.map_err(refuse(StatusCode::SERVICE_UNAVAILABLE))
    }

    async fn read(&self, mut body: Incoming, charge: &mut Charge) -> Result<Vec<u8>, Refusal> {
        let declared = body.size_hint().lower() as usize;
        self.allow(declared, charge).await?;
        let mut bytes = Vec::with_capacity(declared);
        while let Some(frame) = body.frame().await {
            let data = frame.map_err(refuse(StatusCode::BAD_REQUEST))?.into_data().unwrap_or_default();
            self.allow(declared.max(bytes.len() + data.len()), charge).await?;
            bytes.extend_from_slice(&data);
        }
        Ok(bytes)
    }

    async fn inflate(&self, packed: &[u8], charge: &mut Charge) -> Result<Vec<u8>, Refusal> {
        const STEP: u64 = 256 << 10;
        let (mut decoder, mut bytes) = (flate2::bufread::MultiGzDecoder::new(packed), Vec::new());
        while decoder.by_ref().take(STEP).read_to_end(&mut bytes).map_err(refuse(StatusCode::BAD_REQUEST))? > 0 {
            self.allow(bytes.len().max(packed.len()), charge).await?;
            tokio::task::yield_now().await;
        }
        Ok(bytes)
    }
}

pub(super) fn decode(
    request: &[u8],
    shared: Shared,
    max_event_size: usize,
    takes_category: bool,
) -> Result<Vec<Batch>> {
    /// A resource's attributes are stated again for each of its scopes.
    const MAX_RESTATED: usize = 32 << 20;
    let (mut batches, mut restated) = (Vec::new(), 0);
    otlp::each_scope(request, |common, records| {
        restated += common.len() + 512;
        ensure!(fits(common) && restated <= MAX_RESTATED, "it has too many resources or attributes");
        let mut events = Gatherer::new(max_event_size, records.size());
        records.each(|body, note| events.push(body, note))?;
        let service = Attributes(common).header(otlp::SERVICE).flatten().filter(|_| takes_category);
        batches.extend(events.finish(shared.with(Attributes(common).chain(service.map(Attribute::Category)))));
        Ok(())
    })?;
    Ok(batches)
}
