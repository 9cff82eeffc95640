import prices


def recalculate(items):
    return sum(map(prices.calc, items.values()))
