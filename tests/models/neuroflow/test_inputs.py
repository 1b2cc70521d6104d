"""NeuroFlow's files, and the mistakes that are refused before a model loads."""

import json
import re
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models import deepseek_v3, neuroflow
from tunebook.models.neuroflow.config import TextModelConfig
from tunebook.models.neuroflow.loading import describe_for_nfv1
from tunebook.models.neuroflow.nfv1 import read_nfv1, to_lmh2, write_nfv1
from tunebook.text.tokenizers import open_tokenizer


def parse(*flags):
    return parse_config(neuroflow.PRESETS, list(map(str, flags)), neuroflow.import_config)


@pytest.mark.parametrize("recipe", [neuroflow, deepseek_v3])
def test_a_saved_model_does_not_get_the_rate_of_a_new_one(recipe, tmp_path):
    def rate(*flags):
        return parse_config(recipe.PRESETS, ["--data", "corpus", *map(str, flags)]).optimizer.lr

    (sizes := tmp_path / "sizes").write_text("{}")
    (weights := tmp_path / "model.nfv1").write_bytes(b"LMH2")
    saved = ["owner/model", tmp_path, *[weights] * (recipe is neuroflow)]
    assert {rate("--model.path", name) for name in saved} == {5e-5}
    assert [rate(), rate("--model.path", sizes)] == [1e-3] * 2
    for flags in ["--lora.enabled"], ["--preset", "full"], ["--optimizer.lr", 1e-3]:
        assert rate("--model.path", tmp_path, *flags) == 1e-3


def original_tensors(words=300, width=32, shared=8):
    """The names and shapes that NeuroFlow's own program writes."""
    shapes = {"w_embed": (words, width), "w_pos": (140, width), "dw_kernel": (width, 3), "w_out.weight": (words, width)}
    shapes |= {"ntm_read.weight": (32, width), "ntm_memory": (32, width)}
    for name in "pw_conv", "sae_encode", "sae_decode", "ntm_write", "ntm_erase":
        shapes[f"{name}.weight"] = width, width
    for name in "w_proj", "bridge", "attn0.w_q", "attn0.w_k", "attn0.w_v", "attn0.w_out":
        rows = shared if name[-2:] in ("_k", "_v") else width
        shapes |= {f"{name}.weight": (rows, width), f"{name}.bias": (rows,)}
    shapes |= {f"{name}.{part}": (width,) for name in ("ln", "attn0.norm") for part in ("weight", "bias")}
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype("<f4") for name, shape in shapes.items()}


def container(tensors, magic=b"LMH2"):
    def entry(name, x):
        sizes = struct.pack(f"<{x.ndim + 2}I", x.ndim, *x.shape, x.nbytes)
        return struct.pack("<I", len(name)) + name.encode() + sizes + x.tobytes()

    return magic + b"".join(entry(name, x) for name, x in tensors.items()) + bytes(4)


@pytest.fixture(scope="module")
def tokenizer():
    return open_tokenizer("bpe:260", ["some text"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("inputs")
    model = neuroflow.load_model(neuroflow.open_source(TextModelConfig(hidden_size=16)), tokenizer)
    model.save_pretrained(folder / "saved")
    for name in "saved", "tokenizer":
        tokenizer.save(folder / name)
    write_nfv1(folder / "ours.nfv1", to_lmh2(model), describe_for_nfv1(model.config, tokenizer))
    tensors = original_tensors()
    files = {
        "theirs.nfv1": container(tensors),
        "model_final.nfv1": container(tensors, b"NFv1"),
        "lacking.nfv1": container({name: x for name, x in tensors.items() if name != "ln.bias"}),
        "empty.nfv1": b"",
        "llama.json": b'{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 8}',
        "t5.json": b'{"model_type": "t5"}',
        "custom.json": b'{"model_type": "mine", "auto_map": {"AutoModel": "mine.Mine"}}',
        "wide.json": b'{"hidden_dim": "wide"}',
        "stopped/run.json": b"{}",
        "stopped/checkpoint-2/checkpoint.json": b"{}",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_our_file_has_the_originals_layout_and_names(folder):
    tensors, _ = read_nfv1(folder / "ours.nfv1")
    assert container(tensors)[4:-4] in (folder / "ours.nfv1").read_bytes()
    assert original_tensors().keys() - tensors.keys() == {"ntm_write.weight", "ntm_erase.weight"}


@pytest.mark.parametrize("fused", [False, True])
def test_the_originals_weights_keep_their_places_and_meaning(tmp_path, tokenizer, fused):
    tensors = original_tensors(shared=32 if fused else 8)
    stored = dict(tensors)
    for part in ("weight", "bias") if fused else ():
        stored[f"attn0.w_qkv.{part}"] = np.concatenate([stored.pop(f"attn0.w_{kind}.{part}") for kind in "qkv"])
    (path := tmp_path / "lm_head_final.nfv1").write_bytes(container(stored, b"LMH1" if fused else b"LMH2"))
    model = neuroflow.load_model(neuroflow.open_source(TextModelConfig(path=str(path), memory_slots=16)), tokenizer)
    assert (model.config.residuals, model.config.num_key_value_heads) == (False, 8 if fused else 2)
    body = model.model
    places = {"w_embed": model.lm_head.weight, "dw_kernel": body.gate.kernel, "w_proj.bias": body.out_proj.bias}
    places |= {"attn0.w_v.weight": body.layers[0].v_proj.weight, "sae_decode.weight": body.mixer.decode_proj.weight}
    assert all(torch.equal(parameter, torch.from_numpy(tensors[name])) for name, parameter in places.items())


def test_any_cut_or_changed_byte_of_our_file_is_refused(tmp_path):
    write_nfv1(path := tmp_path / "model.nfv1", {"w_embed": np.ones((2, 3))}, {"format": 1})
    whole = path.read_bytes()
    cut = [whole[:at] for at in range(len(whole))]
    changed = [whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :] for at in range(len(whole))]
    for content in *cut, *changed, whole + b"\0":
        path.write_bytes(content)
        with pytest.raises(UserError, match=re.escape(str(path))):
            read_nfv1(path)


def test_a_folder_that_lacks_a_weight_is_not_filled_with_random_ones(folder, tmp_path, tokenizer):
    (tmp_path / "config.json").write_bytes((folder / "saved/config.json").read_bytes())
    weights = load_file(folder / "saved/model.safetensors")
    del weights["model.gate.kernel"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"gate\.kernel is missing"):
        neuroflow.load_model(neuroflow.open_source(TextModelConfig(path=str(tmp_path))), tokenizer)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_told_by_its_content(folder, tmp_path, encoding):
    architecture, settings = tmp_path / "settings.yaml", tmp_path / "config.json"
    architecture.write_text(json.dumps({"hidden_dim": 48, "lm_use_rope": False}, indent=2), encoding=encoding)
    settings.write_text(json.dumps({"model": {"memory_slots": 5, "bridge": False}}, indent="\t"), encoding=encoding)
    sizes = parse("--config", architecture, "--config", settings).model.sizes()
    assert sizes.items() >= {"hidden_size": 48, "num_hidden_layers": 4, "memory_slots": 5}.items()
    assert sizes["rope"] is sizes["bridge"] is sizes["residuals"] is False
    assert parse("--config", architecture, "--model.residuals", "on").model.sizes()["residuals"] is True
    assert parse("--config", folder / "llama.json").model.path == str(folder / "llama.json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--init-weights zeros", "cannot learn"),
        ("--init-weights kaiming --model.path saved", "no effect on saved"),
        ("--replay-buffer 50", "no effect without --loader.replay-ratio"),
        ("--grad-acum 2", "Did you mean --grad-accum?"),
        ("--loader.curriculum", "no effect with one --data.path"),
        ("--parallelism.context-parallel-degree 2", "whole samples"),
        ("--model.hidden-size 36", "an even size"),
        ("--model.hidden-size 65536 --model.num-hidden-layers 100", "weights alone take"),
        ("--model.vocab-size 100 --tokenizer tokenizer", "has 260 tokens"),
        ("--model.path saved --model.residuals off", "has residuals True"),
        ("--model.path saved --lora.enabled --lora.target-modules lm_head", "also the embedding"),
        ("--model.path llama.json --model.gate-window 4", "is not one"),
        ("--model.path llama.json --model.converters rope", "for Qwen2"),
        ("--model.path theirs.nfv1", "holds no tokenizer"),
        ("--model.path model_final.nfv1", "never trains"),
        ("--model.path lacking.nfv1 --tokenizer tokenizer", "lacks ln.bias"),
        ("--model.path empty.nfv1", "it is empty"),
        ("--model.path ./nowhere", "does not exist"),
        ("--model.path tokenizer", "no config.json"),
        ("--model.path stopped", "exports one when it ends"),
        ("--model.path stopped/checkpoint-2", "exports one when it ends"),
        ("--config t5.json", "not a causal language model"),
        ("--config custom.json", "never run"),
        ("--config wide.json", "wide.json: hidden_dim must be a whole number"),
        ("--config llama.json --model.path saved", "no effect with --model.path"),
        ("--lora.enabled", "random weights"),
        ("--output .", "this run would replace"),
        ("--output saved --model.path saved", "would overwrite"),
    ],
)
def test_mistakes(folder, monkeypatch, flags, message):
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match=re.escape(message)):
        neuroflow.check_inputs(parse(*flags.split()))
