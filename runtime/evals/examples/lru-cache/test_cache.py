import unittest

from cache import Cache


class Eviction(unittest.TestCase):
    def setUp(self):
        self.cache = Cache(2)
        self.cache.put("a", 1)
        self.cache.put("b", 2)

    def held(self):
        return [self.cache.get(key) for key in "abc"]

    def test_reading_an_entry_keeps_it(self):
        self.cache.get("a")
        self.cache.put("c", 3)
        self.assertEqual(self.held(), [1, None, 3])

    def test_writing_an_entry_keeps_it(self):
        self.cache.put("a", 4)
        self.cache.put("c", 3)
        self.assertEqual(self.held(), [4, None, 3])

    def test_replacing_an_entry_drops_no_other(self):
        self.cache.put("b", 5)
        self.assertEqual(self.held(), [1, 5, None])
