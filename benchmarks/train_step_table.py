"""train_step.py's figures as Markdown tables."""

from collections.abc import Iterator
from typing import Any

Figures = dict[str, Any]
_HEADER = "Workload", "Side", "Tokens/s", "Speech tokens/s", "Speed-up", "Share of peak", "Memory", "Ratio", "Warm-up"


def table(setting: Figures, results: dict[str, Figures], extras: Figures) -> str:
    parts = [", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in setting.items())]
    if sides := list(_sides(results)):
        parts.append(_markdown([_HEADER, *sides]))
        parts.append("Ratio is of the memory to the baseline's in full fine-tuning. Warm-up includes any compilation.")
    if extras:
        parts.append(_markdown([("Measure", "Result"), *(_extra(name, row) for name, row in extras.items())]))
    return "\n\n".join(parts)


def _sides(results: dict[str, Figures]) -> Iterator[tuple[str, ...]]:
    for workload, methods in results.items():
        for method, row in methods.items():
            for name in filter(row.__contains__, ("baseline", "ours")):
                side, ours = row[name], name == "ours"
                share = row["fraction_of_peak"] if ours else side["all_tokens_share_of_peak"]
                yield (
                    workload,
                    f"{name}, {method}",
                    f"{side['tokens_per_second']:,.1f}",
                    f"{side['speech_tokens_per_second']:,.1f}",
                    f"{row['speedup']:.2f}" if ours and "speedup" in row else "",
                    f"{share:.1%} of {row['peak_gflops']:,.0f} GFLOP/s",
                    _memory(side),
                    f"{row['memory_ratio']:.2f}" if ours and "memory_ratio" in row else "",
                    f"{side['warm_up_seconds']:.1f} s",
                )


def _extra(name: str, row: Figures) -> tuple[str, str]:
    title, describe = {
        "recompute": ("LoRA with recomputation", lambda: f"{_memory(row)}, {row['tokens_per_second']:,.1f} tokens/s"),
        "overhead": ("Trainer, loader and logging", lambda: f"{row['share']:.2%}: {row['milliseconds']:.1f} ms a step"),
        "scaling": ("ZeRO-2 on 2 ranks over one", lambda: f"{row['speedup']:.2f} times; {_memory(row['two'])} a rank"),
        "launch": (
            "Launch to first step",
            lambda: f"{row['seconds']:.1f} s, and {row['base_validation_seconds']:.1f} s to score the base model",
        ),
    }[name]
    return title, f"skipped: {row['skipped']}" if "skipped" in row else describe()


def _memory(side: Figures) -> str:
    estimate = f" (estimated {side['estimated_gb']:.2f})" if "estimated_gb" in side else ""
    return f"{side['peak_gb']:.2f} GB{estimate}"


def _markdown(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
