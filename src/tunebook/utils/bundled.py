"""The recipes and launcher files: inside the package when installed from a wheel, else in the checkout."""

from pathlib import Path


def bundled_root() -> Path:
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1]


def find_file(name: str) -> Path:
    """Find the file `name`, or else the shipped file of that name, so that `ds_configs/zero3.json` works anywhere."""
    path = Path(name).expanduser()
    shipped = bundled_root() / path
    return (shipped if not path.exists() and shipped.is_file() else path).absolute()
