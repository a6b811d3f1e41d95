//! Uses all of the SDK. Each body is a command, and every language's version answers alike.

use edge_agent_sdk::{Event, Output, Result, count, log};

#[derive(serde::Deserialize)]
pub struct Config {
    seen: u64,
}

pub fn intercept(config: &mut Config, event: Event, out: &mut Output) -> Result {
    config.seen += 1;
    match event.body() {
        b"drop" => count("dropped", 2),
        b"fail" => {
            out.emit("taken back").set_header("taken", "back");
            return Err("no good".into());
        }
        b"split" => {
            out.emit("one");
            out.emit("two\nlines");
        }
        b"add" => {
            out.keep();
            out.emit("added");
        }
        b"tag" => {
            let mut shown = out.emit("show");
            shown.set_category("tagged").set_timestamp(-1_000_000_000_000_000_001);
            shown.set_header("colour", "grün").remove_header("file");
        }
        b"ask" => _ = out.emit("show"),
        b"show" => {
            let colour = event.header("colour").unwrap_or("None".into());
            out.emit(format!("{} {} {colour} {}", event.category(), event.timestamp(), event.headers().count()));
        }
        b"seen" => _ = out.emit(config.seen.to_string()),
        b"log" => log("hello from the plugin"),
        _ => _ = out.keep(),
    }
    Ok(())
}

edge_agent_sdk::interceptor!(intercept);
