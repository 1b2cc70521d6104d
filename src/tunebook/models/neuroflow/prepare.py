"""`tunebook neuroflow prepare`."""

from tunebook.models.text_lm.prepare import PrepareConfig, run

__all__ = ["PrepareConfig", "main"]


def main(argv: list[str]) -> None:
    run("neuroflow", argv)
