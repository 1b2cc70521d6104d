"""A client of the review page's server, and the reading of its tables by other means."""

import contextlib
import csv
import json

import httpx2

from tests.servers import running
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.review.app import make_app
from tunebook.models.cosyvoice3.review.session import Session


class Reviewer(httpx2.Client):
    def clips(self, view="all", **query):
        """By name, in the page's order."""
        return {clip["name"]: clip for clip in self.get("/clips", params={"view": view, **query}).json()["clips"]}

    def edit(self, clip, **changes):
        clip = self.clips(search=clip)[clip] if isinstance(clip, str) else clip
        was = {name: clip[name] for name in changes}
        return self.post("/edit", json={"key": clip["key"], "changes": changes, "was": was})

    def saves(self, clip, **changes):
        return self.edit(clip, **changes).raise_for_status().json()


def client(url):
    return Reviewer(base_url=url, trust_env=False, verify=False)  # no TLS, so no time for its certificates


@contextlib.contextmanager
def reviewing(root, voice=None):
    with running(make_app(Session(root, voice))) as url, client(url) as reviewer:
        yield reviewer


def rows(table, **dialect):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def outcome(root):
    """The texts that the set trains and validates on, and the dropped clips' reasons, both by id."""
    report = json.loads((root / "data_report.json").read_text())
    dropped = {name: reason for reason, names in report["dropped"].items() for name in names}
    clips = store.map_table(root / store.CLIPS).to_pylist()
    return {c["id"]: c["text"] for c in clips if c["id"] not in dropped and c["speech_tokens"]}, dropped
