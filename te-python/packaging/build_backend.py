"""maturin's build backend, which first names the Debian packages that the build lacks."""

import argparse
import ctypes.util
import glob
import os
import re
import shutil
import subprocess

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    _check_packages(config_settings)
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    _check_packages(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)


def _check_packages(config_settings):
    features = _features(maturin.get_maturin_pep517_args(config_settings))
    present = {}
    if "rdma" in features:
        present |= {
            "build-essential": shutil.which("make") or shutil.which("ninja"),
            "cmake": shutil.which(os.environ.get("CMAKE", "cmake")),
            "libclang-dev": _has_libclang(),
            "libibverbs-dev": _has_module("libibverbs"),
            "libnl-3-dev": _has_module("libnl-3.0"),
            "libnl-route-3-dev": _has_module("libnl-route-3.0"),
            "pkg-config": shutil.which("pkg-config"),
        }
    if "etcd" in features:
        protoc = shutil.which(os.environ.get("PROTOC", "protoc"))
        present |= {"protobuf-compiler": protoc, "libprotobuf-dev": _has_includes(protoc)}
    missing = " ".join(sorted(package for package, found in present.items() if not found))
    if missing:
        raise SystemExit(
            f"error: building kvferry with {' and '.join(sorted(features))} needs system "
            f"packages. On Debian or Ubuntu:\n\n    apt-get install {missing}\n\n"
            "For a build that needs none, and has neither RDMA nor etcd, give pip\n\n"
            "    --config-settings build-args=--no-default-features\n"
        )


def _features(build_args):
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--no-default-features", action="store_true")
    parser.add_argument("--all-features", action="store_true")
    parser.add_argument("--features", "-F", action="append", default=[])
    flags, _ = parser.parse_known_args(build_args)
    features = {"etcd", "rdma"}
    if flags.no_default_features and not flags.all_features:
        features &= set(re.split("[ ,]", ",".join(flags.features)))
    return features


def _succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def _has_module(name):
    return shutil.which("pkg-config") and _succeeds("pkg-config", "--exists", name)


def _has_libclang():
    return (
        os.environ.get("LIBCLANG_PATH")
        or glob.glob("/usr/lib*/llvm*/lib*/libclang*.so*")
        or ctypes.util.find_library("clang")
    )


def _has_includes(protoc):
    search = [f"-I{folder}" for folder in [os.environ.get("PROTOC_INCLUDE")] if folder]
    return protoc and _succeeds(
        protoc, *search, f"-o{os.devnull}", "google/protobuf/descriptor.proto"
    )
