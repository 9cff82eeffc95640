"""A program: HTML on stdin and its address as the argument; its main text, as Markdown, out."""

import sys


def main() -> None:
    import trafilatura

    page = sys.stdin.buffer.read()
    if b"<html" not in page.lower():  # HTML may leave the tag out, but the library needs it.
        page = b"<html><body>" + page
    text = trafilatura.extract(
        page, url=sys.argv[1], output_format="markdown", include_links=True, favor_recall=True
    )
    sys.stdout.buffer.write((text or "").encode(errors="replace"))


if __name__ == "__main__":
    main()
