"""A user's own tags become tokens, whose rows train and reach the export and the adapter."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests.models.cosyvoice3.stock import StockLM
from tests.ranks import refusal, train, zero
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, Synthesizer
from tunebook.models.cosyvoice3.constants import BACKBONE, DEMO
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.tokenizer import added_tokens, load_tokenizer

TAGS = "[gasp]", "<hum2>"
ROWS = "tag_embedding.weight"
WARNING = "CosyVoice's own code will not load it"


@pytest.fixture
def tagged(make_clips):
    clips = make_clips(count=0)
    for number, word in enumerate(("red", "green", "blue", "black", "white", "brown")):
        clips.add(f"{number}.wav", f"It is {TAGS[number % 2]} {word}.")
    return clips


def flags(path, *tags, steps=2):
    length = "--training.steps", steps, "--checkpoint.interval", 1, "--checkpoint.keep", 0
    return "--preset", "demo", "--data.path", path, "--data.validation-fraction", 0, *length, "--data.new-tags", *tags


def rows_of(lm, tokenizer, tags):
    ids = torch.tensor(tokenizer.encode("".join(tags)))
    assert len(ids) == len(tags)
    return lm.embed(ids, torch.zeros(len(ids), dtype=torch.bool))


def test_a_set_that_was_prepared_without_the_tags_takes_them(tagged, prepare, load, model, by_id):
    prepared, first = prepare(tagged.root), len(load_tokenizer(model))
    assert "such as" in load(prepared).summary
    loaded = load(prepared, new_tags=TAGS, drop_unknown_tags=True)
    assert loaded.fingerprint == load(tagged.root, new_tags=TAGS).fingerprint != load(prepared).fingerprint
    new = {name: [token for token in clip.text if token >= first] for name, clip in by_id(loaded).items()}
    assert new == {f"{number}.wav": [first + number % 2] for number in range(6)}


@pytest.mark.launch
def test_under_lora_only_the_tags_rows_change_on_any_engine_and_after_a_resume(tagged, prepare, tmp_path, load):
    common = *flags(tagged.root, *TAGS), "--lora.enabled"
    alone = train(tmp_path / "alone", *common)
    assert WARNING not in alone.output
    resume = "--checkpoint.load", alone.folder / "checkpoint-1", "--training.micro-batch-size", 2
    sharded = train(tmp_path / "sharded", *common, *resume, *zero(3), ranks=2)
    torch.testing.assert_close(sharded.tensors(), alone.tensors(), rtol=1e-3, atol=1e-5)
    rows = alone.tensors()[ROWS]
    assert (rows != alone.tensors(step=1)[ROWS]).any(1).all()

    # As CosyVoice opens a folder: its tokenizer, then the tags in its code, and the weights strictly.
    export, base = alone.folder / "export", open_folder(DEMO)
    stock = AutoTokenizer.from_pretrained(export / BACKBONE)
    stock.add_special_tokens({"additional_special_tokens": added_tokens()})
    assert load_tokenizer(base).get_vocab().items() <= stock.get_vocab().items()
    expected = load_model(base).model.embed_tokens.weight.detach().clone()
    expected[stock.encode("".join(TAGS))] = rows
    assert torch.equal(StockLM(export).llm.model.get_input_embeddings().weight, expected)
    for speaker in Synthesizer.load(export), Synthesizer.load(DEMO, alone.folder / "adapter"):
        assert torch.equal(rows_of(speaker.lm, speaker.prompter.tokenizer, TAGS), rows)

    on_export = load(prepare(tagged.root), folder=open_folder(str(export)))  # a set of the base serves the export
    assert on_export.fingerprint == load(tagged.root, new_tags=TAGS).fingerprint
    assert "--data.new-tags was" in refusal(alone.folder, *flags(tagged.root, TAGS[0], steps=3), "--lora.enabled")


@pytest.mark.launch
def test_more_tags_than_spare_rows_train_in_full_after_a_warning(tagged, tmp_path):
    base = open_folder(DEMO)
    size = json.loads((base.root / BACKBONE / "config.json").read_text())["vocab_size"]
    tags = [f"[t{number}]" for number in range(size - len(load_tokenizer(base)) + 1)]
    tagged.add("all.wav", "".join(tags) + " yes")
    run = train(tmp_path / "run", *flags(tagged.root, *tags), "--evaluation.samples", 1)
    assert run.output.index(WARNING) < run.output.index("loss")
    assert "no audio samples" not in run.output
    assert "more rows than the text table had spare" in (run.folder / "export/README.md").read_text()
    speaker = Synthesizer.load(run.folder / "export")
    assert speaker.lm.config.vocab_size == size + 1
    rows, first = run.tensors()[ROWS], load_model(base.with_tags(tags)).tag_embedding.weight
    assert torch.equal(rows_of(speaker.lm, speaker.prompter.tokenizer, tags), rows)
    assert (rows != first).any(1).all()


@pytest.mark.launch
def test_a_tag_that_no_clip_has_is_refused(tagged, tmp_path):
    assert "[Gasp] is in no transcript" in refusal(tmp_path / "run", *flags(tagged.root, "[Gasp]"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gasp", "gasp is not a tag"),
        ("<|endofprompt|>", "is not a tag"),
        ("[a] [a]", "each tag once"),
        ("[a] --preset dpo", "only recordings show how a tag sounds"),
        ("[a] --preset grpo", "only recordings show how a tag sounds"),
    ],
)
def test_tags_that_cannot_work_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        parse_config(PRESETS, ["--data.path", DEMO, "--data.new-tags", *words.split()])
