"""English sentences from the public-domain books and speeches in NLTK's data, split by a hash of their words."""

import collections
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

COMMON_WORDS = 3000
_PROSE = "austen", "bryant", "burgess", "carroll", "chesterton", "edgeworth", "melville"
_ENDS = re.compile(r"""(?<!\bMr)(?<!\bMrs)(?<!\bDr)(?<!\bSt)(?<=[.!?])['"]?\s+|\s*[";:]\s*|\s*--+\s*""")
_PLAIN = re.compile(r"[A-Za-z]+(?:'[a-z]+)?(?:,? [A-Za-z][a-z]*(?:'[a-z]+)?){2,29}[.!?]")


@dataclass(frozen=True)
class Texts:
    train: list[str]
    """All that the base sees."""
    tune: list[str]
    """For the voices that it is fine-tuned on."""
    test: list[str]
    """5 to 12 common words, with no names. None is part of a training sentence."""
    unseen_words: list[tuple[str, str]]
    """Sentences like those, but for one word that is in no training sentence; and that word."""
    counts: collections.Counter[str]
    """How often each word is in `train`."""


def words(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


def read_texts(corpora: Path) -> Texts:
    """Read NLTK's `corpora` folder. The sentences are in the order of their hash, so any slice is a fair sample."""
    paths = [path for author in _PROSE for path in sorted(corpora.glob(f"gutenberg/{author}-*.txt"))]
    paths += sorted(corpora.glob("state_union/*.txt"))
    if not paths:
        raise SystemExit(f"{corpora} has no gutenberg/ and state_union/: see docs/small-model.md")
    pieces = (piece for path in paths for piece in _ENDS.split(" ".join(path.read_text("latin-1").split())))
    by_words = {" ".join(words(text)): text for text in map(_as_sentence, pieces) if _PLAIN.fullmatch(text)}
    parts = collections.defaultdict(list)
    for key in sorted(by_words, key=lambda key: (_hash(key), key)):
        parts[{0: "test", 1: "tune"}.get(_hash(key) % 10, "train")].append(by_words[key])

    counts = collections.Counter(word for text in parts["train"] for word in words(text))
    common = {word for word, _ in counts.most_common(COMMON_WORDS)}
    seen = "|".join(" ".join(words(text)) for text in parts["train"] + parts["tune"])
    names = {word.lower() for word in _names(parts["train"], counts)}
    test, unseen = [], []
    for text in parts["test"]:
        own = words(text)
        if not 5 <= len(own) <= 12 or re.search(r" (?!I\b)[A-Z]", text) or own[0] in names:
            continue
        rare = [word for word in own if word not in common]
        if not rare and " ".join(own) not in seen:
            test.append(text)
        elif len(rare) == 1 and rare[0].isalpha() and rare[0] not in counts and rare[0] != own[0]:
            unseen.append((text, rare[0]))
    return Texts(parts["train"], parts["tune"], test, unseen, counts)


def _as_sentence(piece: str) -> str:
    text = re.sub(r"(?<=\w)-(?=\w)", " ", piece).replace("_", "").strip(" ,'")
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "!", "?")))


def _names(texts: list[str], counts: collections.Counter[str]) -> list[str]:
    """List the words that mostly have a capital inside a sentence."""
    capitals = collections.Counter(word for text in texts for word in re.findall(r" ([A-Z][a-z]+)", text))
    return [word for word, count in capitals.items() if 2 * count > counts[word.lower()]]


def _hash(key: str) -> int:
    return zlib.crc32(key.encode())
