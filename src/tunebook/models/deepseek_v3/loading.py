"""Opening `--model.path`, and building its model. A saved one is read one tensor at a time."""

import copy
import functools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from tunebook.errors import UserError, first_line, nearest
from tunebook.models.deepseek_v3 import state_dict_adapter as adapter
from tunebook.models.deepseek_v3.config import FLAVOURS, DeepseekRecipeConfig
from tunebook.models.deepseek_v3.model import empty_model, new_model
from tunebook.models.deepseek_v3.state_dict_adapter import SCALE, Part
from tunebook.models.text_lm.source import TextModelSource, fingerprint_of_new, own_tokenizer
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.checkpoints import is_finite
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import held_experts
from tunebook.training.pretrained import open_config, quietly
from tunebook.utils.console import progress
from tunebook.utils.hub import check_not_lfs_pointers, fetching
from tunebook.utils.text_io import read_text

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
EXTRAS = "generation_config.json", "LICENSE*"
"""What an export takes over from its base model."""
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""Settings of the published config.json that transformers does not read: it always works this way."""
HASHED_EXPERT_VALUES = 1 << 30
_MAX_INDEX_BYTES = 256 << 20
_PLAIN_TYPES = "F64", "F32", "F16", "BF16"
_SIZES = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "n_shared_experts", "n_routed_experts"),
    *("n_group", "topk_group", "num_experts_per_tok"),
)


def open_source(settings: DeepseekRecipeConfig) -> TextModelSource:
    """Open `--model.path`. The config gets the run's number of multi-token layers, whatever the files hold."""
    name = settings.model.path
    if name in FLAVOURS:
        with quietly():  # it warns of special tokens that lie outside a vocabulary of 0
            source = TextModelSource(name, "new", DeepseekV3Config.from_dict(copy.deepcopy(FLAVOURS[name])))
    elif name.startswith("builtin:"):
        raise UserError(f"there is no model {name}. {nearest(name, FLAVOURS)}")
    elif Path(name).expanduser().is_file():
        source = TextModelSource(name, "new", open_config(name))
        _check_family(name, source.config)
        vars(source.config).pop("quantization_config", None)  # of the weights that came with it
    else:
        source = TextModelSource(name, "pretrained", open_pretrained(name), own_tokenizer(name))
    for problem in _problems(source.config):
        raise UserError(f"{name} cannot be trained: {problem}")
    source.config.num_mtp_layers = settings.training.num_mtp_modules
    return source


def load_model(run: Run, source: TextModelSource, tokenizer: TextTokenizer) -> Any:
    """Build the model in fp32 on the host, with only this rank's experts. Its `fingerprint` identifies what it started
    from."""
    config, seed = source.config_for(tokenizer), run.config.training.seed
    held = held_experts(config.n_routed_experts, run.topology)
    if source.kind == "new":
        model = new_model(config, seed, held)
        model.fingerprint = fingerprint_of_new(config, seed)
    else:
        model = new_model(config, seed, held, draw=lambda name: name.startswith("mtp."))  # the files may lack those
        model.fingerprint = load_weights(model, source.name, held)
    return model


def load_stock(name: str, config: Any) -> Any:
    """Load a saved model as transformers' own class, which can generate. It is whole, and has no multi-token layers."""
    config = copy.deepcopy(config)
    config.num_mtp_layers, config.output_router_logits = 0, False
    ours = new_model(config, 0, draw=lambda _: False)
    load_weights(ours, name, None)
    config._attn_implementation = config._experts_implementation = None
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(config)
    model.load_state_dict(ours.state_dict(), assign=True)
    model.model.rotary_emb = ours.model.rotary_emb
    return model


def meta_model(source: TextModelSource, vocab_size: int = 1, held: range | None = None) -> Any:
    """Build the model on the meta device. `vocab_size` is the tokenizer's, for a source that sets none."""
    config = copy.deepcopy(source.config)
    config.vocab_size = source.vocab_size or vocab_size
    return empty_model(config, held)


def open_pretrained(name: str) -> Any:
    """Read the config of a model folder or hub name, without its quantisation. A folder's files are checked against
    it."""
    saved = SavedModel(name)
    if Path(name).expanduser().is_dir():
        saved.check()
    return saved.config


@torch.no_grad()
def load_weights(model: Any, name: str, experts: range | None = None) -> str:
    """Fill a model that holds only these `experts` of each layer. Multi-token layers that the files lack stay as they
    are. Return a fingerprint of the files, which is the same for any `experts`."""
    saved, weights = SavedModel(name), model.state_dict()
    saved.check()
    held = {None, *(range(saved.config.n_routed_experts) if experts is None else experts)}
    wanted = [part for part in saved.parts if part.name in weights and part.expert in held and not part.is_copy]
    for part in progress("Loading", len(wanted), "tensor", iterable=wanted, delay=5):
        part.cut(weights[part.name], experts.start if experts else 0).copy_(saved.read(part))
    return saved.fingerprint()


@dataclass(frozen=True)
class LazyTensor:
    """One tensor of a file. Indexing reads it, or only that part of it."""

    path: Path
    file: Any
    key: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Read the tensor or a slice. Only a slice maps the file, and briefly: a mapped file counts as our memory."""
        if index == slice(None):
            return self.file.get_tensor(self.key)
        with safe_open(self.path, framework="pt") as mapped:
            return mapped.get_slice(self.key)[index].clone()


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    try:
        file = safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        if not path.is_file():
            raise UserError(f"{path} is missing: the model is not whole, so copy or download it again") from error
        if not os.access(path, os.R_OK):
            raise UserError(f"{path} cannot be read: permission denied") from error
        check_not_lfs_pointers([path])
        raise UserError(f"{path} is damaged or cut short ({first_line(error)}): copy or download it again") from error
    heads = {key: file.get_slice(key) for key in file.offset_keys()}
    return {key: LazyTensor(path, file, key, tuple(head.get_shape()), head.get_dtype()) for key, head in heads.items()}


class SavedModel:
    """A model in the published layout, in a folder or on the hub. Its files are fetched and opened when needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        with quietly():
            self.config = config = open_config(name)
        _check_family(name, config)
        vars(config).pop("auto_map", None)  # the model's own code, which is neither run nor passed on
        self.block = _block_size(vars(config).pop("quantization_config", None), name)

    @functools.cached_property
    def folder(self) -> Path:
        """Find the model's folder. From the hub, this fetches none of the weights."""
        return self._fetch(INDEX, *EXTRAS)

    @functools.cached_property
    def mtp_layers(self) -> int:
        """Count those in the files. transformers saves a config that counts them, but not their weights."""
        keys, first, depth = self._index or self.tensors, self.config.num_hidden_layers, 0
        while f"model.layers.{first + depth}.eh_proj.weight" in keys:
            depth += 1
        return depth

    @functools.cached_property
    def parts(self) -> list[Part]:
        config = copy.deepcopy(self.config)
        config.num_mtp_layers = self.mtp_layers
        try:
            return adapter.layout(config)
        except Exception as error:  # transformers raises many unrelated types
            raise UserError(f"the config.json of {self.name} gives no model: {first_line(error)}") from error

    def read(self, part: Part) -> torch.Tensor:
        values = adapter.from_published(part, self.tensors, self.block)
        if not is_finite(values):
            raise UserError(f"{self.name} is damaged: {part.key} holds values that are not finite")
        return values

    def check(self) -> None:
        """Check from the files' headers that every tensor is there in its shape, and that there is no other."""
        known = {"lm_head.weight"}  # a tied model may hold it too
        for part in self.parts:
            known |= {part.key} if part.is_copy else self._check_part(part)
        if others := sorted(key for key in self.tensors if key not in known and not key.endswith(".inv_freq")):
            raise self._mismatch_error(f"it has no place for {others[0]}")

    def fingerprint(self) -> str:
        """Hash all the tensors, however they are split among files. So that no rank reads all the experts of a large
        model, only the first rows of each count there, up to HASHED_EXPERT_VALUES in all."""
        share = HASHED_EXPERT_VALUES / max(1, sum(math.prod(p.shape) for p in self.parts if p.expert is not None))
        hasher = xxhash.xxh3_128()
        for key, stored in sorted(self.tensors.items()):
            sampled = share < 1 and ".experts." in key and not key.endswith(SCALE)
            values = stored[..., : math.ceil(stored.shape[-2] * share), :] if sampled else stored[:]
            hasher.update(key.encode())
            hasher.update(values.flatten().view(torch.uint8).numpy().data)
        return hasher.hexdigest()

    def _check_part(self, part: Part) -> set[str]:
        """Check a part's type and shape, and return the keys that hold it."""
        key, shape = part.key, part.shape
        if key not in self.tensors and (stacked := adapter.stacked_key(part)) in self.tensors:
            rows = shape[0] * (2 if stacked.endswith("gate_up_proj") else 1)
            key, shape = stacked, (self.config.n_routed_experts, rows, shape[1])
        if (kind := self._type_of(key, shape)) in _PLAIN_TYPES:
            return {key}
        if kind != "F8_E4M3" or len(shape) != 2:
            raise UserError(f"{self.name} holds {key} as {kind}: only plain weights and the published FP8 can be read")
        if (kind := self._type_of(key + SCALE, adapter.scale_shape(shape, self.block))) not in _PLAIN_TYPES:
            raise UserError(f"{self.name} holds {key + SCALE} as {kind}: only plain scales can be read")
        return {key, key + SCALE}

    def _type_of(self, key: str, shape: tuple[int, ...]) -> str:
        if key not in self.tensors:
            raise self._mismatch_error(f"{key} is missing")
        if (found := self.tensors[key].shape) != shape:
            raise self._mismatch_error(f"{key} has the shape {list(found)} in place of {list(shape)}")
        return self.tensors[key].dtype

    def _mismatch_error(self, fault: str) -> UserError:
        return UserError(f"the weights of {self.name} do not fit its config.json: {fault}")

    @functools.cached_property
    def _index(self) -> dict[str, str]:
        """Map each key to its file. The map is empty for a model in one file, which transformers too would prefer."""
        if not (path := self.folder / INDEX).is_file() or (self.folder / SINGLE).exists():
            return {}
        try:
            index = dict(json.loads(read_text(path, _MAX_INDEX_BYTES))["weight_map"])
            strays = [file for file in index.values() if Path(file).name != file]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"{path} is damaged: it must be JSON with a weight_map from tensors to files") from error
        if strays:
            raise UserError(f"{path} names {strays[0]}, which is not a file beside it")
        return index

    @functools.cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        names = sorted(set(self._index.values())) or [SINGLE]
        folder = self._fetch(*names)
        if not self._index and not (folder / SINGLE).exists():
            hint = ". Only safetensors are read" if any(folder.glob("*.bin")) else ""
            raise UserError(f"{self.name} holds no weights: it has neither {SINGLE} nor {INDEX}{hint}")
        found = (stored for name in names for stored in open_tensors(folder / name).values())
        return {x.key: x for x in found if self._index.get(x.key, x.path.name) == x.path.name}

    def _fetch(self, *patterns: str) -> Path:
        from huggingface_hub import snapshot_download

        if (path := Path(self.name).expanduser()).is_dir():
            return path
        if path.exists():
            raise UserError(f"{path} is one file, and holds no weights: give a model's folder")
        try:
            with fetching(self.name) as options:
                return Path(snapshot_download(self.name, allow_patterns=["config.json", *patterns], **options))
        except Exception as error:  # the hub client raises many unrelated types
            raise UserError(
                f"{self.name} could not be downloaded from the Hugging Face hub ({first_line(error)}). Check the "
                "network and the disk; the same command goes on from the files that have arrived."
            ) from error


def _block_size(quantization: Any, name: str) -> tuple[int, ...]:
    if not quantization:
        return adapter.BLOCK
    values = quantization if isinstance(quantization, dict) else {}
    if (method := values.get("quant_method")) != "fp8":
        raise UserError(f"{name} is quantised by {method}: only plain weights and the published FP8 can be read")
    block = values.get("weight_block_size", adapter.BLOCK)
    if not isinstance(block, list | tuple) or [type(side) is int and side > 0 for side in block] != [True, True]:
        raise UserError(f"{name} has the weight_block_size {block}: FP8 is only read in blocks, such as [128, 128]")
    return tuple(block)


def _check_family(name: str, config: Any) -> None:
    if config.model_type != "deepseek_v3":
        raise UserError(
            f"{name} is a {config.model_type}, not a deepseek_v3: the neuroflow recipe trains other causal models"
        )
    for key, value in ROUTING.items():
        if (found := getattr(config, key, value)) != value:
            raise UserError(f"{name} has the {key} {found}, but transformers computes only the {key} {value}")


def _problems(config: Any) -> Iterator[str]:
    for key in _SIZES:
        if not isinstance(value := getattr(config, key), int) or value < 1:
            yield f"{key} must be at least 1, not {value}"
    if config.q_lora_rank is not None and config.q_lora_rank < 1:
        yield f"q_lora_rank must be null or at least 1, not {config.q_lora_rank}"
    if config.vocab_size < 0:
        yield f"vocab_size cannot be {config.vocab_size}"
    experts, groups = config.n_routed_experts, config.n_group
    if experts % groups or experts < 2 * groups:
        yield f"{experts} experts do not make {groups} equal groups (n_group) of at least 2"
    if config.topk_group > groups or config.num_experts_per_tok > config.topk_group * experts // groups:
        yield f"{config.topk_group} of {groups} groups (topk_group) do not hold {config.num_experts_per_tok} experts"
    if config.first_k_dense_replace is None or config.first_k_dense_replace >= config.num_hidden_layers:
        yield "first_k_dense_replace must leave a layer with experts"
    if config.num_key_value_heads != config.num_attention_heads:
        yield "latent attention needs num_key_value_heads to equal num_attention_heads"
    if config.qk_rope_head_dim % 2:
        yield "qk_rope_head_dim must be even"
    if config.hidden_act not in ("silu", "swish"):
        yield f"the experts use SiLU, not the hidden_act {config.hidden_act}"
    if config.attention_dropout:
        yield "attention on packed rows has no dropout, so attention_dropout must be 0"
    if (kind := config.rope_parameters["rope_type"]) not in ("default", "linear", "yarn", "llama3"):
        yield f"the rope_type {kind} is unknown, or would make a sample's rotation depend on the others in its row"
