"""`tunebook deepseek_v3 prepare`."""

from tunebook.models.text_lm.prepare import run


def main(argv: list[str]) -> None:
    run("deepseek_v3", argv)
