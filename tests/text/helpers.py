"""TOK1 straight from its description, and a tokenizer with one token per byte."""

import functools
import random
import struct

from tunebook.text.config import Preparation
from tunebook.text.prepare.pipeline import prepare
from tunebook.text.tokenizers import open_tokenizer

WORDS = ["the", "quick", "fox,", "said", '"no"', "中文的", "是一个", "在这里。", "</s>", "naïve", "🙂"]


def tok1_bytes(samples, vocab_size, max_seq_len):
    data = b"TOK1" + (1).to_bytes(2, "little")
    data += b"".join(number.to_bytes(4, "little") for number in (vocab_size, max_seq_len, len(samples)))
    for ids in samples:
        data += len(ids).to_bytes(2, "little") + b"".join(id_.to_bytes(4, "little") for id_ in ids)
    return data


def tok1_samples(path):
    with path.open("rb") as file:
        assert file.read(6) == b"TOK1\1\0"
        *_, count = struct.unpack("<III", file.read(12))
        lengths = (int.from_bytes(file.read(2), "little") for _ in range(count))
        samples = [[int.from_bytes(file.read(4), "little") for _ in range(length)] for length in lengths]
        assert not file.read()
    return samples


@functools.cache
def byte_tokenizer():
    return open_tokenizer("bpe:260", ["a"])


def sentences(seed, count, longest=30):
    rng = random.Random(seed)
    return [f"text {seed}/{n} " + " ".join(rng.choices(WORDS, k=rng.randint(2, longest))) for n in range(count)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def run(corpus, output, **settings):
    return prepare(corpus, output, byte_tokenizer(), Preparation(**settings))


def texts_in(output):
    """Joins the windows, each of which must start with the token that ended the last."""
    texts = []
    for ids in tok1_samples(output / "train.tok1"):
        if ids[0] == 2:
            texts.append(ids)
        else:
            assert ids[0] == texts[-1][-1]
            texts[-1] += ids[1:]
    return [byte_tokenizer().decode(ids) for ids in texts]
