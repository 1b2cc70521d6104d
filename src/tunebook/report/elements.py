"""The page is a tree of elements, serialised once, so no text can ever be taken for markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: Any) -> Element:
    """Make an element. `name` may end in classes, as in "p.note". Underscores in attribute names stand for hyphens."""
    kind, *classes = name.split(".")
    element = Element(kind, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = f"{element[-1].tail or ''}{child}"
        elif child:
            element.text = f"{element.text or ''}{child}"
    return element


def note(text: str) -> Element | None:
    return tag("p.note", text) if text else None


def section(title: str, *children: Child) -> Element | None:
    """Make a titled section, or None if there is nothing to show."""
    if all(child is None for child in children):
        return None
    return tag("section", tag("h2", title), *children, id=title.lower())


def grid(figures: Iterable[Element | None]) -> Element | None:
    drawn = [figure for figure in figures if figure is not None]
    return tag("div.grid", *drawn) if drawn else None


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[Child]], foot: str = "") -> Element:
    body = (tag("tr", tag("th", first, scope="row"), *(tag("td", cell) for cell in rest)) for first, *rest in rows)
    cells = tag("table", tag("thead", tag("tr", *(tag("th", name, scope="col") for name in head))), tag("tbody", *body))
    return tag("figure", tag("figcaption", title), tag("div.scroll", cells, tabindex=0), note(foot))


def facts(values: Mapping[str, Any]) -> Element | None:
    pairs = [tag("div", tag("dt", label(name)), tag("dd", format_value(value))) for name, value in values.items()]
    return tag("dl", *pairs) if pairs else None


def label(key: str) -> str:
    return key[:1].upper() + key[1:].replace("_", " ")


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return "–" if value is None else str(value)
