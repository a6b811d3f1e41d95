// Runs a plugin's function in an ordinary test, with no agent and no WebAssembly.

import { eachEvent, process, toBytes } from "./batch.js";

export { counts } from "./host.js";

/** @import { Batch, Event, Output } from "./batch.js" */
/**
 * @typedef {Uint8Array | string | {body: Uint8Array | string, category?: string, timestamp?: bigint,
 *   headers?: Record<string, string>}} Given
 */

/** @param {Given} given @returns {Batch} */
function toBatch(given) {
  const record = typeof given === "string" || given instanceof Uint8Array ? { body: given } : given;
  const body = toBytes(record.body);
  const data = new Uint8Array(body.length + 1).fill(10);
  data.set(body);
  return {
    bodies: { data, ends: Uint32Array.of(body.length) },
    category: record.category ?? "default",
    timestamp: record.timestamp ?? 0n,
    headers: Object.entries(record.headers ?? {}),
  };
}

/**
 * What an interceptor makes of some events. It throws the reason for the first that it fails.
 * @template State
 * @param {(config: State, event: Event, out: Output) => void} intercept @param {State} config @param {Given[]} records
 */
export function run(intercept, config, records) {
  /** @type {Event[]} */
  const results = [];
  for (const batch of records.map(toBatch)) {
    const result = process(intercept, config, batch);
    if (result?.failures.length) throw new Error(result.failures[0].reason);
    eachEvent({ ...batch, ...result }, (event) => results.push(event));
  }
  return results;
}

/**
 * The bucket that a bucketer gives an event.
 * @template State
 * @param {(config: State, event: Event, buckets: number) => number} assign @param {State} config
 * @param {Given} record @param {number} buckets
 */
export function bucket(assign, config, record, buckets) {
  let assigned = 0;
  eachEvent(toBatch(record), (event) => (assigned = assign(config, event, buckets)));
  return assigned;
}
