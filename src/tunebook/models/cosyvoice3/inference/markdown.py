"""The words of a Markdown file, as a reader of its page would say them."""

import re

from markdown_it import MarkdownIt

_FRONT_MATTER = re.compile(r"\A---\n(?=[\w-]+:).*?\n(---|\.\.\.)$", re.DOTALL | re.MULTILINE)
_HTML = "a|b|br|center|code|details|div|em|h[1-6]|hr|i|img|kbd|li|ol|p|span|sub|summary|sup|table|t[dhr]|u|ul"
_UNSPOKEN = re.compile(rf"</?(?:{_HTML})(?:\s+[\w-]+=[^<>]*| ?/)?>|\[\^[^\[\]]+\]:?")
"""HTML's tags and footnotes' marks. The parser's HTML is off, as it would take the model's tags, such as <strong>."""
_BREAKS = {"softbreak": " ", "hardbreak": "\n"}


def without_markup(source: str) -> tuple[str, int]:
    """Give the text, with an empty line after each heading, paragraph, item and cell, and the number of code blocks
    that it leaves out."""
    parser = MarkdownIt("js-default").disable("code")  # indented text is more often prose than code
    source = re.sub(r"<!--(?:(?!<!--).)*?-->", "", _FRONT_MATTER.sub("", source), flags=re.DOTALL)
    blocks = parser.parse(_UNSPOKEN.sub(lambda found: " " * found[0].startswith("<br"), source))
    paragraphs = (
        "".join(part.content if part.type in ("text", "code_inline") else _BREAKS.get(part.type, "") for part in parts)
        for block in blocks
        if (parts := block.children)
    )
    return "\n\n".join(paragraphs), sum(block.type == "fence" for block in blocks)
