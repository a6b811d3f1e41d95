import assert from "node:assert/strict";
import test from "node:test";

import { run } from "./edge-agent/testing.js";
import { configure, intercept } from "./interceptor.js";

test("events with the word are dropped", () => {
  const kept = run(intercept, configure({}), ["DEBUG a", "ERROR b"]).map((event) => event.text);
  assert.deepEqual(kept, ["ERROR b"]);
});

test("an empty word is refused", () => {
  assert.throws(() => configure({ word: "" }), /not empty/);
});
