"""A run's export, from each layout, as stock transformers and peft open it."""

import functools
import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import ranks
from tests.models.deepseek_v3.published import saved
from tests.models.deepseek_v3.published.saved import MTP, logits, read_all
from tests.ranks import ROOT, assert_same_tensors, zero
from tunebook import cli
from tunebook.errors import UserError
from tunebook.models.deepseek_v3 import export_command
from tunebook.models.deepseek_v3.loading import ROUTING

pytestmark = pytest.mark.launch
train = functools.partial(ranks.train, script=ROOT / "recipes/deepseek_v3/train.py")

SHORT = ["--preset", "demo", "--training.steps", 2, "--training.report-to", "--data.validation-fraction", 0]
SHORT += ["--data.max-seq-len", 32, "--optimizer.name", "sgd", "--optimizer.lr", 0.3]
SPLIT = [*zero(3), "--parallelism.expert-parallel-degree", 2, "--training.micro-batch-size", 3]


@pytest.fixture(scope="module")
def single(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("single") / "out", *SHORT, "--model.path", base)


def exported(result):
    return AutoModelForCausalLM.from_pretrained(result.folder / "export")


def test_an_export_is_the_checkpoint_in_the_published_layout(single, base):
    stock, trained, folder = saved.stock_model(), single.tensors(), single.folder / "export"
    before = logits(stock)
    assert not stock.load_state_dict(trained, strict=False).missing_keys
    assert torch.equal(logits(exported(single)), logits(stock))
    assert (logits(stock) - before).norm() > 0.01 * before.norm()

    tensors = read_all(folder)
    assert tensors.keys() == read_all(base).keys()
    assert torch.equal(tensors[f"{MTP}shared_head.norm.weight"], trained["mtp.0.post_norm.weight"])
    assert torch.equal(tensors[f"{MTP}shared_head.head.weight"], trained["lm_head.weight"])
    assert AutoTokenizer.from_pretrained(folder).encode("some") == AutoTokenizer.from_pretrained(base).encode("some")
    config, mark = (json.loads((folder / name).read_text()) for name in ("config.json", "tunebook.json"))
    assert config == json.loads((base / "config.json").read_text()) | ROUTING
    assert config["use_cache"] and config["num_nextn_predict_layers"] == 1
    assert (mark["format"], mark["step"], mark["base_model"]) == (1, 2, base.name)


def test_split_experts_under_zero3_export_the_same_logits(single, base, tmp_path):
    result = train(tmp_path / "out", *SHORT, "--model.path", base, *SPLIT, ranks=2)
    torch.testing.assert_close(logits(exported(result)), logits(exported(single)), rtol=1e-4, atol=1e-4)
    assert_same_tensors(read_all(result.folder / "export"), read_all(single.folder / "export"))


def test_the_command_needs_only_the_runs_folder(single, tmp_path):
    run = shutil.copytree(single.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("export"))
    cli.main(["deepseek_v3", "export", "--checkpoint", str(run)])
    files = [{f.name: f.read_bytes() for f in (x / "export").iterdir()} for x in (run, single.folder)]
    assert {name for name in files[1] if files[0].get(name) != files[1][name]} == {"tunebook.json"}

    export_command.main(
        ["--checkpoint", str(run / "checkpoint-2"), "--output", str(tmp_path / "half"), "--dtype", "bf16"]
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    assert_same_tensors(read_all(tmp_path / "half"), read_all(run / "export"), 4e-3)

    with pytest.raises(UserError, match="has no effect"):
        export_command.main(["--checkpoint", str(run), "--model.path", "other"])
    saved.change_config(run / "architecture", n_routed_experts=4)
    with pytest.raises(UserError, match="is it of another run"):
        export_command.main(["--checkpoint", str(run)])
    shutil.rmtree(run / "architecture")
    with pytest.raises(UserError, match=r"architecture/.* is missing"):
        export_command.main(["--checkpoint", str(run)])


def test_lora_on_an_fp8_model_is_merged_and_passes_the_untrained_layer_on(base, tmp_path):
    fp8, plain = tmp_path / "fp8", tmp_path / "plain"
    export_command.main(["--model.path", str(base), "--output", str(fp8), "--dtype", "fp8", "--partial-blocks"])
    export_command.main(["--model.path", str(fp8), "--output", str(plain)])
    flags = ["--lora.enabled", "--lora.target-modules", "all-linear", "lm_head", "--training.num-mtp-modules", 0]
    result = train(tmp_path / "out", *SHORT, "--model.path", fp8, *flags, *SPLIT, ranks=2)
    assert "1 multi-token layer(s) are the base model's" in result.output

    merged, stock = logits(exported(result)), AutoModelForCausalLM.from_pretrained(plain)
    assert (merged - logits(stock)).norm() > 0.01 * merged.norm()
    adapted = peft.PeftModel.from_pretrained(stock, result.folder / "adapter")
    torch.testing.assert_close(logits(adapted), merged, rtol=1e-4, atol=1e-4)
    before, after = read_all(plain), read_all(result.folder / "export")
    assert {key for key in before if MTP in key and not torch.equal(before[key], after[key])} == {
        f"{MTP}shared_head.head.weight"
    }

    again = ["--checkpoint", str(result.folder), "--output", str(tmp_path / "again")]
    moved = fp8.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="If it has moved"):
        export_command.main(again)
    with pytest.raises(UserError, match="is not the model that"):
        export_command.main([*again, "--model.path", str(base)])
    export_command.main([*again, "--model.path", str(moved)])
    assert_same_tensors(read_all(tmp_path / "again"), after, 0)
    adapter = json.loads((tmp_path / "again-adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["auto_mapping"]) == ("moved", None)
