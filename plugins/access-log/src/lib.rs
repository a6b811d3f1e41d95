//! For web servers' logs in the common and combined formats: drops lines by status, masks the
//! client's address, and turns lines into JSON.

mod address;
mod line;

use edge_agent_sdk::{Event, Output, Result};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    drop_status: Vec<u16>,
    mask_ip: bool,
    to_json: bool,
    #[serde(skip)]
    masked: Vec<u8>,
}

/// A line in another format is kept, since an error in the wrong file is still worth having.
fn filter(config: &mut Config, event: Event, out: &mut Output) -> Result {
    let mut body = event.body();
    if !config.drop_status.is_empty() && line::status(body).is_some_and(|status| config.drop_status.contains(&status)) {
        return Ok(());
    }
    if !config.to_json {
        match config.mask_ip {
            true => out.emit_with(|out| address::mask_client(body, out)),
            false => out.keep(),
        };
        return Ok(());
    }
    if config.mask_ip {
        config.masked.clear();
        address::mask_client(body, &mut config.masked);
        body = &config.masked;
    }
    out.emit_with(|out| line::write_json(body, out));
    Ok(())
}

edge_agent_sdk::interceptor!(filter);

#[cfg(test)]
mod tests {
    use edge_agent_sdk::testing;

    fn run(config: &str, line: &str) -> Option<String> {
        let kept = testing::run(super::filter, &mut testing::config(config).unwrap(), [line]).unwrap();
        kept.first().map(|record| record.text().into_owned())
    }

    #[test]
    fn the_status_is_the_one_after_the_request() {
        let kept = |line| run(r#"{"drop_status": [200, 304]}"#, line).is_some();
        assert!(!kept(r#"1.2.3.4 - - [t] "GET / HTTP/1.1" 200 5 "-" "curl""#));
        assert!(!kept(r#"1.2.3.4 - - [t] "GET /\\" 304 -"#));
        assert!(kept(r#"1.2.3.4 - - [t] "GET /\" 200 x HTTP/1.1" 404 200 "a" "b\" 200 ""#));
        assert!(kept(r#"1.2.3.4 - - [t] "GET /" 2000 5"#));
        assert!(kept("not an access log") && kept(""));
    }

    #[test]
    fn the_client_is_masked_in_every_spelling() {
        for (line, masked) in [
            ("203.0.113.77 - - [t] \"GET /1.2.3.4\" 404 1", "203.0.113.0 - - [t] \"GET /1.2.3.4\" 404 1"),
            ("2001:db8:85a3:8d3:1319:8a2e:370:7348 -", "2001:db8:85a3:: -"),
            ("2001:DB8::1 -", "2001:db8:: -"),
            ("::ffff:203.0.113.77 -", ":: -"),
            ("fe80::1%eth0 -", "fe80::%eth0 -"),
            ("203.0.113.77:5000 -", "203.0.113.0:5000 -"),
            ("[2001:db8::1]:5000 -", "[2001:db8::]:5000 -"),
            ("example.com:443 203.0.113.77 - - [t]", "example.com:443 203.0.113.0 - - [t]"),
            ("203.0.113.77, 10.0.0.9 - - [t]", "203.0.113.0, 10.0.0.0 - - [t]"),
            ("203.0.113.77", "203.0.113.0"),
            ("host.example - - [t]", "host.example - - [t]"),
            ("1.2.3.4.example - -", "1.2.3.4.example - -"),
        ] {
            assert_eq!(run(r#"{"mask_ip": true}"#, line).unwrap(), masked);
        }
    }

    #[test]
    fn json_has_the_fields_and_the_mask() {
        let json = |line| run(r#"{"mask_ip": true, "to_json": true}"#, line).unwrap();
        assert_eq!(
            json(r#"1.2.3.4 - bo b [10/Oct/2026:13:55:36 +0000] "GET /a?b HTTP/1.1" 404 - "-" "x \"y\"""#),
            r#"{"client":"1.2.3.0","user":"bo b","time":"10/Oct/2026:13:55:36 +0000","method":"GET","path":"/a?b","protocol":"HTTP/1.1","status":404,"user_agent":"x \"y\""}"#
        );
        assert_eq!(json("1.2.3.4 oops"), r#"{"message":"1.2.3.0 oops"}"#);
    }
}
