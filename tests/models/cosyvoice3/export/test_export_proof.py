"""Combining and averaging checkpoints, vLLM's layout, and an export's check of itself."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from tests.models.cosyvoice3.stock import StockLM
from tests.ranks import train
from tests.report.filled import MARKUP, judgement, marked
from tunebook import cli, report
from tunebook.models.cosyvoice3.demo import demo_model
from tunebook.models.cosyvoice3.export import weights
from tunebook.models.cosyvoice3.flow_loading import write_random_flow
from tunebook.models.cosyvoice3.inference.adapters import Adapter
from tunebook.models.cosyvoice3.inference.voices import Voice, read_voices, write_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_flow

pytestmark = pytest.mark.launch

LORA = ["--preset", "demo", "--lora.enabled", "--lora.rank", 4, "--lora.alpha", 32, "--optimizer.lr", 0.01]
FLOW = [*LORA, "--model.train-module", "flow", "--training.steps", 2]
FROM_FLOW = "flow.decoder.estimator.fp32.onnx", "flow.decoder.estimator.fp16.mygpu.plan"


def export(*flags):
    cli.main(["cosyvoice3", "export", *map(str, flags)])


def refused(capsys, *flags):
    with pytest.raises(SystemExit, match="2"):
        export(*flags)
    return capsys.readouterr().err


def same_file(name, first, second):
    ours, theirs = torch.load(first / name), torch.load(second / name)
    return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def history(folder):
    return [(run["module"], run["steps"]) for run in json.loads((folder / "tunebook.json").read_text())["history"]]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With a voice, and with files made from each network."""
    root = shutil.copytree(demo_model(), tmp_path_factory.mktemp("proof") / "base")
    (root / "vllm").mkdir()
    for name in "vllm/model.safetensors", *FROM_FLOW:
        (root / name).write_text("old")
    write_voices(root / "spk2info.pt", {"stock": Voice(speaker=torch.ones(192))})
    return root


@pytest.fixture(scope="module")
def lm(base):
    flags = ["--training.steps", 3, "--checkpoint.interval", 1, "--checkpoint.keep", 0, "--validation.interval", 1]
    return train(base.parent / "lm", *LORA, *flags, "--model.path", base, "--data.instruct", "Speak softly.")


@pytest.fixture(scope="module")
def flow(base):
    return train(base.parent / "flow", *FLOW, "--model.path", base)


def test_files_made_from_the_old_weights_stay_behind(lm, flow):
    for run, kept, stale in (lm, FROM_FLOW, ["vllm/"]), (flow, ["vllm/model.safetensors"], sorted(FROM_FLOW)):
        assert all((run.folder / "export" / name).read_text() == "old" for name in kept)
        assert not any((run.folder / "export" / name).exists() for name in stale)
        assert f"before training: {', '.join(stale)}." in run.output


def test_a_flow_adapter_gives_the_merged_flow(base, flow):
    import peft

    def mel(model):
        return model.generate(range(12), [], [], torch.ones(192))

    plain = load_flow(open_folder(str(base)))
    untrained, mark = mel(plain), json.loads((flow.folder / "adapter/tunebook.json").read_text())
    adapted = mel(peft.PeftModel.from_pretrained(plain, flow.folder / "adapter"))
    torch.testing.assert_close(mel(load_flow(open_folder(str(flow.folder / "export")))), adapted, atol=1e-4, rtol=0)
    assert (adapted - untrained).abs().max() > 1e-3
    assert mark["base_fingerprint"] == plain.fingerprint
    assert same_file("llm.pt", flow.folder / "export", base)


def test_two_runs_combine(lm, flow, tmp_path):
    export("--checkpoint", flow.folder, lm.folder, "--output", both := tmp_path / "both")
    assert same_file("llm.pt", both, lm.folder / "export")
    assert same_file("flow.pt", both, flow.folder / "export")
    assert not any((both / name).exists() for name in ("vllm", *FROM_FLOW))
    for run, name in (lm, "both-adapter"), (flow, "both-flow-adapter"):
        adapters = run.folder / "adapter", tmp_path / name
        assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in adapters}) == 1
    assert [module for module, _ in history(both)] == ["llm", "flow"]
    assert "have not been scored together" in (both / "README.md").read_text()


def test_a_name_is_for_the_lms_voice_and_a_moved_base_is_recorded_in_full(base, lm, flow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "models/base")
    shutil.copytree(lm.folder / "checkpoint-1", "lm/checkpoint-1")
    write_voices(tmp_path / "lm/voices.pt", {"only": Voice(speaker=torch.zeros(192))})
    flags = "--output", "both", "--voice-name", "me", "--model.path", "models/base"
    export("--checkpoint", "lm/checkpoint-1", flow.folder, *flags)
    assert read_voices(tmp_path / "both/spk2info.pt").keys() == {"stock", "me", "synthetic-low", "synthetic-high"}
    assert Adapter.open("both-adapter").base_model == str(tmp_path / "models/base")
    card = (tmp_path / "both/README.md").read_text()
    assert "base_model:" not in card
    assert "CosyVoice cannot load the folder, as it lacks hift.pt" in card


def test_a_flow_run_on_an_lm_export_keeps_its_voices_and_history(lm, flow, tmp_path):
    first = lm.folder / "export"
    second = train(tmp_path / "out", *FLOW, "--model.path", first).folder
    export("--checkpoint", lm.folder, second, "--output", tmp_path / "both")
    prompts = {name: voice.prompt for name, voice in read_voices(first / "spk2info.pt").items()}
    assert prompts.keys() == {"stock", "synthetic-low", "synthetic-high"}
    assert prompts["synthetic-low"] != read_voices(flow.folder / "export/spk2info.pt")["synthetic-low"].prompt
    for folder in second / "export", tmp_path / "both":
        assert {name: voice.prompt for name, voice in read_voices(folder / "spk2info.pt").items()} == prompts
        assert history(folder) == [*history(first), ("flow", [2])]
        assert same_file("llm.pt", folder, first)
        assert same_file("flow.pt", folder, flow.folder / "export")


@pytest.mark.parametrize("differing", ["LM and flow", "speech tokenizer"])
def test_runs_from_different_models_are_refused(lm, flow, tmp_path, capsys, differing):
    other, run = shutil.copytree(lm.folder / "export", tmp_path / "other"), tmp_path / "run"
    write_random_flow(other, seed=1) if "flow" in differing else (other / "speech_tokenizer_v3.onnx").write_text("x")
    settings = shutil.copytree(flow.folder / "checkpoint-2", run / "checkpoint-2") / "config.yaml"
    settings.write_text(settings.read_text().replace(str(lm.folder.parent / "base"), str(other)))
    message = refused(capsys, "--checkpoint", lm.folder, settings.parent, "--output", tmp_path / "both")
    assert f"differ in their {differing}." in message
    assert not (tmp_path / "both").exists()


def test_an_average_is_of_the_merged_weights(base, lm, tmp_path):
    def check(folder, steps):
        start, mean = torch.load(base / "llm.pt"), torch.load(folder / "llm.pt")
        for key in start:
            name = key.removeprefix("llm.model.").removesuffix("weight")
            if f"{name}lora_A.weight" not in lm.tensors():
                assert mean[key].equal(start[key])
                continue
            a, b = (torch.stack([lm.tensors(step=n)[f"{name}lora_{x}.weight"] for n in steps]) for x in "AB")
            torch.testing.assert_close(mean[key], start[key] + 8 * (b @ a).mean(0), atol=1e-6, rtol=0)
            assert (mean[key] - start[key] - 8 * b.mean(0) @ a.mean(0)).abs().max() > 1e-5
        assert history(folder) == [("llm", sorted(steps))]

    export("--checkpoint", *lm.folder.glob("checkpoint-*"), "--output", tmp_path / "named")
    check(tmp_path / "named", [1, 2, 3])
    export("--checkpoint", lm.folder, "--average-best", 2, "--output", tmp_path / "best")
    check(tmp_path / "best", sorted([1, 2, 3], key=lm.metric("eval_loss").get)[:2])
    assert not list(tmp_path.glob("*adapter"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("{lm} --average-best 4 --output {tmp}/x", "has kept 3 scored checkpoints. To keep more"),
        ("{lm}/checkpoint-1 --average-best 2 --output {tmp}/x", "needs a run's output folder"),
        ("{lm}/checkpoint-1 {lm}/checkpoint-2", "--output is needed"),
        ("{lm}/checkpoint-1 {lm}/checkpoint-1/ --output {tmp}/x", "twice"),
        ("{lm}/checkpoint-2 {tmp}/checkpoint-1 --output {tmp}/x", "two runs that both trained the llm"),
        ("{lm}/checkpoint-1 --output {lm}/checkpoint-1/x", "is inside a checkpoint"),
        ("{lm} --voice-name me --output {tmp}/x", "this one has 2"),
    ],
)
def test_mistakes(lm, tmp_path, capsys, flags, message):
    shutil.copytree(lm.folder / "checkpoint-1", tmp_path / "checkpoint-1")
    assert message in refused(capsys, "--checkpoint", *flags.format(lm=lm.folder, tmp=tmp_path).split())
    assert not (tmp_path / "x").exists()


def forget_to_merge(patch):
    patch.setattr(weights, "merge_adapter", lambda model: model.unload())


def spoil_an_unread_row(patch):
    def save(state, *place, original=weights.save_weights):
        table = state["speech_embedding.weight"].clone()
        table[-1] += 1
        original(state | {"speech_embedding.weight": table}, *place)

    patch.setattr(weights, "save_weights", save)


def cut_the_weights_short(patch):
    patch.setattr(weights, "save_weights", lambda _state, _module, folder: (folder / "llm.pt").write_bytes(b"PK"))


def cut_copies_short(patch):
    patch.setattr(shutil, "copyfile", lambda source, target: (target.write_bytes(source.read_bytes()[:-1]), target)[1])


def swap_the_tables(patch):
    patch.setattr(weights, "_RENAMED", dict(zip(weights._RENAMED, reversed(weights._RENAMED.values()), strict=True)))


@pytest.mark.parametrize(
    ("run", "fault", "message"),
    [
        ("lm", forget_to_merge, "the logits of llm.pt differ"),
        ("flow", forget_to_merge, "the velocities of flow.pt differ"),
        ("lm", spoil_an_unread_row, "llm.pt does not read back"),
        ("lm", cut_the_weights_short, "llm.pt is damaged"),
        ("lm", cut_copies_short, "differs from"),
        ("lm", swap_the_tables, "the logits of vllm/ differ"),
    ],
)
def test_a_damaged_export_never_replaces_a_good_one(request, tmp_path, capsys, monkeypatch, run, fault, message):
    folder = request.getfixturevalue(run).folder
    good = shutil.copytree(folder / "export", tmp_path / "model")
    fault(monkeypatch)
    error = refused(capsys, "--checkpoint", folder, "--output", good, "--vllm")
    assert "failed its check" in error
    assert message in error
    assert same_file("llm.pt", good, folder / "export")
    assert {path.name for path in tmp_path.iterdir()} == {"model"}


def test_vllm_gives_the_logits_of_the_stock_layout(lm, tmp_path):
    from transformers import AutoModelForCausalLM

    export("--checkpoint", lm.folder, "--output", tmp_path / "model", "--vllm")
    served, stock = AutoModelForCausalLM.from_pretrained(tmp_path / "model/vllm"), StockLM(tmp_path / "model")
    assert served.dtype == torch.bfloat16
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16().float()
    sounds = served.float().get_input_embeddings()(torch.tensor([6561, 6563, 10, 11]))
    words = stock.llm.model.get_input_embeddings()(torch.tensor([5, 6, 7]))
    logits = served(inputs_embeds=torch.cat([sounds[:1], words, sounds[1:]])[None]).logits[0, -3:]
    torch.testing.assert_close(logits, stock([([5], [6, 7], [10, 11])])[1], atol=1e-5, rtol=0)


@pytest.mark.golden
def test_vllm_matches_the_references_export(golden, tmp_path):
    root = shutil.copytree(golden / "tiny-model", tmp_path / "model", copy_function=shutil.copyfile)
    root.chmod(0o755)
    weights.write_vllm(open_folder(str(root)))
    wanted, source = json.loads((golden / "golden/vllm_export.json").read_text()), torch.load(root / "llm.pt")
    assert sorted(path.name for path in (root / "vllm").iterdir()) == wanted["files"]
    for name in "config", "generation_config":
        assert json.loads((root / f"vllm/{name}.json").read_text()) == wanted[name]
    tensors = load_file(root / "vllm/model.safetensors")
    assert tensors.keys() == wanted["tensors"].keys()
    for name, entry in wanted["tensors"].items():
        torch.testing.assert_close(tensors[name], source[entry["source"]].bfloat16(), atol=0, rtol=0)


def test_the_card_has_the_scores_of_its_own_step_and_text_stays_text(lm, tmp_path):
    run = shutil.copytree(lm.folder, tmp_path / "run")
    tricky = "![x](y) *a* _b_ | `c` \\ ~~d~~"
    report.write_judgement(run, replace(judgement(), notes=[f"# {tricky}"]))
    write_voices(run / "voices.pt", {f"it's\n```\n{MARKUP}": Voice(speaker=torch.ones(192))})
    data = json.loads((run / "data_report.json").read_text())
    data["sources"][0]["steps"] = [{"name": "_fix_names_"}, {"name": "<lambda>"}]
    (run / "data_report.json").write_text(json.dumps(data))
    cards = []
    for step in 2, 3:
        export("--checkpoint", run / f"checkpoint-{step}")
        cards.append(MarkdownIt().enable(["table", "strikethrough"]).parse((run / "export/README.md").read_text()))
    inline = [part for token in cards[0] for part in token.children or []]
    assert {part.type for part in inline} <= {"text", "softbreak", "strong_open", "strong_close", "code_inline"}
    assert "html_block" not in {token.type for token in cards[0]}
    texts = [part.content for part in inline]
    for text in f"Better than the base: {marked('reason')}.", marked("row"), "25.0% (12.5% to 50.0%)", f"# {tricky}":
        assert text in texts
    assert "The data was also edited by steps of the training script: _fix_names_, <lambda>." in texts
    command, settings = (token.content for token in cards[0] if token.type == "fence")
    assert f"it's\n```\n{MARKUP}" in shlex.split(command)
    assert "instruct: Speak softly." in settings
    later = " ".join(token.content for token in cards[1])
    assert "Not measured" in later
    assert "25.0%" not in later
