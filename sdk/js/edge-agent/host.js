// What the agent does for a plugin.

/**
 * @typedef {object} Agent
 * @property {(level: "info" | "error", message: string) => void} log
 * @property {(name: string, amount: bigint) => void} count
 */

/** Summed here and handed over once a batch. @type {Map<string, number>} */
export const counts = new Map();

/** @type {Agent | undefined} */
let agent;

/** @param {Agent} to */
export function connect(to) {
  agent = to;
}

/** Writes a line to the agent's log. @param {string} message */
export function log(message) {
  if (agent) agent.log("info", String(message));
  else console.error(message);
}

/** Adds to a counter that the agent publishes with its own metrics. @param {string} name */
export function count(name, amount = 1) {
  if (typeof name !== "string" || !Number.isSafeInteger(amount) || amount < 0) {
    throw new TypeError("count takes a name and a whole number that is not negative");
  }
  counts.set(name, (counts.get(name) ?? 0) + amount);
}

export function flushCounts() {
  for (const [name, amount] of counts) agent?.count(name, BigInt(amount));
  counts.clear();
}
