def totals(text):
    """The sum of the `amount` column for each `category`, from the text of a CSV file."""
    header, *rows = (line.split(",") for line in text.split("\n"))
    sums = {}
    for row in rows:
        category, amount = row[header.index("category")], row[header.index("amount")]
        sums[category] = sums.get(category, 0) + float(amount)
    return sums
