// Write an edge-agent plugin as one function over one event.
//
// interceptor.js exports `intercept(config, event, out)`, or bucketer.js `assign(config, event, buckets)`.
// If the module exports `configure(table)`, `config` is what that returned; otherwise it is the `config`
// table itself. It lives as long as the plugin does, so it also holds state.

export { Event, Output } from "./batch.js";
export { count, log } from "./host.js";
