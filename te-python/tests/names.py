"""Asking `kvferry doctor` who serves Mooncake's names."""

import json
import os
import subprocess
import sys
import sysconfig

SCRIPTS = sysconfig.get_path("scripts")


def doctor(**variables):
    """Its status, its account of the names, and its findings as one text."""
    path = os.pathsep.join([SCRIPTS, os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-m", "kvferry", "doctor", "--json", "--protocol=tcp"],
        env={**os.environ, "PATH": path, **variables},
        capture_output=True,
    )
    report = json.loads(done.stdout)
    return done.returncode, report["mooncake"], str(report["findings"])
