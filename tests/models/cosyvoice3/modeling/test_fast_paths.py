"""Each way of skipping or splitting work against the model that does it all at once."""

import copy
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ranks import assert_same_run, assert_same_tensors, refusal, train, zero
from tunebook.config.parse import parse_config
from tunebook.config.sections import LoraConfig
from tunebook.data.packing import pack
from tunebook.device import fused
from tunebook.device.compiled_layer import compile_layers
from tunebook.device.converters import PORTABLE, convert
from tunebook.device.memory import move_to_file
from tunebook.models.cosyvoice3 import PRESETS
from tunebook.models.cosyvoice3.modeling import parallelize
from tunebook.models.cosyvoice3.modeling.lm import CosyVoice3LM, CosyVoice3LMConfig
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.training.chunked_forward import joins_micro_batches, split_into_chunks
from tunebook.training.lora import add_lora
from tunebook.training.subset_embedding import SubsetEmbedding

TABLE = "model.embed_tokens.weight"
# So few ids that samples share instructions, words and targets, and some are equal or the start of another.
ids = st.lists(st.integers(0, 1), max_size=4)
rows = st.lists(st.tuples(ids, ids, ids, st.booleans()), min_size=1, max_size=6)


def lm():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    return CosyVoice3LM(
        CosyVoice3LMConfig(vocab_size=9, speech_token_size=5, num_hidden_layers=2, initializer_range=0.3, **sizes)
    )


def fast_lm():
    model = lm()
    convert(model, list(PORTABLE))
    model.shares_prefixes, model.pass_tokens = True, 20
    model.model.embed_tokens = SubsetEmbedding(model.model.embed_tokens, np.array([1, 0, 1]))
    return model


def packed(row):
    return pack([Layout(5, (1, 2)).build(*sample) for sample in row])


@settings(derandomize=True, max_examples=25, deadline=None)
@given(rows)
def test_logits_and_gradients_equal_the_plain_path(row):
    def results(model):
        outputs = [model(**x, num_items_in_batch=7, with_logits=True) for x in split_into_chunks(model, packed(row))]
        sum(output.loss for output in outputs).backward()
        return {name: p.grad for name, p in model.named_parameters()} | {"": torch.cat([x.logits for x in outputs])}

    model = fast_lm()
    found, expected = results(model), results(lm())
    found[TABLE] = model.model.embed_tokens.widen(found[TABLE], is_weight=False)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(rows)
def test_each_distinct_start_is_computed_once(row):
    samples = [Layout(5, (1, 2)).build(*sample) for sample in row]
    sequences = [tuple(zip(sample["input_ids"], sample["is_speech"], strict=True)) for sample in samples]
    assert pack(samples)["segments"].computed == len({x[: n + 1] for x in sequences for n in range(len(x))})


def test_the_layers_see_only_those_positions_and_the_host_reads_no_value():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags} or (
                operator is torch.ops.aten.index.Tensor and all(x is None or x.dtype != torch.bool for x in args[1])
            ), operator
            return operator(*args, **kwargs or {})

    model, inputs, seen = fast_lm(), packed([([1, 1], [0], [3], False), ([1, 1], [1], [3], False)]), []
    model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: seen.append(output.shape[1]))
    with Watch():
        output = model(**inputs, num_items_in_batch=4)
        output.loss.backward()
    assert (seen, output.logits) == ([12 - 3], None)
    with pytest.raises(AssertionError), Watch():
        output.loss.item()


def test_a_narrowed_table_looks_up_every_id_and_never_trains_the_padding_row():
    table, everything = torch.nn.Embedding(9, 4, padding_idx=2), torch.arange(9)
    narrowed = SubsetEmbedding(table, np.array([7, 2, 4]))
    assert narrowed.weight.shape == (2, 4)
    assert narrowed(everything).equal(table(everything))


def test_a_large_table_moves_to_a_file_with_its_values():
    table = torch.nn.Parameter(torch.arange(2.0**24).view(-1, 64), requires_grad=False)
    move_to_file(table)
    mapping = next(x for x in Path("/proc/self/maps").read_text().splitlines() if x.startswith(f"{table.data_ptr():x}"))
    assert mapping.endswith("(deleted)")
    assert (table[2:4, 0].tolist(), table[-1, -1].item()) == ([128, 192], 2**24 - 1)
    assert mapping.split()[1] == "rw-p"  # private


def test_the_table_stays_in_memory_if_the_disk_is_full(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "w+b"))
    table = torch.ones(2**18, 64)
    address = table.data_ptr()
    move_to_file(table)
    assert table.data_ptr() == address and table.all()


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "graphs"), [(False, 2), (True, 4)])  # with LoRA the first input needs no gradient
def test_compiled_layers_equal_the_plain_ones_and_serve_every_row(lora, graphs):
    """Through all of torch.compile but its code generator, which needs a compiler and a minute."""

    def results(model, row):
        model.zero_grad()
        wide = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: wide.append(x) or x, lambda x: x):
            output = model(**packed(row))
        output.loss.backward()
        wide = {
            x.data_ptr() for x in wide if x.shape[-1:] == (24,) and x.numel() == 24 * packed(row)["segments"].computed
        }
        return len(wide), [output.logits, *(p.grad for p in model.parameters() if p.requires_grad)]

    plain = add_lora(lm(), LoraConfig(enabled=lora, rank=2))
    for name, parameter in plain.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model, backend = copy.deepcopy(plain), CompileCounterWithBackend("aot_eager_decomp_partition")
    compile_layers(model, backend)
    (model.get_base_model() if lora else model).shares_prefixes = True
    rng = np.random.default_rng(0)
    for lengths in [30], [3, 9, 1], [50] * 7, [0]:  # the first and the last share nothing
        row = [([1, 1], rng.integers(9, size=3), rng.integers(5, size=n), False) for n in lengths]
        (wide, found), (_, expected) = results(model, row), results(plain, row)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
        assert (backend.frame_count, wide) == (graphs, 2 * 2)
    torch.compiler.reset()


def test_micro_batches_are_joined_by_default_on_an_accelerator_alone():
    def joins(device, *flags):
        config = parse_config(PRESETS, list(flags))
        return joins_micro_batches(config.model.pass_tokens, config, torch.device(device))

    assert joins("cuda") and joins("cuda", "--model.train-module", "flow") and not joins("cpu")
    assert not joins("cuda", "--model.pass-tokens", "0", "--model.train-module", "flow")
    assert not joins("cuda", "--training.deterministic") and not joins("cuda", "--loss.mean-of-means")


# Much of the key bias's gradient is only rounding, which Adam's default epsilon would magnify.
SHORT = ["--optimizer.eps", 1e-5, "--training.steps", 3, "--training.micro-batch-size", 4, "--training.report-to"]
PLAIN = ["--model.no-skip-work", "--model.pass-tokens", 0, "--model.converters"]
PASSES = ["--model.pass-tokens", 60]


def print_passes():
    def note(module, _inputs):
        if isinstance(module, CosyVoice3LM) and module.training:
            print(f"pass with {len(module.model.embed_tokens.weight)} rows", flush=True)

    torch.nn.modules.module.register_module_forward_pre_hook(note)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain") / "out", *SHORT, *PLAIN, before=print_passes)


@pytest.mark.launch
@pytest.mark.parametrize(("ranks", "engine"), [(1, []), (1, zero(2)), (2, []), (2, zero(1))], ids=str)
def test_a_run_and_its_whole_checkpoint_equal_the_plain_ones(tmp_path, plain, ranks, engine):
    flags = [*SHORT, *PASSES, *engine, "--training.micro-batch-size", 4 // ranks]
    result = train(tmp_path / "out", *flags, ranks=ranks, before=print_passes)
    assert_same_run(result, plain)
    for moment in "optimizer.exp_avg", "optimizer.exp_avg_sq":
        assert_same_tensors(result.tensors(moment), plain.tensors(moment), 1e-3)
    for name in "accuracy", "eval_loss":
        assert result.metric(name) == pytest.approx(plain.metric(name), rel=1e-4)
    whole = f"pass with {len(plain.tensors()[TABLE])} rows"
    assert (plain.output.count(whole), result.output.count(whole)) == (3, 0)
    assert result.output.count("pass with") > 3 * ranks


def as_on_cuda():
    print_passes()
    fused.compile_error = lambda _device: None
    parallelize.compile_layers = functools.partial(compile_layers, backend="aot_eager")
    parallelize.joins_micro_batches = lambda *_: True
    torch._dynamo.config.recompile_limit = 2  # one graph to train with, and one to validate
    torch._dynamo.config.fail_on_recompile_limit_hit = True


@pytest.mark.launch
@pytest.mark.parametrize(
    "engine",
    [zero(2), ["--parallelism.data-parallel-shard-degree", -1, "--training.recompute"]],
    ids=["zero2", "fsdp2"],
)
def test_joined_passes_through_compiled_layers_equal_the_plain_run(tmp_path, plain, engine):
    flags = ["--training.micro-batch-size", 1, "--training.gradient-accumulation-steps", 2, "--model.compile", "on"]
    result = train(tmp_path / "out", *SHORT, *flags, *engine, ranks=2, before=as_on_cuda)
    assert_same_run(result, plain)
    assert result.metric("eval_loss") == pytest.approx(plain.metric("eval_loss"), rel=1e-4)
    assert "The layers are compiled" in result.output and "2 micro-batches run as 1 pass," in result.output
    assert result.output.partition("run as 1 pass")[2].count("pass with") == 3 * 2


@pytest.mark.launch
def test_weight_decay_reaches_unused_rows_and_a_resume_without_it_keeps_them(tmp_path, plain):
    train(tmp_path / "out", *SHORT, "--training.steps", 2, "--optimizer.weight-decay", 10)
    result = train(tmp_path / "out", *SHORT)
    unused = ~plain.tensors("optimizer.exp_avg_sq")[TABLE].any(1)
    assert 0 < unused.sum() < len(unused)
    torch.testing.assert_close(result.tensors()[TABLE][unused], plain.tensors()[TABLE][unused] * (1 - 2e-3 * 10) ** 2)


@pytest.mark.launch
def test_passes_are_refused_where_ranks_keep_in_step(tmp_path):
    assert "--training.token-budget" in refusal(tmp_path / "out", *PASSES, *zero(3), ranks=2)
