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

    /// The same work as a call from the agent, finding the newlines included, with no WebAssembly.
    #[test]
    #[ignore = "a measurement, which tests/bench takes"]
    fn native_speed() {
        use edge_agent_sdk::glue::{self, types};
        let log = std::fs::read(std::env::var("LOG").unwrap()).unwrap();
        let mut config = testing::config(r#"{"drop_status": [200], "mask_ip": true}"#).unwrap();
        let (mut rest, mut events, mut kept, mut taken) = (&log[..], 0, 0, std::time::Duration::ZERO);
        while let Some(last) = memchr::memrchr(b'\n', &rest[..rest.len().min(256 << 10)]) {
            let data = rest.split_off(..=last).unwrap().to_vec();
            let began = std::time::Instant::now();
            let bodies =
                types::Bodies { ends: memchr::memchr_iter(b'\n', &data).map(|end| end as u32).collect(), data };
            let batch =
                types::Batch { bodies, category: String::new(), timestamp: 0, headers: Vec::new(), changes: None };
            kept += glue::process(super::filter, &mut config, &batch).map_or(0, |output| output.origins.len());
            (events, taken) = (events + batch.bodies.ends.len(), taken + began.elapsed());
        }
        assert!(0 < kept && kept < events);
        println!("{events} events in, {kept} out, {} ns per event", taken.as_nanos() / events as u128);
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
