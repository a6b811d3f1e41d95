//! A link between two machines that delays, drops, cuts and half-closes.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::scenario::Machine;
use super::{Process, millis, one_in};

/// It behaves once `calm` is cancelled.
pub async fn link(listener: UnixListener, target: PathBuf, ends: [Arc<Machine>; 2], calm: CancellationToken) {
    loop {
        let client = listener.accept().await.unwrap().0;
        let ([Some(near), Some(far)], Ok(server)) =
            (ends.clone().map(|it| it.process()), UnixStream::connect(&target).await)
        else {
            continue;
        };
        let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
        let (there, back) =
            (carry(near, from_client, to_server, calm.clone()), carry(far, from_server, to_client, calm.clone()));
        tokio::spawn(async { tokio::try_join!(biased; there, back) });
    }
}

/// An error cuts both ways. What a process sent before it died can arrive long after.
async fn carry(
    sender: Arc<Process>,
    mut input: OwnedReadHalf,
    mut output: OwnedWriteHalf,
    calm: CancellationToken,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 4096];
    loop {
        let size = input.read(&mut buffer).await?;
        let fault = if calm.is_cancelled() { u32::MAX } else { fastrand::u32(..300) };
        match fault {
            // A machine that loses power closes nothing.
            _ if sender.dead.is_cancelled() && one_in(3) => {
                sleep(millis(1..30_000)).await;
                return Ok(());
            }
            _ if size == 0 || sender.dead.is_cancelled() => return Ok(()),
            0 => {
                sleep(millis(20_000..60_000)).await;
                return Ok(());
            }
            1 => return output.write_all(&buffer[..fastrand::usize(..size)]).await,
            2 => return Err(std::io::ErrorKind::ConnectionReset.into()),
            3 => sleep(millis(1000..15_000)).await,
            _ => sleep(millis(1..30)).await,
        }
        output.write_all(&buffer[..size]).await?;
    }
}
