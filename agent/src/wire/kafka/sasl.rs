//! Logging in to a broker: PLAIN (RFC 4616) and SCRAM (RFC 5802).

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Connection;
use crate::observe::quote;
use crate::process::random;
use crate::settings::Secret;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sasl {
    #[serde(default)]
    mechanism: Mechanism,
    username: String,
    password: Secret,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
enum Mechanism {
    #[default]
    #[serde(rename = "plain")]
    Plain,
    #[serde(rename = "scram_sha_256")]
    ScramSha256,
    #[serde(rename = "scram_sha_512")]
    ScramSha512,
}

impl Sasl {
    pub(super) async fn log_in(&self, connection: &mut Connection) -> Result<()> {
        let name = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"][self.mechanism as usize];
        let offer = connection.call(&SaslHandshakeRequest::default().with_mechanism(name.into())).await?;
        ensure!(offer.error_code == 0, "it does not take SASL {name}; it offers {:?}", offer.mechanisms);
        if self.mechanism == Mechanism::Plain {
            return say(connection, format!("\0{}\0{}", self.username, self.password.0)).await.map(drop);
        }
        let (user, nonce) =
            (self.username.replace('=', "=3D").replace(',', "=2C"), format!("{:x}{:x}", random(), random()));
        let first = format!("n={user},r={nonce}");
        let challenge = say(connection, format!("n,,{first}")).await?;
        let (proof, expected) =
            self.answer(&first, &nonce, str::from_utf8(&challenge)?).context("its SCRAM challenge is wrong")?;
        ensure!(say(connection, proof).await? == expected, "it does not know the password, so it is not the broker");
        Ok(())
    }

    /// The client's last message, and what the server's must be.
    fn answer(&self, first: &str, nonce: &str, challenge: &str) -> Option<(String, String)> {
        let field = |name| challenge.split(',').find_map(|field| field.strip_prefix(name));
        let (nonce, salt) =
            (field("r=").filter(|it| it.starts_with(nonce))?, BASE64_STANDARD.decode(field("s=")?).ok()?);
        let rounds =
            field("i=")?.parse().ok().filter(|rounds: &NonZeroU32| (4096..=1 << 20).contains(&rounds.get()))?;
        let (derivation, algorithm) = match self.mechanism {
            Mechanism::ScramSha512 => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
            _ => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
        };
        let sign =
            |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(algorithm, key), text.as_bytes()).as_ref().to_vec();
        let mut salted = vec![0; algorithm.digest_algorithm().output_len];
        pbkdf2::derive(derivation, rounds, &salt, self.password.0.as_bytes(), &mut salted);
        let (key, last) = (sign(&salted, "Client Key"), format!("c=biws,r={nonce}"));
        let exchange = format!("{first},{challenge},{last}");
        let signature = sign(digest::digest(algorithm.digest_algorithm(), &key).as_ref(), &exchange);
        let proof = BASE64_STANDARD.encode(Vec::from_iter(key.iter().zip(signature).map(|(a, b)| a ^ b)));
        Some((
            format!("{last},p={proof}"),
            format!("v={}", BASE64_STANDARD.encode(sign(&sign(&salted, "Server Key"), &exchange))),
        ))
    }
}

async fn say(connection: &mut Connection, words: String) -> Result<Bytes> {
    let answer = connection.call(&SaslAuthenticateRequest::default().with_auth_bytes(words.into())).await?;
    ensure!(
        answer.error_code == 0,
        "it refuses the login: {}",
        quote(answer.error_message.unwrap_or_default().as_bytes())
    );
    Ok(answer.auth_bytes)
}

#[test]
fn the_example_of_rfc_7677() {
    let sasl = Sasl { mechanism: Mechanism::ScramSha256, username: "user".into(), password: Secret("pencil".into()) };
    let (nonce, both) = ("rOprNGfwEbeRWgbNEkqO", "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
    let answer = sasl.answer(&format!("n=user,r={nonce}"), nonce, &format!("{both},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096"));
    let proof = format!("c=biws,{both},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
    assert_eq!(answer, Some((proof, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=".into())));
}
