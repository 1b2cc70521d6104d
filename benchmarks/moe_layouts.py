"""Train the DeepSeek-V3 recipe under each layout that its README allows, and compare it with one process.

python -m benchmarks.moe_layouts

The runs are the tests' three steps, in which half of a layer's experts get no token. Some are also resumed from their
second step. The tests keep a few of these layouts.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

from tests.models.deepseek_v3.test_recipe import EXPERTS, MUON, ULYSSES, rows, short
from tests.ranks import Result, zero

TOLERANCE = 1e-4
SGD = ["--optimizer.name", "sgd", "--optimizer.eps", 1e-8]  # the default again, as SGD has no use for another
FLAGS = {
    **{f"zero{stage}": zero(stage) for stage in (0, 1, 2, "2_offload", 3, "3_offload")},
    **{"ddp": [], "fsdp2": ["--parallelism.data-parallel-shard-degree", 2], "experts": EXPERTS, "ulysses": ULYSSES},
    **{"recompute": ["--training.recompute"], "swap": ["--training.swap-optimizer"]},
    **{"muon": MUON, "sgd": SGD, "lora": ["--lora.enabled", "--training.balance-rate", 0]},
    "validation": ["--data.validation-fraction", 0.15, "--validation.interval", 1],
}
RESUMED = ["zero1", "zero2", "zero3", "ddp+experts", "ddp+ulysses", "zero3+experts"]
LAYOUTS = [
    *RESUMED,
    *("zero1+experts+ulysses+swap", "zero2+experts+ulysses+recompute", "zero3_offload+experts+ulysses+recompute"),
    *("ddp+experts+ulysses+recompute+swap", "zero0+ulysses+recompute+swap", "fsdp2+ulysses+recompute"),
    *("ddp+experts+muon", "zero0+muon", "zero2_offload+experts+sgd", "fsdp2+sgd"),
    *("ddp+experts+lora", "zero0+lora", "zero3+experts+recompute+lora", "fsdp2+lora"),
    *("zero3+experts+validation", "fsdp2+validation"),
]


def differences(ours: Result, theirs: Result) -> list[float]:
    """Find the largest relative differences in loss and gradient norm over the steps, and in the final tensors."""
    found = [
        max(abs(value / theirs.metric(name)[step] - 1) for step, value in ours.metric(name).items())
        for name in ("loss", "grad_norm")
    ]
    weights = ours.tensors()
    errors = [((weights[name] - x).norm().item(), x.norm().item()) for name, x in theirs.tensors().items()]
    return [*found, max(error / size if size else math.inf if error else 0 for error, size in errors)]


def compare(layout: str, folder: Path, alone: dict[str, Result]) -> bool:
    def flags(parts: list[str]) -> list[Any]:
        base = ["--model.path", reference([]).folder / "export"] if "lora" in parts else []
        return [*base, *(word for part in parts for word in FLAGS[part])]

    def reference(parts: list[str]) -> Result:
        if (name := "+".join(["alone", *parts])) not in alone:
            alone[name] = short(folder / name, *flags(parts), *rows(12))
        return alone[name]

    parts = layout.split("+")
    expected = reference([part for part in parts if part in ("muon", "sgd", "lora", "validation")])
    words = [*flags(parts), *rows(6 if "ulysses" in parts else 3, 2)]
    result = short(folder / layout, *words, ranks=2)
    assert result.run["engine"] == parts[0].removesuffix("_offload")
    found, resume = differences(result, expected), ""
    if layout in RESUMED:
        again = short(folder / f"{layout}-again", *words, "--checkpoint.load", result.folder / "checkpoint-2", ranks=2)
        resume = "differs" if any(differences(again, result)) else "exact"
    print(f"| {layout} | {' | '.join(f'{value:.1e}' for value in found)} | {resume} |", flush=True)
    return all(value <= TOLERANCE for value in found) and resume != "differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help=f"an engine, then more of: {', '.join(FLAGS)}")
    layouts, alone = parser.parse_args().layouts, {}
    print("| Two ranks | Loss | Gradient norm | Weights | Resume |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        results = []
        for layout in layouts:
            try:
                results.append(compare(layout, Path(scratch), alone))
            except AssertionError as error:
                print(f"| {layout} | failed |\n{str(error)[-3000:]}", flush=True)
                results.append(False)
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
