"""`tunebook cosyvoice3 voice`: from one person's recordings to a model that speaks in their voice."""

import contextlib

from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.voice.request import parse_request
from tunebook.training.setup import checked_run
from tunebook.utils.console import log_info


def main(argv: list[str]) -> None:
    request = parse_request(argv)
    try:
        run = checked_run(request.config(), check_inputs)

        from tunebook.models.cosyvoice3.voice.pipeline import Chain

        chain = Chain(request, run)
        with contextlib.nullcontext() if run.config.dry_run else chain.output.claimed():
            chain.advance()
    except KeyboardInterrupt:
        log_info(f"\nStopped. To go on from here:\n  {request.again}")
        raise
