"""NeuroFlow, a small language model of text; and any causal LM of transformers in its place."""

from typing import TYPE_CHECKING

from tunebook.lazy import lazy_exports

if TYPE_CHECKING:  # for editors and mypy
    from tunebook.models.neuroflow.checks import check_inputs as check_inputs
    from tunebook.models.neuroflow.checks import sketch_run as sketch_run
    from tunebook.models.neuroflow.config import PRESETS as PRESETS
    from tunebook.models.neuroflow.config import import_config as import_config
    from tunebook.models.neuroflow.export import export_checkpoint as export_checkpoint
    from tunebook.models.neuroflow.export import judge_export as judge_export
    from tunebook.models.neuroflow.loading import adapt_model as adapt_model
    from tunebook.models.neuroflow.loading import load_model as load_model
    from tunebook.models.neuroflow.loading import open_source as open_source
    from tunebook.models.text_lm.data import load_data as load_data
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "PRESETS": "config",
            "import_config": "config",
            "check_inputs": "checks",
            "sketch_run": "checks",
            "open_source": "loading",
            "load_data": ".text_lm.data",
            "load_model": "loading",
            "adapt_model": "loading",
            "export_checkpoint": "export",
            "judge_export": "export",
        },
    )
