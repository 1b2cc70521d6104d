import json
import multiprocessing
import random

import pytest
from tokenizers import Tokenizer, models

from tests.text.helpers import byte_tokenizer, run, sentences, tok1_bytes, tok1_samples, write
from tunebook.config.sections import TrainingConfig
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.text_lm.perplexity import unseen_samples
from tunebook.text.config import Preparation, TextDataConfig
from tunebook.text.dataset import choose_tokenizer, hold_out, load_text_data
from tunebook.text.prepare.pipeline import prepare
from tunebook.text.tokenizers import open_tokenizer

PLAIN = {
    "vocab_size": 50,
    "vocab": {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "a": 4, "b": 5, " ": 6, "ab": 7, "中": 9, " ab": 10},
    "merges": ["a b", "  ab", "x y"],
}


def load(*paths, **settings):
    config = TextDataConfig(path=tuple(map(str, paths)), **settings)
    return load_text_data(config, choose_tokenizer(config), TrainingConfig())


def contents(samples):
    built = [samples.build(index, None) for index in range(len(samples.lengths))]
    assert [len(sample["labels"]) for sample in built] == samples.lengths.tolist()
    assert all((sample["input_ids"][1:] == sample["labels"][:-1]).all() for sample in built)
    return [[int(sample["input_ids"][0]), *sample["labels"].tolist()] for sample in built]


@pytest.mark.parametrize(("count", "unit"), [(30, "document"), (4, "document"), (1, "text")])
def test_no_document_is_on_both_sides(tmp_path, count, unit):
    letters = "abcdefghijklmnopqrstuvwxyzABCD"
    documents = ["\n\n".join([letter * 40] * 3) if count > 1 else letter * 40 for letter in letters]
    files = {f"{n}.txt": text for n, text in enumerate(documents[:count])}
    run(
        write(tmp_path / "in", files if count > 1 else {"a.txt": "\n\n".join(documents)}), tmp_path / "d", max_seq_len=9
    )
    data = load(tmp_path / "d", validation_fraction=0.1)
    train, held = contents(data.train["d"]), contents(data.validation["d"])
    assert sorted(train + held) == sorted(tok1_samples(tmp_path / "d/train.tok1"))
    assert {max(ids) for ids in train}.isdisjoint(max(ids) for ids in held)
    assert data.report["sources"][0]["split_by"] == unit


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def all_contents(sources):
    return {tuple(ids) for samples in sources.values() for ids in contents(samples)}


@pytest.mark.parametrize("seed", range(6))
def test_no_held_out_text_is_trained_on_however_it_repeats(tmp_path, seed):
    rng, texts = random.Random(seed), sentences(seed, 150, longest=8)
    corpora = {"a/x": texts * 2, "b/x": rng.choices(texts, k=200), "x-2": ["The same footer."] * 300 + texts[:50]}
    for name, rows in corpora.items():
        write(tmp_path, {f"{name}/rows.jsonl": records(rng.sample(rows, len(rows)))})
    config = TextDataConfig(path=tuple(str(tmp_path / name) for name in corpora), validation_fraction=0.05)
    data = load_text_data(config, byte_tokenizer(), TrainingConfig())
    train, held = all_contents(data.train), all_contents(data.validation)
    assert len(data.train) == 3 and len(held) >= 15 and train.isdisjoint(held)
    assert {byte_tokenizer().decode(ids) for ids in train | held} == {*texts, "The same footer."}
    assert data.report["kept"] + len(data.report["dropped"]["held_out_copy"]) == sum(map(len, corpora.values()))


def test_a_run_that_trained_on_copies_resumes_and_is_not_judged_on_them(tmp_path):
    texts = sentences(0, 200, longest=8)
    run(write(tmp_path / "in", {"rows.jsonl": records(texts + texts[:100])}), tmp_path / "d")
    config = TextDataConfig(path=(str(tmp_path / "d"),), validation_fraction=0.1)
    file = load(tmp_path / "d").train["d"].file
    held, _ = hold_out(file.opens, 0.1, config.validation_limit)
    stored = hash_key([hash_key(file.checksum, len(file), held.tobytes())])  # as a checkpoint of format 1 has it
    data = load_text_data(config, byte_tokenizer(), TrainingConfig(), resumed=stored)
    assert (data.fingerprint, data.report["train"]) == (stored, 300 - len(held))
    [judged] = unseen_samples(data.validation, [data.train["d"].hashes]).values()
    clean = all_contents(data.validation) - all_contents(data.train)
    assert sorted(tuple(data.validation["d"].tokens(index).tolist()) for index in judged) == sorted(clean)
    assert 0 < len(clean) < len(held)


def test_a_plain_vocabulary_is_converted_and_checked_against_its_data(tmp_path):
    from transformers import AutoTokenizer

    samples = [[2, 4, 5, 3], [2], [2, 9, 3]]
    write(tmp_path, {"t.json": json.dumps(PLAIN), "old/train.tok1": tok1_bytes(samples, 50, 8)})
    tokenizer = open_tokenizer(name := str(tmp_path / "t.json"))
    assert tokenizer.encode("ab ab中?") == [7, 10, 9, 1]
    tokenizer.save(tmp_path / "saved")
    stock = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (stock("ab ab中?").input_ids, stock.eos_token_id) == ([2, 7, 10, 9, 1], 3)
    assert open_tokenizer(str(tmp_path / "saved")).fingerprint == tokenizer.fingerprint
    assert choose_tokenizer(TextDataConfig(path=(str(tmp_path / "old"),), tokenizer=name)).encode("ab") == [4, 5]
    data = load(tmp_path / "old", tokenizer=name, validation_fraction=0)
    assert (contents(data.train["old"]), data.report["dropped"]) == (samples[::2], {"too_short": ["sample 2"]})

    byte_tokenizer().save(tmp_path / "bytes")
    run(write(tmp_path / "in", {"a.txt": "some plain text"}), tmp_path / "new")
    for path, settings, message in (
        ("old", {}, "name the tokenizer"),
        ("old", {"tokenizer": str(tmp_path / "bytes")}, "vocabulary of 50"),
        ("new", {"tokenizer": name}, "another tokenizer"),
        ("new", {"max_seq_len": 8}, "max-seq-len 8 cannot apply"),
        ("new", {"tokenizer": "/no/such.json"}, "does not exist"),
    ):
        with pytest.raises(UserError, match=message):
            load(tmp_path / path, **settings)


def test_a_trained_tokenizer_repeats_and_loses_nothing():
    texts = sentences(1, 200)
    first, second = (open_tokenizer("bpe:300", texts) for _ in range(2))
    assert (first.fingerprint, first.vocab_size) == (second.fingerprint, 300)
    assert all(first.decode(first.encode(text)) == text for text in [*texts, "\tnever seen: ẞ\n"])


def test_of_several_ranks_one_prepares(tmp_path):
    corpus = write(tmp_path / "in", {"a.txt": "\n\n".join(sentences(2, 500))})
    context, tokenizer = multiprocessing.get_context("fork"), byte_tokenizer()
    worked = context.SimpleQueue()
    ranks = [context.Process(target=lambda: worked.put(run(corpus, tmp_path / "out"))) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    assert sorted(worked.get() for _ in ranks) == [False, False, True]
    direct = load_text_data(TextDataConfig(path=(str(corpus),)), tokenizer, TrainingConfig())
    assert direct.fingerprint == load(tmp_path / "out").fingerprint


@pytest.mark.parametrize(("family", "marks"), [("gpt2", (0, 0)), ("bert", (2, 3))])
def test_a_model_folder_has_the_marks_of_its_family_and_no_dropout(tmp_path, family, marks):
    if family == "gpt2":  # as published: only config.json tells its class
        backend = Tokenizer(models.BPE({"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")], dropout=0.5))
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ab"]
        backend = Tokenizer(models.WordPiece({word: id_ for id_, word in enumerate(words)}))
    files = {"config.json": json.dumps({"model_type": family}), "tokenizer.json": backend.to_str()}
    tokenizer = open_tokenizer(str(write(tmp_path / "model", files)))
    assert (tokenizer.bos_id, tokenizer.eos_id) == marks
    alone = open_tokenizer(str(tmp_path / "model/tokenizer.json"))
    assert {tuple(alone.encode("ab")) for _ in range(50)} == {(backend.token_to_id("ab"),)}
    prepare(write(tmp_path / "in", {"a.txt": "ab"}), tmp_path / "d", tokenizer, Preparation(min_text_len=1))
    assert tok1_samples(tmp_path / "d/train.tok1") == [[marks[0], backend.token_to_id("ab"), marks[1]]]
    assert load(tmp_path / "d", validation_fraction=0).report["kept"] == 1


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match=r"holds no tokenizer files.*tokenizer\.json"):
        open_tokenizer(str(write(tmp_path, {"a.txt": "a corpus, given by mistake"})))


def test_a_typed_default_does_not_lose_to_the_prepared_value(tmp_path):
    run(write(tmp_path / "in", {"a.txt": "some plain text"}), tmp_path / "d", max_seq_len=200, min_text_len=12)
    config, tokenizer = TextDataConfig(path=(str(tmp_path / "d"),), validation_fraction=0), byte_tokenizer()
    assert load_text_data(config.with_given("encoding"), tokenizer, TrainingConfig()).report["kept"] == 1
    for name, message in ("max_seq_len", "max-seq-len 128"), ("min_text_len", "min-text-len 10"):
        with pytest.raises(UserError, match=f"{message} cannot apply"):
            load_text_data(config.with_given(name), tokenizer, TrainingConfig())
