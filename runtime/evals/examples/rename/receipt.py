from prices import calc


def line(name, cents):
    return f"{name}: {calc(cents) / 100:.2f}"
