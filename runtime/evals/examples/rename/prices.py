TAX_PERCENT = 20


def calc(cents):
    return cents + cents * TAX_PERCENT // 100
