"""`tunebook neuroflow prepare`."""

from tunebook.text.command import PrepareConfig, run

__all__ = ["PrepareConfig", "main"]


def main(argv: list[str]) -> None:
    run("neuroflow", argv)
