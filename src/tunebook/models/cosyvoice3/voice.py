"""`tunebook cosyvoice3 voice`: from one person's recordings to a model that speaks in their voice."""

import contextlib

from tunebook.console import say
from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.voice_request import parse_request
from tunebook.training.run import checked_run


def main(argv: list[str]) -> None:
    request = parse_request(argv)
    try:
        run = checked_run(request.config(), check_inputs)

        from tunebook.models.cosyvoice3.voice_chain import Chain

        chain = Chain(request, run)
        with contextlib.nullcontext() if run.config.dry_run else chain.output.claimed():
            chain.advance()
    except KeyboardInterrupt:
        say(f"\nStopped. To go on from here:\n  {request.again}")
        raise
