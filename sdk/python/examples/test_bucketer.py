import unittest

from bucketer import assign
from edge_agent.testing import bucket


class Bucketer(unittest.TestCase):
    def test_the_first_word_decides(self) -> None:
        buckets = [bucket(assign, {}, line, 8) for line in ["alice in", "alice out", "bob in", "nobody"]]
        self.assertEqual(buckets, [8, 8, 5, 0])
