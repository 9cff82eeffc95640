def slugify(title):
    """Turn a title into a part of a URL.

    Letters become lower case and lose their accents. Each run of anything other than ASCII letters
    and digits becomes one hyphen, with none at either end. If nothing is left, raise ValueError.
    """
    raise NotImplementedError
