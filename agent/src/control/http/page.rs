//! The dashboard: one document, which may run its own script and ask its own server, and no more.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

const SCRIPT: &str = include_str!("page.js");
const STYLE: &str = include_str!("page.css");

pub static HTML: LazyLock<String> =
    LazyLock::new(|| include_str!("page.html").replace("/* page.css */", STYLE).replace("/* page.js */", SCRIPT));

pub static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [script, style] = [SCRIPT, STYLE].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
    format!(
        "default-src 'none'; connect-src 'self'; img-src data:; script-src 'sha256-{script}'; style-src 'sha256-{style}'; frame-ancestors 'none'"
    )
});
