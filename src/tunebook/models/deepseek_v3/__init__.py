"""DeepSeek-V3: a mixture of experts with latent attention."""

from tunebook.lazy import lazy_exports

__getattr__ = lazy_exports(
    __name__,
    {
        "PRESETS": "config_registry",
        "check_inputs": "checks",
        "sketch_run": "checks",
        "open_source": "source",
        "load_data": "data",
        "load_model": "building",
        "adapt_model": "parallelize",
        "Balancer": "balancing",
        "record_model": "export",
        "export_checkpoint": "export",
        "judge_export": "judging",
    },
)
