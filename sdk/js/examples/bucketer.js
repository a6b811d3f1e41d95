// Gives events with the same first word the same bucket.

/** @import { Event } from "./edge-agent/index.js" */

const SPACE = 32;

/** @param {unknown} config @param {Event} event @param {number} buckets */
export function assign(config, { body }, buckets) {
  const size = body.indexOf(SPACE);
  if (size < 0) return 0;
  let hash = 0;
  for (let at = 0; at < size; at++) hash = (hash * 31 + body[at]) % 65521;
  return (hash % buckets) + 1;
}
