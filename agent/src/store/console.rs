//! The stores for looking and for discarding: `stdout`, `logger` and `null`.

use std::io::{self, Write};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Prepared, mailbox};
use crate::dead_letters::unpack_or_count;
use crate::delivery::{Parcel, Receipt, Store};
use crate::event::Batch;
use crate::observe::inert;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stdout {}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Logger {
    /// How much of each body to show; 256 by default.
    pub max_bytes: Option<usize>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Null {}

impl Store for Null {
    fn send(&self, _: Parcel) -> Receipt {
        Box::pin(async {})
    }
}

pub fn stdout() -> Prepared {
    printer("stdout", |batch| {
        let mut stdout = io::stdout().lock();
        stdout.write_all(batch.bodies.data()).and_then(|()| stdout.flush())
    })
}

impl Logger {
    pub fn prepare(&self) -> Prepared {
        let max_bytes = self.max_bytes.unwrap_or(256);
        let text = |bytes: &[u8]| inert(&String::from_utf8_lossy(bytes));
        printer("logger", move |batch| {
            let mut headers = Vec::new();
            for event in batch.events() {
                event.collect_headers(&mut headers);
                let headers =
                    Vec::from_iter(headers.iter().map(|(name, value)| format!("{}={}", text(name), text(value))));
                let body = text(&event.body[..event.body.len().min(max_bytes)]);
                tracing::info!("event in {} {{{}}}: {body}", text(event.category()), headers.join(", "));
            }
            Ok(())
        })
    }
}

fn printer(name: &'static str, print: impl Fn(&Batch) -> io::Result<()> + Send + 'static) -> Prepared {
    Box::new(move |yard| {
        let ((store, mut mailbox), crew) = (mailbox::open(name), yard.crew.clone());
        let work = async move {
            while let Some(delivery) = mailbox.deliveries.recv().await {
                for batch in unpack_or_count(&delivery.parcel.frame) {
                    while let Err(error) = print(&batch) {
                        mailbox.condition.down(format_args!("cannot write: {error}"));
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
                mailbox.condition.up();
                let _ = delivery.done.send(());
            }
        };
        // In a crew that nobody waits for, since a reader that is stuck must not hold up a reload.
        crate::task::Crew::new().spawn_thread(name, async move { _ = crew.unless_stopping(work).await });
        Ok(store)
    })
}
