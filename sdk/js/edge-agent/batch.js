// Events, and the loops over a batch. Nothing here needs WebAssembly.

/**
 * As in the WIT:
 * @typedef {{data: Uint8Array, ends: Uint32Array}} Bodies
 * @typedef {"category" | "timestamp" | "header" | "no-header"} Kind
 * @typedef {{entries: {event: number, kind: Kind, nameSize: number, valueSize: number}[], text: Uint8Array}} Changes
 * @typedef {{bodies: Bodies, category: string, timestamp: bigint, headers: [string, string][],
 *   changes?: Changes}} Batch
 * @typedef {{bodies: Bodies, origins: Uint32Array, changes: Changes,
 *   failures: {event: number, reason: string}[]}} Result
 */

/** @typedef {{category: string, timestamp: bigint, headers: Map<string, string>}} Attributes */
/** @typedef {{event: number, kind: Kind, name: Uint8Array, value: Uint8Array}} Change */
/** @typedef {{category?: string, timestamp?: bigint, headers?: Record<string, string | null>}} Edits */

// Through `globalThis`, or the bundler puts its own wrappers in place of the engine's.
const encoder = new globalThis.TextEncoder();
const decoder = new globalThis.TextDecoder("utf-8", { ignoreBOM: true });
const NOTHING = new Uint8Array();
const NEWLINE = 10;

/** @param {Uint8Array | string} value */
export function toBytes(value) {
  if (typeof value === "string") return encoder.encode(value);
  if (value instanceof Uint8Array) return value;
  throw new TypeError(`expected a string or a Uint8Array, not ${typeof value}`);
}

/** One event. To change it, use the `Output`. */
export class Event {
  /** @param {Uint8Array} body @param {Attributes} attributes */
  constructor(body, attributes) {
    /** The bytes as they were read, which need not be UTF-8. Do not write to them. @readonly */
    this.body = body;
    /** @private */
    this.attributes = attributes;
  }

  /** The body, with U+FFFD for what is not UTF-8. */
  get text() {
    return decoder.decode(this.body);
  }

  get category() {
    return this.attributes.category;
  }

  /** Nanoseconds since 1970. */
  get timestamp() {
    return this.attributes.timestamp;
  }

  /** @returns {Readonly<Record<string, string>>} */
  get headers() {
    return Object.fromEntries(this.attributes.headers);
  }
}

/** Takes the events that replace the current one. If it is given none, the event is dropped. */
export class Output {
  /** @param {Collected} collected */
  constructor(collected) {
    /** @private */
    this.collected = collected;
  }

  /** Passes the current event on, with these changes. A header of null is removed. @param {Edits} [edits] */
  keep(edits) {
    this.collected.add(null, edits);
  }

  /**
   * Puts out an event with this body, and otherwise as `keep` would.
   * @param {Uint8Array | string} body @param {Edits} [edits]
   */
  emit(body, edits) {
    // Bytes are copied, since the plugin may fill them again before the batch ends.
    this.collected.add(typeof body === "string" ? encoder.encode(body) : new Uint8Array(toBytes(body)), edits);
  }
}

/** @param {number} event @param {Edits} edits */
function toChanges(event, { category, timestamp, headers = {} }) {
  /** @type {Change[]} */
  const changes = [];
  if (category !== undefined) changes.push({ event, kind: "category", name: NOTHING, value: toBytes(category) });
  if (timestamp !== undefined) {
    if (typeof timestamp !== "bigint" || BigInt.asIntN(64, timestamp) !== timestamp) {
      throw new TypeError("a timestamp is a BigInt of nanoseconds that fits 64 bits");
    }
    const value = new Uint8Array(8);
    new DataView(value.buffer).setBigInt64(0, timestamp, true);
    changes.push({ event, kind: "timestamp", name: NOTHING, value });
  }
  for (const [name, value] of Object.entries(headers)) {
    if (value === null) changes.push({ event, kind: "no-header", name: toBytes(name), value: NOTHING });
    else changes.push({ event, kind: "header", name: toBytes(name), value: toBytes(value) });
  }
  return changes;
}

/** What was put out for a batch so far. */
class Collected {
  current = 0;
  /** Null stands for the origin's own body. @type {(Uint8Array | null)[]} */
  bodies = [];
  /** @type {number[]} */
  origins = [];
  /** @type {Change[]} */
  changes = [];
  /** @type {Result["failures"]} */
  failures = [];
  /** So far each event was kept once and unchanged. */
  untouched = true;

  /** @param {Uint8Array | null} body @param {Edits | undefined} edits */
  add(body, edits) {
    if (edits) this.changes.push(...toChanges(this.bodies.length, edits));
    if (body || this.bodies.length !== this.current) this.untouched = false;
    this.bodies.push(body);
    this.origins.push(this.current);
  }

  /** Takes back whatever the failed event put out. @param {string} reason */
  fail(reason) {
    while (this.origins.at(-1) === this.current) this.origins.pop();
    this.bodies.length = this.origins.length;
    while ((this.changes.at(-1)?.event ?? -1) >= this.origins.length) this.changes.pop();
    this.failures.push({ event: this.current, reason });
    this.untouched = false;
  }

  /** @param {Bodies} input @returns {Result | undefined} */
  finish(input) {
    const { bodies, origins, changes, failures } = this;
    if (this.untouched && bodies.length === input.ends.length && changes.length === 0) return undefined;
    const start = (/** @type {number} */ index) => (index > 0 ? input.ends[index - 1] + 1 : 0);
    const ends = new Uint32Array(bodies.length);
    let size = 0;
    for (let at = 0; at < bodies.length; at++) {
      size += bodies[at]?.length ?? input.ends[origins[at]] - start(origins[at]);
      ends[at] = size++;
    }
    const data = new Uint8Array(size).fill(NEWLINE);
    for (let at = 0; at < bodies.length; at++) {
      const body = bodies[at];
      const first = origins[at];
      const offset = at > 0 ? ends[at - 1] + 1 : 0;
      // A run of kept events is one copy.
      while (!body && bodies[at + 1] === null && origins[at + 1] === origins[at] + 1) at++;
      data.set(body ?? input.data.subarray(start(first), input.ends[origins[at]]), offset);
    }
    const text = new Uint8Array(changes.reduce((sum, { name, value }) => sum + name.length + value.length, 0));
    let used = 0;
    const entries = changes.map(({ event, kind, name, value }) => {
      text.set(name, used);
      text.set(value, used + name.length);
      used += name.length + value.length;
      return { event, kind, nameSize: name.length, valueSize: value.length };
    });
    return { bodies: { data, ends }, origins: new Uint32Array(origins), changes: { entries, text }, failures };
  }
}

/** @param {Batch} batch @param {(event: Event, index: number) => void} visit */
export function eachEvent({ bodies: { data, ends }, category, timestamp, headers, changes }, visit) {
  const shared = { category, timestamp, headers: new Map(headers) };
  const { entries, text } = changes ?? { entries: [], text: NOTHING };
  for (let index = 0, start = 0, next = 0, used = 0; index < ends.length; start = ends[index++] + 1) {
    let own = shared;
    for (; next < entries.length && entries[next].event === index; next++) {
      const { kind, nameSize, valueSize } = entries[next];
      const name = decoder.decode(text.subarray(used, (used += nameSize)));
      const value = text.slice(used, (used += valueSize));
      if (own === shared) own = { category, timestamp, headers: new Map(headers) };
      if (kind === "category") own.category = decoder.decode(value);
      else if (kind === "timestamp") own.timestamp = new DataView(value.buffer).getBigInt64(0, true);
      else if (kind === "header") own.headers.set(name, decoder.decode(value));
      else own.headers.delete(name);
    }
    visit(new Event(data.subarray(start, ends[index]), own), index);
  }
}

/**
 * Undefined means that the batch passes unchanged.
 * @template State
 * @param {(config: State, event: Event, out: Output) => void} intercept @param {State} state @param {Batch} batch
 */
export function process(intercept, state, batch) {
  const collected = new Collected();
  const out = new Output(collected);
  eachEvent(batch, (event, index) => {
    collected.current = index;
    try {
      /** @type {unknown} */
      const returned = intercept(state, event, out);
      // What it put out after an `await` would be lost without a word.
      if (returned && returned instanceof Promise) throw new TypeError("`intercept` cannot be async");
    } catch (error) {
      collected.fail(String(error));
    }
  });
  return collected.finish(batch.bodies);
}
