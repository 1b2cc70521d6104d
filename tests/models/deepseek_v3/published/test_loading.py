"""The published layout, read and written, against transformers and against the format's own definition."""

import fnmatch
import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config
from transformers.modeling_layers import MtpModel

from tests.models.deepseek_v3.published import saved
from tests.models.deepseek_v3.published.saved import INDEX, MTP, change_config, logits, read_all, write_all
from tests.ranks import assert_same_tensors
from tunebook.errors import UserError
from tunebook.models.deepseek_v3 import export, export_command, loading
from tunebook.models.deepseek_v3 import state_dict_adapter as adapter
from tunebook.models.deepseek_v3.model import BIAS, new_model

EXPERT = "model.layers.1.mlp.experts.6.up_proj.weight"
WHOLE_BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 128, "n_routed_experts": 2}
WHOLE_BLOCKS |= {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64}
WHOLE_BLOCKS |= {"v_head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.02}
"""But for kv_a_proj_with_mqa, as in the published model."""


def load(name, depth=1, experts=None):
    config = loading.open_pretrained(str(name))
    config.num_mtp_layers = depth
    model = new_model(config, 0, experts)
    fingerprint = loading.load_weights(model, str(name), experts)
    return model.state_dict(), fingerprint


def convert(source, output, *flags):
    export_command.main(["--model.path", str(source), "--output", str(output), *map(str, flags)])
    return output


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("changes", [{}, {"q_lora_rank": None, "tie_word_embeddings": True, "attention_bias": True}])
def test_what_transformers_saves_loads_and_comes_back(tmp_path, changes, stacked):
    stock = saved.stock_model(**changes)
    stock.save_pretrained(tmp_path / "in", save_original_format=not stacked)
    assert (EXPERT in read_all(tmp_path / "in")) != stacked
    assert loading.SavedModel(str(tmp_path / "in")).mtp_layers == 0 < stock.config.num_mtp_layers
    assert_same_tensors(load(tmp_path / "in", depth=0)[0], stock.state_dict(), 0)
    again = AutoModelForCausalLM.from_pretrained(convert(tmp_path / "in", tmp_path / "out"))
    assert torch.equal(logits(again), logits(stock))


def test_the_multi_token_layer_is_read_as_transformers_reads_it(base):
    stock = AutoModelForCausalLM.from_pretrained(base)
    stock._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # it knows only the published layer 61
    drafter = MtpModel.from_pretrained(stock).layers.state_dict()
    assert_same_tensors(load(base)[0], stock.state_dict() | {f"mtp.{key}": x for key, x in drafter.items()}, 0)


def test_layers_that_the_files_lack_keep_their_new_values(base):
    weights, new = load(base, depth=2)[0], new_model(saved.sizes(num_mtp_layers=2), 0).state_dict()
    assert {name[:5] for name in new if torch.equal(weights[name], new[name])} == {"mtp.1"}


def test_a_round_trip_keeps_every_key_and_bit(base, tmp_path):
    output = convert(base, tmp_path / "out", "--shard-gb", 2e-4)
    assert_same_tensors(read_all(output), read_all(base), 0)
    index, files = json.loads((output / INDEX).read_text()), sorted(output.glob("*.safetensors"))
    assert len(files) > 4 and files[0].name == f"model-00001-of-{len(files):05}.safetensors"
    assert max(file.stat().st_size for file in files) < 2.1e5
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in read_all(base).values())
    assert load(output)[1] == load(base)[1]
    assert AutoTokenizer.from_pretrained(output).encode("some") == AutoTokenizer.from_pretrained(base).encode("some")


def test_the_full_size_has_each_tensor_once_and_scales_for_each_projection():
    parts = adapter.layout(DeepseekV3Config())
    projections = 62 * 5 + 3 * 3 + 59 * 257 * 3  # attention, dense layers, and experts with the shared one
    others = 3 + 62 * 4 + 59 * 2 + 6  # the two ends, norms, routers, and the multi-token layer's own
    assert sum(part.is_projection for part in parts) == projections
    assert len({part.key for part in parts}) == len(parts) == projections + others
    shapes = {part.key: part.shape for part in parts}
    assert adapter.scale_shape(shapes["model.layers.61.self_attn.kv_a_proj_with_mqa.weight"]) == (5, 56)


def test_a_rank_reads_only_its_own_experts(base, monkeypatch):
    whole, fingerprint = load(base)
    read, keys = adapter.from_published, []
    monkeypatch.setattr(adapter, "from_published", lambda part, *rest: keys.append(part.key) or read(part, *rest))
    held, same = load(base, experts=range(2, 4))
    assert_same_tensors(held, {name: x[2:4] if x.ndim == 3 else x for name, x in whole.items()}, 0)
    assert {key.split(".")[5] for key in keys if ".experts." in key} == {"2", "3"}
    assert same == fingerprint


@pytest.mark.parametrize(("budget", "row"), [(loading.HASHED_EXPERT_VALUES, -1), (100, 0)])
def test_the_fingerprint_sees_a_change_in_another_ranks_expert(folder, monkeypatch, budget, row):
    monkeypatch.setattr(loading, "HASHED_EXPERT_VALUES", budget)
    before, tensors = load(folder, experts=range(4))[1], read_all(folder)
    tensors[EXPERT][row, -1] += 1
    write_all(folder, tensors)
    assert load(folder, experts=range(4))[1] != before


@settings(derandomize=True, max_examples=40, deadline=None)
@given(*[st.integers(1, 20)] * 2, *[st.integers(1, 8)] * 2, st.sampled_from([0, 1e-30, 1, 1e30]))
def test_fp8_blocks_of_any_shape(rows, columns, height, width, size):
    torch.manual_seed(0)
    matrix, block = torch.randn(rows, columns) * torch.logspace(-3, 3, columns) * size, (height, width)
    kept = matrix.clone()
    values, scales = adapter.quantize(matrix, block)
    assert torch.equal(matrix, kept) and values.dtype == torch.float8_e4m3fn and scales.dtype == torch.float32
    assert scales.shape == adapter.scale_shape(matrix.shape, block)
    back = adapter.dequantize(values, scales, block)
    assert torch.equal(back, scaled := saved.scaled_by_blocks(values, scales, block))
    # Three bits of mantissa, down to the smallest step; and each block uses the whole range.
    step = saved.scaled_by_blocks(torch.ones_like(matrix), scales, block) / 2**9
    assert ((scaled - matrix).abs() <= torch.maximum(matrix.abs() / 16, step / 2) * 1.001).all()
    tops = {float(tile.abs().max()) for band in values.float().split(height) for tile in band.split(width, 1)}
    assert tops == {448 if size else 0}
    assert torch.equal(adapter.quantize(back, block)[0].float(), values.float())


def test_fp8_files_with_partial_blocks_load(folder, tmp_path):
    torch.manual_seed(0)
    tensors, block, plain = read_all(folder), [24, 40], {}
    for key in [key for key in tensors if "_proj" in key and "eh_proj" not in key]:
        values = (tensors[key] * 500).to(torch.float8_e4m3fn)
        scales = torch.rand([-(-size // side) for size, side in zip(values.shape, block, strict=True)]) / 100
        tensors |= {key: values, f"{key}_scale_inv": scales}
        plain[key] = saved.scaled_by_blocks(values, scales, block)
    expected = read_all(folder) | plain
    write_all(folder, tensors)
    change_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    change_config(folder, auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"})
    assert torch.equal(load(folder)[0]["model.layers.1.mlp.experts.gate_up_proj"][6, 32:], expected[EXPERT])
    assert_same_tensors(read_all(output := convert(folder, tmp_path / "out")), expected, 0)
    assert {"quantization_config", "auto_map"}.isdisjoint(json.loads((output / "config.json").read_text()))


def test_an_fp8_export_opens_in_transformers_with_the_weights_that_we_read(tmp_path, capsys):
    stock = saved.stock_model(**WHOLE_BLOCKS)
    output = convert(saved.save_published(tmp_path / "in", stock), tmp_path / "out", "--dtype", "fp8")
    assert "4 matrices of the kinds kv_a_proj_with_mqa" in capsys.readouterr().out
    tensors = read_all(output)
    types = {key: x.dtype for key, x in tensors.items()}
    assert types[f"{MTP}mlp.experts.1.up_proj.weight"] == types[f"{MTP}self_attn.o_proj.weight"] == adapter.FP8
    assert types[f"{MTP}eh_proj.weight"] == types[f"{MTP}mlp.gate.weight"] == types["lm_head.weight"] == torch.bfloat16
    assert types[f"{MTP}mlp.gate.{BIAS}"] == torch.float32
    theirs = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
    assert_same_tensors(theirs.state_dict(), load(output, depth=0)[0], 0)
    assert 0 < (logits(theirs) - logits(stock)).norm() < 0.1 * logits(stock).norm()

    published = read_all(convert(tmp_path / "in", tmp_path / "all", "--dtype", "fp8", "--partial-blocks"))
    assert "may misread" in capsys.readouterr().err
    key = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    back = saved.scaled_by_blocks(published[key], published[f"{key}_scale_inv"], (128, 128))
    assert_same_tensors({key: back}, {key: stock.state_dict()[key]}, 0.04)


def edited(change):
    def apply(folder):
        change(tensors := read_all(folder))
        write_all(folder, tensors)

    return apply


def first_file(folder):
    return min(folder.glob("*.safetensors"))


def no_weights(folder):
    (folder / INDEX).unlink()
    (folder / "pytorch_model.bin").touch()


def in_fp8(**more):
    return edited(lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(adapter.FP8)}, **more))


FAULTS = {
    "00001-of-000003.safetensors is missing": lambda folder: first_file(folder).unlink(),
    "damaged or cut short": lambda folder: (file := first_file(folder)).write_bytes(file.read_bytes()[:-9]),
    "git lfs pull": lambda folder: first_file(folder).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "Only safetensors": no_weights,
    "must be JSON with a weight_map": lambda folder: (folder / INDEX).write_text("[]"),
    "not a file beside it": lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": "../a.safetensors"}}'),
    f"{EXPERT} is missing": edited(lambda tensors: tensors.pop(EXPERT)),
    f"{MTP}enorm.weight is missing": edited(lambda tensors: tensors.pop(f"{MTP}enorm.weight")),
    "no place for score.weight": edited(lambda tensors: tensors.update({"score.weight": torch.ones(2)})),
    "no place for model.layers.2": lambda folder: change_config(folder, num_hidden_layers=2),
    r"shape \[260, 64\] in place of \[300, 64\]": lambda folder: change_config(folder, vocab_size=300),
    "not finite": edited(lambda tensors: tensors[EXPERT][3].fill_(torch.nan)),
    "as I8": edited(lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.int8)})),
    "scale_inv is missing": in_fp8(),
    r"scale_inv has the shape \[2, 2\]": in_fp8(**{f"{EXPERT}_scale_inv": torch.ones(2, 2)}),
    "quantised by awq": lambda folder: change_config(folder, quantization_config={"quant_method": "awq"}),
    "only read in blocks": lambda folder: change_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": None}
    ),
    "topk_method greedy": lambda folder: change_config(folder, topk_method="greedy"),
    "is a llama, not a deepseek_v3": lambda folder: change_config(folder, model_type="llama"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_in_the_files_is_named(folder, message):
    FAULTS[message](folder)
    with pytest.raises(UserError, match=message):
        load(folder)


def test_a_hub_model_is_checked_before_its_weights_are_fetched(folder, tmp_path, monkeypatch):
    for name in "modeling_deepseek.py", "other.safetensors", "LICENSE-MODEL":
        (folder / name).write_text("text")
    (cache := tmp_path / "cache").mkdir()

    def download(name, allow_patterns):
        assert name == "someone/model"
        for file in folder.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("tunebook.utils.hub.ask_hub", lambda _: (None, None))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(
        "tunebook.training.pretrained.cached_file", lambda name, file: f"{download(name, [file])}/{file}"
    )
    assert loading.open_pretrained("someone/model").hidden_size == 64
    assert loading.SavedModel("someone/model").mtp_layers == 1
    assert not list(cache.glob("*.safetensors"))
    assert load("someone/model")[1] == load(folder)[1]
    assert not list(cache.glob("*.py")) and not (cache / "other.safetensors").exists()
    assert (convert(folder, tmp_path / "out") / "LICENSE-MODEL").read_text() == "text"

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match="could not be downloaded"):
        load("someone/model")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--checkpoint is needed"),
        ("--checkpoint absent", "is not a folder"),
        ("--checkpoint model", "is not a checkpoint"),
        ("--checkpoint model --dtype bf16", "--output is needed"),
        ("--model.path model --output out --partial-blocks", "no effect without --dtype fp8"),
        ("--model.path model --output out --dtype fp8", "add --partial-blocks"),
        ("--model.path model --output model", "must not replace"),
        ("--model.path model --output taken", "taken is a file"),
        ("--model.path model/config.json --output out", "give a model's folder"),
    ],
)
def test_the_commands_mistakes_leave_nothing_behind(folder, monkeypatch, flags, message):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "taken").write_text("mine")
    before = sorted(folder.parent.rglob("*"))
    with pytest.raises(UserError, match=message):
        export_command.main(flags.split())
    assert sorted(folder.parent.rglob("*")) == before


def test_a_disk_without_room_is_found_before_writing(base, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="a smaller --dtype"):
        convert(base, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_export_holds_one_file_of_weights_at_a_time(tmp_path, monkeypatch):
    """From stacked experts, as a checkpoint has them."""
    config = saved.sizes(hidden_size=256, moe_intermediate_size=512, n_routed_experts=32, num_mtp_layers=0)
    config.save_pretrained(tmp_path / "in")
    write_all(
        tmp_path / "in", {k: torch.zeros(x.shape) for k, x in adapter.empty_model(config).state_dict().items()}, 1
    )
    process, save, used = psutil.Process(), export.save_file, []
    monkeypatch.setattr(export, "save_file", lambda *a: used.append(process.memory_info().rss) or save(*a))
    read = process.io_counters().read_chars
    convert(tmp_path / "in", tmp_path / "out", "--shard-gb", 0.005)
    assert len(used) > 20 and max(used) - used[0] < 20e6  # of 100 MB
    assert process.io_counters().read_chars - read < 200e6  # once for the fingerprint, and not for each expert


def test_help_imports_no_torch():
    code = "import sys, tunebook.models.deepseek_v3.export_command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
