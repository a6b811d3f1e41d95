// The plugin's module behind the WIT's exports. `edge-agent plugin build` writes the call to `bind`.

import { eachEvent, process } from "./batch.js";
import { connect, flushCounts } from "./host.js";

/** @import { Batch, Event, Output } from "./batch.js" */

/**
 * @typedef {object} Plugin
 * @property {(table: unknown) => unknown} [configure]
 * @property {(config: unknown, event: Event, out: Output) => void} intercept
 * @property {(config: unknown, event: Event, buckets: number) => number} assign
 */

/** @param {Plugin} plugin @param {"intercept" | "assign"} wanted @param {import("./host.js").Agent} agent */
export function bind(plugin, wanted, agent) {
  // This fails the build, and not every event later.
  if (typeof plugin[wanted] !== "function") throw new TypeError(`the plugin must export a function \`${wanted}\``);
  /** @type {unknown} */
  let state;
  return {
    /** @param {string} config */
    configure(config) {
      connect(agent);
      try {
        state = plugin.configure ? plugin.configure(JSON.parse(config)) : JSON.parse(config);
      } catch (error) {
        // The bindings turn a thrown string into the result's error.
        throw error instanceof Error ? error.message : String(error);
      }
    },

    /** @param {Batch} batch */
    process(batch) {
      const result = process(plugin.intercept, state, batch);
      flushCounts();
      return result;
    },

    /** @param {Batch} batch @param {number} buckets */
    assign(batch, buckets) {
      const assigned = new Uint32Array(batch.bodies.ends.length);
      try {
        eachEvent(batch, (event, index) => {
          const bucket = plugin.assign(state, event, buckets);
          assigned[index] = bucket;
          if (assigned[index] !== bucket) throw new RangeError(`a bucket is a whole number from 0 to ${buckets}`);
        });
      } catch (error) {
        // This world cannot fail one event. The agent narrows a crash down to it, and quotes this line.
        agent.log("error", String(error));
        throw error;
      }
      flushCounts();
      return assigned;
    },
  };
}
