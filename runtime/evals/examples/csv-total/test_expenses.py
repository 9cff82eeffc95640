import unittest
from decimal import Decimal

from expenses import totals


class Totals(unittest.TestCase):
    def test_sums_are_exact(self):
        self.assertEqual(totals("category,amount\ntea,0.10\ntea,0.20"), {"tea": Decimal("0.30")})

    def test_a_file_from_a_spreadsheet(self):
        text = '\ufeffcategory,amount\r\n"food, drink",4\r\n\r\nrent,700\r\n'
        self.assertEqual(totals(text), {"food, drink": 4, "rent": 700})
