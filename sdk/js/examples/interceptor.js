// Drops the events that contain a word.

import { count } from "./edge-agent/index.js";

/** @import { Event, Output } from "./edge-agent/index.js" */

/** @param {{word?: unknown}} table */
export function configure({ word = "DEBUG" }) {
  if (typeof word !== "string" || word === "") throw new Error("`word` must be a string that is not empty");
  return { word };
}

/** @param {{word: string}} config @param {Event} event @param {Output} out */
export function intercept(config, event, out) {
  if (event.text.includes(config.word)) count("dropped");
  else out.keep();
}
