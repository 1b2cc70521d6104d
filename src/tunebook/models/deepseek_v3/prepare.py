"""`tunebook deepseek_v3 prepare`."""

from tunebook.text.command import run


def main(argv: list[str]) -> None:
    run("deepseek_v3", argv)
