import unittest
from collections.abc import Callable
from typing import Any

from edge_agent import Event, Output
from edge_agent.batch import Attributes, process
from edge_agent.testing import Record, run
from exercise import Config, intercept


def through(*bodies: bytes, function: Callable[[Config, Event, Output], None] = intercept) -> Output | None:
    return process(function, Config(), list(bodies), [Attributes("web", 0)] * len(bodies))


class Batch(unittest.TestCase):
    def test_an_unchanged_batch_is_not_copied_back(self) -> None:
        self.assertIsNone(through(b"a", b"", b"\xff"))
        self.assertIsNotNone(through(b"a", b"drop"))

    def test_a_failure_takes_back_that_events_output_only(self) -> None:
        out = through(b"a", b"fail", b"b")
        assert out
        self.assertEqual((out._bodies, out._origins, out._changes), ([b"a", b"b"], [0, 2], []))
        self.assertEqual(out._failures, [(1, "ValueError: no good")])

    def test_a_wrong_type_fails_its_event(self) -> None:
        wrong: list[dict[str, Any]] = [{"body": 3}, {"body": "", "timestamp": 2**63}, {"body": "", "headers": {"a": 1}}]
        out = through(b"0", b"1", b"2", function=lambda _, event, out: out.emit(**wrong[int(event.body)]))
        assert out
        self.assertEqual((out._bodies, len(out._failures)), ([], 3))

    def test_a_test_sees_the_changes(self) -> None:
        tagged = run(intercept, Config(), [Record(b"tag", headers={"file": "a", "other": "b"})])
        expected = Record(b"show", "tagged", -1_000_000_000_000_000_001, {"colour": "grün", "other": "b"})
        self.assertEqual(tagged, [expected])
