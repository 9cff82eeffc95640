"""Extract a web page's main text. This module stays small, because a worker process imports it."""


def main_text(page: bytes, url: str) -> str:
    """Return an HTML page as Markdown, without its menus and other boilerplate."""
    import trafilatura

    if b"<html" not in page.lower():  # HTML may leave the tag out, but the library needs it.
        page = b"<html><body>" + page
    text = trafilatura.extract(
        page, url=url, output_format="markdown", include_links=True, favor_recall=True
    )
    return (text or "").encode(errors="replace").decode()
