"""torch_npu's fused operators on the CPU: its schemas, the limits that it documents, and plain arithmetic.

This checks our calls. Only `tunebook doctor` on an NPU checks the real kernels.
"""

import collections
import functools
import importlib.util
import itertools

import pytest
import torch

# As torch_npu 2.13.0 declares them, in csrc/aten/npu_native_functions_by_codegen.yaml.
SCHEMAS = [
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0) '
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) "
    "-> (Tensor, Tensor)",
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, "
    "int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, "
    "int? per_token_scale_dtype=None) -> Tensor[]",
]
CALLS = collections.Counter()

needs_double = pytest.mark.skipif(bool(importlib.util.find_spec("torch_npu")), reason="the real operators are here")


def check_types(*tensors):
    assert tensors[0].dtype in (torch.float16, torch.bfloat16, torch.float32), "unsupported dtype"
    assert len({tensor.dtype for tensor in tensors}) == 1, "mixed dtypes"


def npu_rms_norm(self, gamma, epsilon):
    check_types(self, gamma)
    assert 2 <= self.ndim <= 8, "2 to 8 dimensions"
    assert gamma.shape == self.shape[-1:], "gamma spans the last dimension"
    rstd = (self.float().square().mean(-1, keepdim=True) + epsilon) ** -0.5
    return (self * rstd * gamma).to(self.dtype), rstd


def npu_rotary_mul(self, r1, r2, rotary_mode, rotate):
    check_types(self, r1, r2)
    assert (rotary_mode, rotate) == ("half", None), "not modelled"
    assert self.ndim == r1.ndim == 4 and r1.shape == r2.shape, "4 dimensions"
    b, x, y, d = self.shape
    assert d % 2 == 0 and d < 896, "an even head size under 896"
    # The tables of the layouts BSND and BNSD, each with the N that it implies.
    heads = {(1, x, 1, d): y, (b, x, 1, d): y, (1, 1, y, d): x, (b, 1, y, d): x, (b, x, y, d): min(x, y)}
    assert tuple(r1.shape) in heads, "unsupported table shape"
    assert b < 1000 and heads[tuple(r1.shape)] < 1000, "under 1000 rows and heads"
    assert max(r1.abs().max(), r2.abs().max()) <= 1, "tables within 1"
    first, second = self.float().chunk(2, -1)
    return (r1 * self.float() + r2 * torch.cat([-second, first], -1)).to(self.dtype)


def npu_swiglu(self, dim):
    check_types(self)
    assert 1 <= self.ndim <= 8 and self.shape[dim] % 2 == 0, "two equal halves"
    a, b = self.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(self.dtype)


def npu_fusion_attention(query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode, **rest):
    check_types(query, key, value)
    assert rest["padding_mask"] is None, "padding_mask is unsupported"
    assert input_layout == "TND" and rest["keep_prob"] == 1 and rest["pse"] is None, "not modelled"
    assert query.ndim == 3 and key.shape == value.shape, "equal key and value shapes"
    assert head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0, "head_num counts up to 256 query heads"
    assert query.shape[2] == key.shape[2] <= 768, "a head size up to 768"
    assert 1 <= len(query) <= 2**20, "at most 1M positions"
    ends = rest["actual_seq_qlen"]
    assert ends == rest["actual_seq_kvlen"], "not modelled"
    assert ends and ends[0] > 0 and ends == sorted(ends) and ends[-1] == len(query), "cumulative ends, no leading 0"
    assert len(ends) <= 1024, "at most 1K sequences"
    if atten_mask is not None:  # without one, the real operator silently attends to everything
        assert sparse_mode in (2, 3), "not modelled"
        assert atten_mask.dtype in (torch.bool, torch.uint8) and atten_mask.shape == (2048, 2048), "a 2048 x 2048 mask"
        assert is_causal(atten_mask), "True above the diagonal"
    output = attend(query, key, value, [0, *ends], scale, causal=atten_mask is not None)
    return output, torch.empty(0), torch.empty(0), torch.empty(0), 0, 0, 0


def npu_moe_token_permute(tokens, indices, num_out_tokens, padded_mode):
    check_types(tokens)
    assert not padded_mode, "padded_mode is unsupported"
    assert not num_out_tokens, "not modelled"
    assert tokens.ndim == indices.ndim == 2 and len(tokens) == len(indices), "a row of choices for each token"
    assert indices.dtype in (torch.int32, torch.int64) and indices.min() >= 0, "whole indices from 0"
    assert indices.shape[1] <= 512 and indices.numel() < 2**24 - 1, "at most 512 choices"
    flat = indices.flatten().tolist()
    choices = torch.tensor(sorted(range(len(flat)), key=flat.__getitem__))
    return tokens[choices // indices.shape[1]], choices.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape):
    check_types(permuted_tokens, probs)  # a mix is allowed, but is reported to give NaN gradients
    assert not padded_mode and restore_shape is None, "padded_mode is unsupported"
    assert permuted_tokens.ndim == probs.ndim == 2 and probs.shape[1] <= 512, "at most 512 choices"
    assert sorted_indices.dtype == torch.int32, "int32 places"
    assert sorted(sorted_indices.tolist()) == [*range(probs.numel())] == [*range(len(permuted_tokens))], "each row once"
    rows = permuted_tokens.float()[sorted_indices].view(*probs.shape, -1)
    return torch.einsum("tk,tkd->td", probs.float(), rows).to(permuted_tokens.dtype)


@torch.no_grad()  # the real one has no backward pass either
def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type, **rest):
    """torch_npu's manual leaves group_type 2 out. Its shape function has it, and torchtitan-npu calls it this way."""
    assert len(x) == len(weight) == 1 and not any(rest.values()), "not modelled"
    (x,), (weight,) = x, weight
    check_types(x, weight)
    assert split_item in (2, 3), "one output"
    assert group_list.dtype == torch.int64 and group_list.ndim == 1 and len(group_list) <= 1024, "1024 int64 groups"
    assert group_list_type == 0 or len(group_list) > 1, "counts need two groups"
    bounds = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    assert bounds == sorted(bounds) and bounds[-1] == x.shape[{0: 0, 2: 1}[group_type]], "groups that cover the axis"
    assert x.ndim == 2 and x.shape[1] == weight.shape[-2], "equal inner sizes"
    for tensor in x, weight:
        assert tensor.is_contiguous() or tensor.mT.is_contiguous(), "not modelled"
        assert tensor.shape[-1 if tensor.is_contiguous() else -2] < 65536, "a last axis under 65536"
    groups, left, right = [slice(*pair) for pair in itertools.pairwise(bounds)], x.float(), weight.float()
    if group_type == 0:
        assert x.is_contiguous(), "x is not transposed"
        assert weight.ndim == 3 and len(weight) == len(groups), "a matrix for each group"
        return [torch.cat([left[group] @ right[number] for number, group in enumerate(groups)]).to(x.dtype)]
    assert x.T.is_contiguous() and weight.is_contiguous() and weight.ndim == 2, "only x is transposed"
    # Nothing says that an empty group's product is written at all.
    products = [left[:, group] @ right[group] + (0 if group.stop > group.start else torch.nan) for group in groups]
    return [torch.stack(products).to(x.dtype)]


@functools.lru_cache(maxsize=1)
def is_causal(mask):
    return torch.equal(mask.bool(), torch.arange(2048)[:, None] < torch.arange(2048))


def attend(query, key, value, bounds, scale, causal):
    """Attention by its formula, on [positions, heads, head size]."""
    q, k, v = (x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (query, key, value))
    outputs = []
    for start, end in itertools.pairwise(bounds):
        scores = torch.einsum("qhd,khd->hqk", q[start:end], k[start:end]) * scale
        if causal:
            scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[start:end]))
    return torch.cat(outputs).to(query.dtype)


def _dispatch(schema, *values, **named):
    """Fills in the schema's defaults, and finds the function at each call so that a test can put in a wrong one."""
    arguments = {argument.name: argument.default_value for argument in schema.arguments}
    arguments |= dict(zip(arguments, values, strict=False)) | named
    CALLS[schema.name] += 1
    with torch.autocast("cpu", enabled=False):
        return globals()[schema.name](**arguments)


@functools.cache
def declare():
    library = torch.library.Library("npu", "DEF")
    for text in SCHEMAS:
        kernel = functools.partial(_dispatch, torch._C.parse_schema(text))
        library.impl(library.define(text), kernel, "CompositeImplicitAutograd")
    return library


def install(monkeypatch=None):
    """From here on the converters take the CPU for an NPU."""
    declare()
    CALLS.clear()
    (monkeypatch or pytest.MonkeyPatch()).setattr("tunebook.device.converters.DEVICE_TYPE", "cpu")
