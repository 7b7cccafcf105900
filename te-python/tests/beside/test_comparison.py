"""Each case of the files `compare_*.py` gives the same on kvferry as on Mooncake's wheel."""

import functools
import json
import re
import sys
from pathlib import Path

import pytest

from support import Process

HERE = Path(__file__).parent
CASES = [
    (file.stem, case)
    for file in sorted(HERE.glob("compare_*.py"))
    for case in re.findall(r"^def (case_\w+)", file.read_text(), re.MULTILINE)
]
DOCS = " ".join(" ".join(page.read_text().split()) for page in HERE.parents[2].glob("docs/*.md"))


@pytest.fixture(scope="module")
def recorded(request, tmp_path_factory):
    """`recorded(topic)` runs its selected cases once, and gives kvferry's side and Mooncake's."""
    tests = (test for test in request.session.items if test.module is request.module)
    selected = [tuple(test.callspec.params[name] for name in ("topic", "case")) for test in tests]
    ports = iter(range(20000, 21000, 2))

    def start(topic, is_ours):
        out = tmp_path_factory.mktemp(topic)
        cases = [case for its_topic, case in selected if its_topic == topic]
        command = [sys.executable, HERE / "comparison.py", topic, next(ports), out, *cases]
        variables = {"KVFERRY_SERVE_MOONCAKE": str(int(is_ours)), "XDG_STATE_HOME": str(out)}
        return out, Process(command, variables)

    @functools.cache
    def run(topic):
        sides = [start(topic, True), start(topic, False)]
        try:
            for _, process in sides:
                process.wait()
        finally:
            for _, process in sides:
                process.kill()
        return sides

    return run


@pytest.mark.parametrize("topic, case", CASES)
def test_kvferry_does_as_mooncake_does(recorded, topic, case):
    sides = []
    for name, (out, process) in zip(["kvferry", "Mooncake"], recorded(topic), strict=True):
        assert (out / case).exists(), f"{name} did not get through:\n{process.output[-4000:]}"
        records = json.loads((out / case).read_text())
        assert records, "the case looks at nothing"
        for record in records:
            assert "failed" not in record, f"on {name}: {record['failed']}"
            if "listed" in record:
                assert record.get("seen") == record.get("expected"), f"{name}: {record['label']}"
                assert record["listed"] in DOCS, f"the docs do not list {record['label']}"
        sides.append([(it["label"], it["seen"]) for it in records if "listed" not in it])
    ours, theirs = sides
    pairs = zip(ours, theirs, strict=False)
    unequal = [f"kvferry {a}\nMooncake {b}" for a, b in pairs if a != b]
    assert not unequal, "\n".join(unequal)
    assert len(ours) == len(theirs)
