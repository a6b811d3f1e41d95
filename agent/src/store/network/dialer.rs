//! Turns an address into a connection.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::select_ok;
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::settings::Address;
use crate::wire::{Stream, tls};

/// How long one of a name's addresses has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(500);

pub struct Dialer {
    address: Address,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    pub timeout: Duration,
    /// Tried first the next time, because that collector knows which frames it already has.
    last: Option<SocketAddr>,
    /// Whether the last attempt got a connection and then no answer.
    last_was_mute: bool,
}

impl Dialer {
    pub fn new(address: Address, files: Option<tls::Files>, timeout: Duration) -> Result<Dialer> {
        let name = ServerName::try_from(address.host.clone())
            .with_context(|| format!("{:?} is not a host name", address.host))?;
        let tls = files.map(|files| files.connector()).transpose()?.map(|connector| (connector, name));
        Ok(Dialer { address, tls, timeout, last: None, last_was_mute: false })
    }

    async fn resolve(address: Address) -> Result<Vec<SocketAddr>> {
        let found = lookup_host((address.host.as_str(), address.port)).await;
        Ok(found.with_context(|| format!("cannot resolve {}", address.host))?.collect())
    }

    /// Resolves once the name no longer leads to where the connection goes.
    pub fn moved(&self) -> impl Future<Output = ()> + use<> {
        let (address, last) = (self.address.clone(), self.last);
        async move {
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
            let mut addresses = Dialer::resolve(self.address.clone()).await?;
            fastrand::shuffle(&mut addresses);
            addresses.sort_by_key(|address| (Some(*address) == self.last) == self.last_was_mute);
            step = "connecting; is a firewall in the way?";
            let socket = connect(&addresses).await?;
            (self.last, self.last_was_mute) = (Some(socket.peer_addr()?), true);
            socket.set_nodelay(true)?;
            step = "waiting for its greeting";
            let stream: Box<dyn Stream> = match &self.tls {
                Some((connector, name)) => {
                    Box::new(connector.connect(name.clone(), socket).await.map_err(tls::explain).context("TLS failed")?)
                }
                None => Box::new(socket),
            };
            greet(stream).await.inspect(|_| self.last_was_mute = false)
        };
        let outcome = timeout(limit, attempt).await;
        outcome.map_err(|_| anyhow!("no answer within {limit:?} while {step}"))?
    }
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
    let connected = select_ok(attempts).await.map(|(socket, _)| socket);
    connected.map_err(|error| {
        anyhow!("cannot connect: {error}; until it is back, events go to a standby or wait in the spool")
    })
}
