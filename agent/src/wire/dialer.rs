//! Turns an address into a connection.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::select_ok;
use rustls::pki_types::ServerName;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::deflate::Deflate;
use super::{Stream, tls};
use crate::settings::{Address, Place};

/// How long one of a name's addresses has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(500);

pub struct Dialer {
    place: Place,
    deflate: Deflate,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    pub timeout: Duration,
    /// Tried first the next time, because that collector knows which frames it already has.
    last: Option<SocketAddr>,
    /// Whether the last attempt got a connection and then no answer.
    last_was_mute: bool,
}

impl Dialer {
    pub fn new(place: Place, connector: Option<TlsConnector>, deflate: Deflate, timeout: Duration) -> Result<Dialer> {
        let host = if let Place::Network(address) = &place { address.host.as_str() } else { "localhost" };
        let name = || ServerName::try_from(host.to_owned()).with_context(|| format!("{host:?} is not a host name"));
        let tls = connector.map(|connector| anyhow::Ok((connector, name()?))).transpose()?;
        Ok(Dialer { place, tls, deflate, timeout, last: None, last_was_mute: false })
    }

    async fn resolve(address: Address) -> Result<Vec<SocketAddr>> {
        let found = lookup_host((address.host.as_str(), address.port)).await;
        Ok(found.with_context(|| format!("cannot resolve {}", address.host))?.collect())
    }

    /// Resolves once the name no longer leads to where the connection goes.
    pub fn moved(&self) -> impl Future<Output = ()> + use<> {
        let (place, last) = (self.place.clone(), self.last);
        async move {
            let Place::Network(address) = place else { return std::future::pending().await };
            loop {
                sleep(Duration::from_secs(60)).await;
                if Dialer::resolve(address.clone()).await.is_ok_and(|now| last.is_some_and(|last| !now.contains(&last)))
                {
                    return;
                }
            }
        }
    }

    /// Connects and runs `greet`, all within one deadline.
    pub async fn dial<T, F: Future<Output = Result<T>>>(
        &mut self,
        greet: impl FnOnce(Box<dyn Stream>) -> F,
    ) -> Result<T> {
        let (limit, mut step) = (self.timeout, "resolving its name");
        let attempt = async {
            let socket: Box<dyn Stream> = match &self.place {
                Place::Unix(path) => Box::new(UnixStream::connect(path).await.map_err(cannot_connect)?),
                Place::Network(address) => {
                    let mut addresses = Dialer::resolve(address.clone()).await?;
                    fastrand::shuffle(&mut addresses);
                    addresses.sort_by_key(|address| (Some(*address) == self.last) == self.last_was_mute);
                    step = "connecting; is a firewall in the way?";
                    let socket = connect(&addresses).await?;
                    (self.last, self.last_was_mute) = (Some(socket.peer_addr()?), true);
                    socket.set_nodelay(true)?;
                    Box::new(socket)
                }
            };
            step = "waiting for its greeting";
            let mut stream = self.deflate.at(Deflate::OutsideTls, socket);
            if let Some((connector, name)) = &self.tls {
                let secured = connector.connect(name.clone(), stream).await;
                stream = Box::new(secured.map_err(tls::explain).context("TLS failed")?);
            }
            let stream = self.deflate.at(Deflate::InsideTls, stream);
            greet(stream).await.inspect(|_| self.last_was_mute = false)
        };
        let outcome = timeout(limit, attempt).await;
        outcome.map_err(|_| anyhow!("no answer within {limit:?} while {step}"))?
    }
}

/// Whether an idle connection is still there. A server that has closed one is not down.
pub fn is_open(stream: &mut Box<dyn Stream>) -> bool {
    tokio::task::coop::unconstrained(stream.read_u8()).now_or_never().is_none()
}

async fn connect(addresses: &[SocketAddr]) -> Result<TcpStream> {
    anyhow::ensure!(!addresses.is_empty(), "its name has no address");
    let failed = &tokio::sync::Notify::new();
    let attempts = addresses.iter().zip(0..).map(|(address, place)| {
        Box::pin(async move {
            let _ = timeout(HEAD_START * place, failed.notified()).await;
            TcpStream::connect(address).await.inspect_err(|_| failed.notify_one())
        })
    });
    select_ok(attempts).await.map(|(socket, _)| socket).map_err(cannot_connect)
}

fn cannot_connect(error: std::io::Error) -> anyhow::Error {
    anyhow!("cannot connect: {error}; until it is back, events go to a standby or wait in the spool")
}
