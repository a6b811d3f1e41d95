import assert from "node:assert/strict";
import test from "node:test";

import { process } from "./edge-agent/batch.js";
import { run } from "./edge-agent/testing.js";
import { intercept } from "./exercise.js";

/** @param {string[]} lines */
function through(...lines) {
  const data = new TextEncoder().encode(lines.join("\n") + "\n");
  const ends = Uint32Array.from([...data.keys()].filter((at) => data[at] === 10));
  return process(intercept, { seen: 0 }, { bodies: { data, ends }, category: "", timestamp: 0n, headers: [] });
}

test("an unchanged batch is not copied back", () => {
  assert.equal(through("a", "", "b"), undefined);
  assert.deepEqual(through("a", "drop")?.origins, Uint32Array.of(0));
});

test("a failure takes back that event's output only", () => {
  const result = through("a", "b", "fail", "c");
  assert.equal(new TextDecoder().decode(result?.bodies.data), "a\nb\nc\n");
  assert.deepEqual([result?.origins, result?.changes.entries], [Uint32Array.of(0, 1, 3), []]);
  assert.deepEqual(result?.failures, [{ event: 2, reason: "Error: no good" }]);
});

test("misuse fails its event", () => {
  assert.throws(() => run((_, __, out) => out.emit(JSON.parse("3")), {}, ["a"]), /not number/);
  assert.throws(() => run((_, __, out) => out.keep({ timestamp: 2n ** 63n }), {}, ["a"]), /64 bits/);
  assert.throws(() => run(async (_, __, out) => out.keep(), {}, ["a"]), /async/);
});

test("a test sees the changes", () => {
  const [{ category, timestamp, headers }] = run(intercept, { seen: 0 }, [{ body: "tag", headers: { file: "a" } }]);
  assert.deepEqual([category, timestamp, headers], ["tagged", -1_000_000_000_000_000_001n, { colour: "grün" }]);
});
