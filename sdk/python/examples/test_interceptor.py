import unittest

from edge_agent.testing import run
from interceptor import Config, intercept


class Interceptor(unittest.TestCase):
    def test_events_with_the_word_are_dropped(self) -> None:
        kept = run(intercept, Config(), ["DEBUG a", "ERROR b"])
        self.assertEqual([record.text for record in kept], ["ERROR b"])

    def test_an_empty_word_is_refused(self) -> None:
        self.assertRaises(ValueError, Config, word="")
