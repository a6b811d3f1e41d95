// Uses all of the SDK. Each body is a command, and every language's version answers alike.

import { count, log } from "./edge-agent/index.js";

/** @import { Event, Output } from "./edge-agent/index.js" */

/** @param {{seen: number}} config @param {Event} event @param {Output} out */
export function intercept(config, event, out) {
  config.seen += 1;
  switch (event.text) {
    case "drop":
      return count("dropped", 2);
    case "fail":
      out.emit("taken back", { headers: { taken: "back" } });
      throw new Error("no good");
    case "split":
      out.emit("one");
      return out.emit(new TextEncoder().encode("two\nlines"));
    case "add":
      out.keep();
      return out.emit("added");
    case "tag":
      return out.emit("show", {
        category: "tagged",
        timestamp: -1_000_000_000_000_000_001n,
        headers: { colour: "grün", file: null },
      });
    case "ask":
      return out.emit("show");
    case "show": {
      const { category, timestamp, headers } = event;
      return out.emit(`${category} ${timestamp} ${headers.colour ?? "None"} ${Object.keys(headers).length}`);
    }
    case "seen":
      return out.emit(String(config.seen));
    case "log":
      return log("hello from the plugin");
    case "print":
      return console.log("printed by the plugin");
    default:
      return out.keep();
  }
}
