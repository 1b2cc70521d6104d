"""Find transcripts that were saved in a code page without some of their letters, which then became `?`."""

import re
from collections.abc import Sequence

_LOWER = "[a-zß-öø-ÿ]"
# Before the rest of a word, at the start of a text, or as a run where no question ends. A URL's query is neither.
_SURE = re.compile(rf"\?{_LOWER}(?!\w*=)|[A-Z]\?[A-Z]+\b|^\W*\?+ ?\w|\?\?(?:,|\.(?!\.)| \?)| \?\?+ {_LOWER}")
# Careless typing and old books have these too.
_LIKELY = re.compile(rf"\?(?:[,.;:]| {_LOWER})|\?\?")


def with_lost_letters(texts: Sequence[str]) -> list[int]:
    """Give the positions of the damaged ones among a source's texts that hold a `?`.

    A lost last letter looks like a question, so the more texts are surely damaged, the less doubt the rest get.
    """
    sure = [index for index, text in enumerate(texts) if _SURE.search(text)]
    if len(sure) > 2 and 2 * len(sure) > len(texts):
        return list(range(len(texts)))
    if 10 * len(sure) > len(texts):
        return [index for index, text in enumerate(texts) if _SURE.search(text) or _LIKELY.search(text)]
    return sure
