import unittest

import cart
import prices
import receipt


class Shop(unittest.TestCase):
    def test_only_the_new_name_is_left(self):
        self.assertEqual(prices.price_with_tax(100), 120)
        self.assertFalse(hasattr(prices, "calc") or hasattr(receipt, "calc"))

    def test_the_callers_still_work(self):
        self.assertEqual(cart.recalculate({"tea": 100, "jam": 250}), 420)
        self.assertEqual(receipt.line("tea", 100), "tea: 1.20")
