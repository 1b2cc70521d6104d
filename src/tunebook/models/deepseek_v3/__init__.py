"""DeepSeek-V3: a mixture of experts with latent attention."""

from typing import TYPE_CHECKING

from tunebook.lazy import lazy_exports

if TYPE_CHECKING:  # for editors and mypy
    from tunebook.models.deepseek_v3.balancing import Balancer as Balancer
    from tunebook.models.deepseek_v3.checks import check_inputs as check_inputs
    from tunebook.models.deepseek_v3.checks import sketch_run as sketch_run
    from tunebook.models.deepseek_v3.config import PRESETS as PRESETS
    from tunebook.models.deepseek_v3.data import load_data as load_data
    from tunebook.models.deepseek_v3.evaluation import judge_export as judge_export
    from tunebook.models.deepseek_v3.export import export_checkpoint as export_checkpoint
    from tunebook.models.deepseek_v3.export import record_model as record_model
    from tunebook.models.deepseek_v3.loading import load_model as load_model
    from tunebook.models.deepseek_v3.loading import open_source as open_source
    from tunebook.models.deepseek_v3.parallelize import adapt_model as adapt_model
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "PRESETS": "config",
            "check_inputs": "checks",
            "sketch_run": "checks",
            "open_source": "loading",
            "load_data": "data",
            "load_model": "loading",
            "adapt_model": "parallelize",
            "Balancer": "balancing",
            "record_model": "export",
            "export_checkpoint": "export",
            "judge_export": "evaluation",
        },
    )
