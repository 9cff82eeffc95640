import calendar
import unittest

from months import days_in_month


class DaysInMonth(unittest.TestCase):
    def test_every_month_of_five_centuries(self):
        for year in range(1900, 2401):
            for month in range(1, 13):
                expected = calendar.monthrange(year, month)[1]
                self.assertEqual(days_in_month(year, month), expected, (year, month))
