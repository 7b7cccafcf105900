"""Who serves Mooncake's names where both are installed."""

import importlib.metadata
import json
import re
import subprocess
import sys
from inspect import get_annotations
from pathlib import Path

import pytest

from names import SCRIPTS, doctor

MOONCAKE = "mooncake-transfer-engine-non-cuda"
BACK = {"KVFERRY_SERVE_MOONCAKE": "0"}
WHO = """
import mooncake, mooncake.engine, mooncake.store
print("from", mooncake.store.__file__, mooncake.engine.TransferEngine.__module__, mooncake.__file__)
"""


def test_kvferry_serves_until_it_is_switched_off(python):
    ours, theirs = python(WHO), python(WHO, **BACK)
    ours.expect("KVFERRY_SERVE_MOONCAKE=0 switches back to Mooncake")
    store, engine, package = ours.expect("from").split()
    assert store.endswith("kvferry/store/__init__.py") and engine.startswith("kvferry")
    assert package.endswith("site-packages/mooncake/__init__.py")
    theirs.expect("Mooncake serves")
    store, engine, _ = theirs.expect("from").split()
    assert store.endswith("mooncake/store.so") and not engine.startswith("kvferry")


def test_the_order_of_installing_cannot_matter():
    """Only scripts are shared, and both distributions write the same ones."""
    ours, theirs = map(importlib.metadata.distribution, ["kvferry-mooncake-compat", MOONCAKE])
    shared = {file.name for file in set(ours.files) & set(theirs.files)}
    assert shared == ours.entry_points.names
    assert all(it.value == theirs.entry_points[it.name].value for it in ours.entry_points)


@pytest.mark.parametrize(
    "command",
    [
        "mooncake_master",
        "mooncake_client",
        "mooncake_http_metadata_server",
        "transfer_engine_bench",
    ],
)
def test_the_commands_follow_the_switch(spawn, command):
    script = Path(SCRIPTS, command)
    ours, theirs = spawn(script, "--help"), spawn(script, "--help", **BACK)
    ours.wait(), theirs.wait()
    assert re.search(r"secret.file", ours.output)
    assert not re.search(r"secret.file", theirs.output)
    assert re.search(r"-(port|protocol)\b", theirs.output)


def test_the_doctor_says_who_serves():
    status, names, findings = doctor()
    assert (status, names["served_by"]) == (0, "kvferry")
    assert names["distributions"] == [f"{MOONCAKE} {importlib.metadata.version(MOONCAKE)}"]
    assert "mooncake" not in findings.lower()

    _, names, findings = doctor(**BACK)
    assert names["served_by"] == "mooncake"
    assert "KVFERRY_SERVE_MOONCAKE leaves" in findings


def test_the_docs_list_exactly_the_names_that_are_absent():
    script = """
import json, mooncake.engine, mooncake.store, sys
def public(owner): return [it for it in dir(owner) if not it.startswith("_")]
names = []
for module in (mooncake.engine, mooncake.store):
    for name in public(module):
        member = getattr(module, name)
        names.append([module.__name__, name, public(member) if isinstance(member, type) else []])
json.dump(names, sys.stdout)
"""
    wheel = subprocess.check_output([sys.executable, "-c", script], env=BACK)
    absent = set()
    for module, name, members in json.loads(wheel):
        ours = getattr(importlib.import_module(module), name, None)
        if ours is None:
            absent.add(name)
        else:
            # `dir` hides an enum's properties, and the fields of a dataclass that have no default.
            bases = getattr(ours, "__mro__", ())
            offered = {it for base in bases for it in [*vars(base), *get_annotations(base)]}
            absent |= {f"{name}.{member}" for member in members if member not in offered}

    page = Path(__file__).parents[3].joinpath("docs/mooncake.md").read_text()
    table = page.partition("## What is absent")[2].partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| ([^|]*)\|", table, re.MULTILINE))
    assert sorted(re.findall(r"`([\w.]+)`", cells)) == sorted(absent)
