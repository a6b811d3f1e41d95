//! Sockets that sources listen on, and the limits on what connects to them.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::unix::AsyncFd;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::observe::{metrics, warn_rarely};
use crate::settings::{Address, Origin, Place, text_setting};
use crate::task::Crew;
use crate::wire::Stream;
use crate::wire::deflate::Deflate;
use crate::wire::tls::{self, Identity};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// `HOST:PORT`, a bare port on loopback, or `unix:PATH`; `tcp:`, `udp:`, `unixstream:` or
/// `unixgram:` in front chooses the transport.
#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    text: String,
    place: Place,
    /// `None` leaves it to the source.
    datagrams: Option<bool>,
}
text_setting!(Listen, "listen address", "an address such as \"0.0.0.0:5140\", a port, or \"unix:PATH\"", numeric: true);

impl std::str::FromStr for Listen {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Listen> {
        let network = |text: &str| match text.trim_start_matches("//").parse() {
            Ok(port) => Ok(Place::Network(Address { host: "127.0.0.1".into(), port })),
            Err(_) => text.trim_start_matches("//").parse().map(Place::Network),
        };
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let (place, datagrams) = match scheme.to_lowercase().as_str() {
            "unix" => (Place::Unix(rest.into()), None),
            "unixstream" => (Place::Unix(rest.into()), Some(false)),
            "unixgram" => (Place::Unix(rest.into()), Some(true)),
            "tcp" => (network(rest)?, Some(false)),
            "udp" => (network(rest)?, Some(true)),
            _ => (network(text.trim())?, None),
        };
        Ok(Listen { text: text.to_owned(), place, datagrams })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Listen {
    pub fn endpoint(&self, origin: &Origin, datagrams_by_default: bool) -> Endpoint {
        Endpoint { place: self.place.resolved(origin), datagrams: self.datagrams.unwrap_or(datagrams_by_default) }
    }

    /// For a protocol that needs connections.
    pub fn stream_endpoint(&self, origin: &Origin) -> Result<Endpoint> {
        anyhow::ensure!(self.datagrams != Some(true), "this listener needs connections; leave out udp: or unixgram:");
        Ok(self.endpoint(origin, false))
    }

    pub fn port(&self) -> Option<u16> {
        match &self.place {
            Place::Network(address) => Some(address.port),
            Place::Unix(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    place: Place,
    pub datagrams: bool,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.place, if self.datagrams && !self.is_unix() { " (UDP)" } else { "" })
    }
}

/// A bound socket. It stays open, and its clients queue, for as long as anyone holds it.
pub struct Bound {
    socket: OwnedFd,
    endpoint: Endpoint,
}

impl Bound {
    pub fn register(&self) -> io::Result<AsyncFd<OwnedFd>> {
        // SAFETY: an `OwnedFd` keeps one descriptor open until it is dropped, and nobody replaces it.
        Ok(unsafe { AsyncFd::register(self.socket.try_clone()?) }?)
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Place::Unix(path) = &self.endpoint.place {
            let _ = std::fs::remove_file(path);
        }
    }
}

impl Endpoint {
    pub fn is_unix(&self) -> bool {
        matches!(self.place, Place::Unix(_))
    }

    /// Gives the same socket again while it is held, which keeps it open through a reload.
    pub fn bind(&self) -> Result<Arc<Bound>> {
        static BOUND: Mutex<BTreeMap<String, Weak<Bound>>> = Mutex::new(BTreeMap::new());
        let mut all = BOUND.lock();
        all.retain(|_, bound| bound.strong_count() > 0);
        if let Some(bound) = all.get(&format!("{self:?}")).and_then(Weak::upgrade) {
            return Ok(bound);
        }
        let socket = self.open().map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::AddrInUse => "; stop what listens there, or change `listen`",
                ErrorKind::PermissionDenied if !self.is_unix() => "; a port below 1024 needs CAP_NET_BIND_SERVICE",
                _ => "",
            };
            anyhow!("cannot listen on {self}: {error}{advice}")
        })?;
        let bound = Arc::new(Bound { socket, endpoint: self.clone() });
        all.insert(format!("{self:?}"), Arc::downgrade(&bound));
        Ok(bound)
    }

    fn open(&self) -> io::Result<OwnedFd> {
        let socket: OwnedFd = match (&self.place, self.datagrams) {
            (Place::Network(Address { host, port }), false) => {
                std::net::TcpListener::bind((host.as_str(), *port))?.into()
            }
            (Place::Network(Address { host, port }), true) => std::net::UdpSocket::bind((host.as_str(), *port))?.into(),
            (Place::Unix(path), false) => remove_stale(path).and_then(UnixListener::bind)?.into(),
            (Place::Unix(path), true) => remove_stale(path).and_then(UnixDatagram::bind)?.into(),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        if self.datagrams {
            // Datagrams cannot be held back, so a burst has to fit here.
            const BUFFER: usize = 16 << 20;
            sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
                .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER))?;
        } else {
            rustix::net::listen(&socket, 4096)?;
        }
        Ok(socket)
    }
}

/// Removes a socket file that nothing listens on, as a killed process leaves behind.
fn remove_stale(path: &Path) -> io::Result<&Path> {
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        std::fs::remove_file(path)?;
    }
    Ok(path)
}

pub struct Connection {
    pub stream: Box<dyn Stream>,
    /// `None` on a Unix socket.
    pub peer: Option<std::net::IpAddr>,
    pub identity: Option<Identity>,
    /// The door's free places, out of `capacity`.
    places: Arc<Semaphore>,
    capacity: usize,
}

impl Connection {
    /// An even share of `total` among the connections that are open now.
    pub fn sharer(&self) -> impl Fn(usize) -> usize + use<> {
        let (places, capacity) = (self.places.clone(), self.capacity);
        move |total| total / (capacity - places.available_permits()).max(1)
    }
}

/// How connections are let in.
#[derive(Clone)]
pub struct Door {
    pub tls: Option<TlsAcceptor>,
    pub max_connections: usize,
    pub deflate: Deflate,
}

impl Door {
    pub fn new(tls: Option<TlsAcceptor>, max_connections: usize) -> Door {
        Door { tls, max_connections, deflate: Deflate::None }
    }

    /// Accepts until the crew stops, and runs `serve` for each connection in a task of the crew.
    pub fn open<F>(
        self,
        name: &str,
        endpoint: &Endpoint,
        crew: &Crew,
        serve: impl Fn(Connection) -> F + Clone + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let bound = endpoint.bind()?;
        let listener = bound.register()?;
        // The rest of the descriptors are for the spool and the stores.
        let limit = crate::disk::descriptor_limit();
        let capacity = self.max_connections.min(limit - (limit / 2).min(96));
        let (places, name, tasks) = (Arc::new(Semaphore::new(capacity)), Arc::<str>::from(name), crew.clone());
        let refused = metrics::REFUSED.with(&[&name]);
        crew.spawn_until_stop(async move {
            loop {
                let (stream, peer) = match accept(&listener, &bound.endpoint).await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        warn_rarely(&name, format_args!("source {name}: cannot accept a connection: {error}"));
                        sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                let Ok(place) = places.clone().try_acquire_owned() else {
                    refused.add(1);
                    warn_rarely(&name, format_args!("source {name}: refusing connections past {capacity}; raise `max_connections` or the descriptor limit"));
                    continue;
                };
                let (stream, deflate) = (self.deflate.at(Deflate::OutsideTls, stream), self.deflate);
                let connection = Connection { stream, peer, identity: None, places: places.clone(), capacity };
                let (tls, serve, name, crew, refused) = (self.tls.clone(), serve.clone(), name.clone(), tasks.clone(), refused.clone());
                tasks.spawn(async move {
                    let outcome = match crew.unless_stopping(secure(connection, tls)).await {
                        Some(Ok(connection)) => serve(Connection { stream: deflate.at(Deflate::InsideTls, connection.stream), ..connection }).await,
                        Some(Err(error)) => Err(error).inspect_err(|_| refused.add(1)),
                        None => Ok(()),
                    };
                    if let Err(error) = outcome {
                        let peer = peer.map_or("a local client".into(), |peer| peer.to_string());
                        warn_rarely(&name, format_args!("source {name}: closed the connection from {peer}: {error:#}"));
                    }
                    drop(place);
                });
            }
        });
        Ok(())
    }
}

async fn accept(
    listener: &AsyncFd<OwnedFd>,
    endpoint: &Endpoint,
) -> io::Result<(Box<dyn Stream>, Option<std::net::IpAddr>)> {
    let flags = rustix::net::SocketFlags::NONBLOCK | rustix::net::SocketFlags::CLOEXEC;
    let (socket, peer) = listener
        .async_io(tokio::io::Interest::READABLE, |listener| Ok(rustix::net::acceptfrom_with(listener, flags)?))
        .await?;
    if endpoint.is_unix() {
        return Ok((Box::new(tokio::net::UnixStream::from_std(socket.into())?), None));
    }
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(120))?;
    Ok((Box::new(tokio::net::TcpStream::from_std(socket.into())?), peer.and_then(ip_of)))
}

pub fn ip_of(peer: rustix::net::SocketAddrAny) -> Option<std::net::IpAddr> {
    std::net::SocketAddr::try_from(peer).ok().map(|peer| peer.ip().to_canonical())
}

async fn secure(connection: Connection, tls: Option<TlsAcceptor>) -> Result<Connection> {
    let Some(tls) = tls else { return Ok(connection) };
    let handshake =
        timeout(HANDSHAKE_TIMEOUT, tls.accept(connection.stream)).await.context("its TLS handshake took too long")?;
    let stream = handshake.map_err(tls::explain)?;
    let identity = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(|chain| chain.first())
        .map(|leaf| Identity::of(leaf))
        .transpose()?;
    Ok(Connection { stream: Box::new(stream), identity, ..connection })
}
