import unittest

from slugs import slugify


class Slugify(unittest.TestCase):
    def test_words_are_joined_by_one_hyphen(self):
        self.assertEqual(slugify("  Ten tips -- for_2030! "), "ten-tips-for-2030")

    def test_accents_are_dropped(self):
        self.assertEqual(slugify("Crème brûlée"), "creme-brulee")

    def test_a_title_without_words_is_refused(self):
        with self.assertRaises(ValueError):
            slugify("?!")
