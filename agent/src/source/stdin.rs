//! `stdin`: each line of standard input is an event.

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use super::funnel::Funnel;
use super::lines::{Charset, Multiline};
use super::stream::{Lines, Reader};
use super::{Prepared, Site};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The input's encoding, which is turned into UTF-8. Without it, bytes pass as they are.
    pub encoding: Option<Charset>,
    /// Joins lines, as in `taildir`.
    pub multiline: Option<Multiline>,
}

impl Settings {
    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let lines = Lines::of(site, self.encoding, self.multiline.clone());
        Ok(Prepared::new(move |post| {
            let (reader, crew) =
                (Reader::new(tokio::io::stdin(), lines, Funnel::new(post.intake, &post.crew)), post.crew.clone());
            post.crew.spawn(async move {
                if let Err(error) = reader.pour(crew.stopping()).await {
                    tracing::warn!("source stdin: {error:#}");
                    post.once.inspect(|progress| progress.fail());
                }
            });
            Ok(())
        }))
    }
}
