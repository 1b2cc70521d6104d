"""The version that every stored format carries."""

from tunebook.errors import UserError


def check_format(source: object, found: object, known: int) -> None:
    """Refuse what another release wrote in a form that this one would misread."""
    if str(found) != str(known):  # a typed file may have it in quotes
        raise UserError(f"{source} has format {found}, but this tunebook reads format {known}: upgrade it")
