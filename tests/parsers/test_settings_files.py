"""Settings in every form: what other writers wrote comes back, and no bytes cause a crash."""

import contextlib
import functools
import json
import random
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.models.cosyvoice3.importers.test_mindspeed import SMALL, leaves
from tests.parsers.damage import MARKS, YAML, assert_read_or_refused, quick
from tests.ranks import ROOT
from tunebook.commands import launch
from tunebook.config.engine import choose_engine
from tunebook.config.launch_files import LaunchSettings
from tunebook.config.parse import dump_config, with_document
from tunebook.config.values import override, to_mapping
from tunebook.config.yaml_io import dump_document, read_document
from tunebook.errors import UserError
from tunebook.models import cosyvoice3, neuroflow
from tunebook.models.cosyvoice3.export.writer import settings_text
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.hyperyaml import read_entry
from tunebook.models.cosyvoice3.modeling.loading import empty_model, flow_config

MODEL = ROOT / "src/tunebook/models/cosyvoice3/demo_files/model"
PIECES = MARKS + YAML

awkward = st.lists(st.sampled_from([*MARKS, "/*", "*/", "1e5", "no", "a", "🙂", "\x7f", "\ufffe", "x" * 80]))
texts = awkward.map("".join).filter(lambda text: "\0" not in text)
values = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
documents = st.dictionaries(st.text("ab_.", min_size=1), values | st.lists(values, max_size=2), min_size=1, max_size=3)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@quick
@given(documents)
def test_what_json_wrote_comes_back(tmp_path_factory, indent, document):
    (path := tmp_path_factory.mktemp("json") / "a.json").write_text(json.dumps({"a": document}, indent=indent))
    assert read_document(path) == {"a": document}


@quick
@given(documents)
def test_what_we_write_comes_back_here_and_in_stock_yaml(tmp_path_factory, document):
    (path := tmp_path_factory.mktemp("yaml") / "a.yaml").write_text(text := dump_document(document), "utf-8")
    assert read_document(path) == yaml.safe_load(text) == document


def settled(package, path):
    """As `parse_config` goes about it, less the flags, which take far longer."""
    document = read_document(path)
    imported = package.import_config(document, path.name)
    config = with_document(package.PRESETS["demo"](), imported.values if imported else document, path.name)
    (config := imported.settle(config) if imported else config).check()
    return leaves(yaml.safe_load(dump_config(config).encode()))


def written(data):
    """Each dotted key with its text, by stock YAML with no types. Empty if only our reader takes these bytes."""
    try:
        document = yaml.load(data, yaml.BaseLoader)
    except yaml.YAMLError:
        return {}
    return {key.strip().lower().replace("-", "_"): value for key, value in leaves(document).items()}


def means(text, value):
    """Tell whether a person would read `text` as this value."""
    if isinstance(value, list):
        items = text if isinstance(text, list) else [] if text in ("", "~", "null") else [text]
        return len(items) == len(value) and all(map(means, items, value))
    words = {None: "~ null none", True: "1 y yes t true on", False: "0 n no f false off"}
    value = value == "on" if value in ("on", "off") and text != value else value
    if value is None or isinstance(value, bool):
        return (text.strip().lower() or "none") in words[value].split()
    return text == value if isinstance(value, str) else float(text) == value


def arrives(settings):
    """Make a check that each key of `settings` that is still in the file gave its setting the value written."""

    def verify(found, data):
        for key, text in written(data).items():
            assert key not in settings or means(text, found[settings[key]]), (key, text, found[settings[key]])

    return verify


OURS = """format: 1
data: {path: [a, "b c"], weights: [1, 2.5]}
training:
  steps: 9
  output_dir: out/é
  micro_batch_size: auto
optimizer.betas: [0.9, 0.99]
lora: {enabled: yes, rank: 4}
"""
ARCHITECTURE = '{"vocab_size": 300, "hidden_dim": 16,\n "lm_use_rope": false, "lm_pooling": "mean"}'


ARCHITECTURE_KEYS = {
    "vocab_size": "model.vocab_size",
    "hidden_dim": "model.hidden_size",
    "lm_use_rope": "model.rope",
    "lm_pooling": "model.pooling",
}
MINDSPEED_KEYS = {
    "training.train_iters": "training.steps",
    "training.lr": "optimizer.lr",
    "data.dataset_param.processor.batch.batch_size": "training.micro_batch_size",
    "data.dataloader_param.num_workers": "loader.num_workers",
    "model.model_name_or_path": "model.path",
}


@pytest.mark.parametrize(
    ("package", "text", "keys"),
    [(cosyvoice3, OURS, {key: key for key in written(OURS)}), (neuroflow, ARCHITECTURE, ARCHITECTURE_KEYS)],
    ids=["ours", "model"],
)
def test_any_bytes_as_settings(tmp_path, package, text, keys):
    read = functools.partial(settled, package, tmp_path / "a")
    assert_read_or_refused(read, tmp_path, {"a": text}, PIECES, verify=arrives(keys))


def test_any_bytes_as_mindspeeds_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)  # a damaged path may look like a name there
    monkeypatch.chdir(tmp_path)
    (shutil.copytree(MODEL, tmp_path / "MODEL") / "llm.pt").touch()
    read = functools.partial(settled, cosyvoice3, tmp_path / "a")
    assert_read_or_refused(read, tmp_path, {"a": SMALL}, PIECES, 150, verify=arrives(MINDSPEED_KEYS))


ODD = [None, True, 0, -1, 3, 0.5, 10**30, 1e308, float("nan"), "", "auto", "7", "é", [], [0], [2, 1], ["a"], {"a": 1}]


@pytest.mark.parametrize("package", [cosyvoice3, neuroflow])
def test_any_value_of_any_setting_is_refused_or_reads_back(package):
    start, rng = package.PRESETS["demo"](), random.Random(0)
    for key in leaves(to_mapping(start)):
        for value in rng.sample(ODD, 4):
            try:
                (config := override(start, {key: value}, "a")).check()
            except UserError:
                continue
            assert override(start, json.loads(json.dumps(to_mapping(config))), "b") == config, (key, value)


def test_any_bytes_as_a_deepspeed_json(tmp_path):
    config = override(cosyvoice3.PRESETS["demo"](), {"deepspeed": str(tmp_path / "a.json")}, "test")
    files = {"a.json": (ROOT / "ds_configs/zero3_offload.json").read_bytes()}

    def read():
        (settings := LaunchSettings(config, 2).config).check()
        return leaves(json.loads(json.dumps(choose_engine(settings, 2, "bf16").deepspeed)))

    def verify(found, data):
        for key, value in leaves(json.loads(data)).items():
            if key in sound and "offload" not in key and value not in ("auto", None):
                assert json.dumps(found[key]) == json.dumps(value) or float(found[key]) == float(value), key

    sound = leaves(json.loads(files["a.json"]))
    assert_read_or_refused(read, tmp_path, files, PIECES, 200, verify=verify)


def test_any_bytes_as_an_accelerate_file(tmp_path):
    files = {"a": (ROOT / "accelerate_configs/multi_gpu.yaml").read_bytes()}

    def verify(_, data):
        counts = {"num_machines": 1, "num_processes": 1} | written(data)
        machines, processes = float(counts["num_machines"]), float(counts["num_processes"])
        assert processes >= machines >= 1 and not processes % machines

    read = functools.partial(launch._check_topology, {"config_file": tmp_path / "a"})
    assert_read_or_refused(read, tmp_path, files, PIECES, verify=verify)


terms = st.sampled_from(["<a>", "<b>", "<c[d]>", "2", "0.5"])
sums = st.recursive(
    terms, lambda inner: st.tuples(inner, st.sampled_from([*"+-*/%", "//"]), inner).map(lambda x: f"({' '.join(x)})")
)


@quick
@given(sums, st.integers(-99, 99), st.floats(0.001, 9))
def test_references_work_out_as_in_python(tmp_path_factory, expression, a, d):
    path = tmp_path_factory.mktemp("hyper") / "a.yaml"
    path.write_text(f"x: !new:X\n  y: !ref {expression}\na: {a}\nb: !ref <a> / 4\nc: {{d: {d}}}\n")
    try:
        expected = eval(expression.replace("<", "").replace(">", ""), {"a": a, "b": a / 4, "c": {0: d}, "d": 0})
    except ZeroDivisionError:
        expected = None
    with pytest.raises(UserError, match="worked out") if expected is None else contextlib.nullcontext():
        assert read_entry(path, "x") == {"y": expected}


def test_any_bytes_as_a_models_yaml(tmp_path):
    config = override(cosyvoice3.PRESETS["demo"](), {"sampling.top_k": 9}, "test")

    def read():
        folder = ModelFolder(tmp_path, tmp_path / "llm.pt")
        flow_config(folder)
        exported = written(settings_text(folder, config))
        return {"llm.speech_token_size": folder.speech_token_size, "llm.mix_ratio": list(folder.mix_ratio)}, exported

    def verify(result, data):
        found, exported = result
        arrives({key: key for key in found})(found, data)
        if stated := written(data):
            assert exported == stated | {"llm.sampling.top_k": "9"}

    files, references = {"cosyvoice3.yaml": (MODEL / "cosyvoice3.yaml").read_bytes()}, ["!ref <llm>", "!ref ", "!x "]
    assert_read_or_refused(read, tmp_path, files, PIECES + references * 5, 150, verify=verify)


def test_any_bytes_as_a_backbones_config(tmp_path):
    shutil.copy(MODEL / "cosyvoice3.yaml", tmp_path)
    folder, name = ModelFolder(tmp_path, tmp_path / "llm.pt"), "CosyVoice-BlankEN/config.json"
    files = {name: (MODEL / name).read_bytes()}

    def verify(model, data):
        stated = json.loads(data)
        shapes = [tuple(weight.shape) for key, weight in model.named_parameters() if key.endswith("up_proj.weight")]
        assert shapes == [(stated["intermediate_size"], stated["hidden_size"])] * stated["num_hidden_layers"]

    assert_read_or_refused(lambda: empty_model(folder), tmp_path, files, PIECES, 100, verify=verify)
