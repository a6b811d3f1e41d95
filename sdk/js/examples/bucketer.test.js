import assert from "node:assert/strict";
import test from "node:test";

import { assign } from "./bucketer.js";
import { bucket } from "./edge-agent/testing.js";

test("the first word decides", () => {
  const buckets = ["alice in", "alice out", "bob in", "nobody"].map((line) => bucket(assign, {}, line, 8));
  assert.deepEqual(buckets, [8, 8, 5, 0]);
});
