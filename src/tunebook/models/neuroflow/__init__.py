"""NeuroFlow, a small language model of text; and any causal LM of transformers in its place."""

from tunebook.lazy import lazy_exports

__getattr__ = lazy_exports(
    __name__,
    {
        "PRESETS": "config_registry",
        "import_config": "architecture_file",
        "check_inputs": "checks",
        "sketch_run": "checks",
        "open_source": "source",
        "load_data": "data",
        "load_model": "loading",
        "adapt_model": "parallelize",
        "export_checkpoint": "export",
        "judge_export": "judging",
    },
)
