"""What the commands that serve a page share. Importing it without the `serve` extra is a user's error."""

from importlib.util import find_spec

from tunebook.errors import UserError

if not all(map(find_spec, ("fastapi", "uvicorn"))):
    raise UserError(
        "this command needs FastAPI and uvicorn: pip install -r requirements-serve.txt, or install tunebook[serve]"
    )
