"""The REST routes of the store service."""

import json
import logging
import threading
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from kvferry.store import MooncakeDistributedStore

_T = TypeVar("_T")

_SHARED_MEMORY = Path("/dev/shm")
# Mounting overwrites a file, so a caller may not name just any.
_MOUNTABLE = (_SHARED_MEMORY, Path("/dev/hugepages"))
_LONGEST_GRACE_SECONDS = 3600

_logger = logging.getLogger("kvferry")


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytes


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, error: str, **others: object) -> None:
        self.response = _json(status, error=error, **others)


class _Fields:
    """The JSON object in a request's body."""

    def __init__(self, body: bytes) -> None:
        try:
            self._fields: Any = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise _bad(f"the body is not JSON: {error}") from None
        if not isinstance(self._fields, dict):
            raise _bad("the body must be a JSON object")

    def get(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self._fields.get(name, default)
        if type(value) is not kind:
            raise _bad(f"{name} must be given, as {kind.__name__}")
        return value

    def number(self, name: str, least: int, most: int = (1 << 63) - 1) -> int:
        """One that may be 0 may also be left out."""
        value = self.get(name, int, None if least else 0)
        if not least <= value <= most:
            raise _bad(f"{name} must be from {least} to {most}")
        return value

    def grace(self) -> int:
        return self.number("grace_period_seconds", 0, _LONGEST_GRACE_SECONDS)

    def segment_ids(self) -> list[str]:
        ids = self._fields.get("segment_ids")
        ids = [ids] if isinstance(ids, str) else ids
        if not (ids and isinstance(ids, list) and all(isinstance(it, str) for it in ids)):
            raise _bad("segment_ids must be an id or a list of ids")
        return ids


class Routes:
    """Threads may share it."""

    def __init__(self, store: MooncakeDistributedStore, protocol: str) -> None:
        self._store, self._protocol = store, protocol
        self._reconfiguring = threading.Lock()
        # What `reconfigure` has mounted. With none, the mode is prefill.
        self._decode_segments: list[str] = []

    def answer(self, method: str, path: str, body: bytes) -> Response:
        try:
            return self._route(method, path, body)
        except _Refusal as refusal:
            return refusal.response
        except UnicodeError as error:
            return _bad(f"keys, names and values must be UTF-8: {error}").response
        except Exception as error:
            _logger.exception("%s %r failed", method, path)
            return _json(HTTPStatus.INTERNAL_SERVER_ERROR, error=str(error))

    def _route(self, method: str, path: str, body: bytes) -> Response:
        with_key: dict[tuple[str, str], Callable[[str], Response]] = {
            ("GET", "get"): self._get,
            ("GET", "exist"): self._exist,
            ("DELETE", "remove"): self._remove,
        }
        with_fields: dict[tuple[str, str], Callable[[_Fields], Response]] = {
            ("PUT", "put"): self._put,
            ("POST", "mount"): self._mount,
            ("POST", "unmount"): self._unmount,
            ("POST", "mount_shm"): self._mount_shm,
            ("POST", "unmount_shm"): self._unmount_shm,
            ("POST", "unmount_local_disk"): self._unmount_local_disk,
            ("POST", "reconfigure"): self._reconfigure,
        }
        match path.split("/", 3):
            case ["", "api", name, key] if key and (method, name) in with_key:
                return with_key[method, name](unquote(key, errors="strict"))
            case ["", "api", name] if (method, name) in with_fields:
                return with_fields[method, name](_Fields(body))
            case ["", "api", "remove_all"] if method == "DELETE":
                removed = _checked("remove_all", self._store.remove_all())
                return _json(HTTPStatus.OK, status=f"success removed {removed} keys")
        raise _Refusal(HTTPStatus.NOT_FOUND, "no such route")

    def _put(self, fields: _Fields) -> Response:
        key, value = fields.get("key", str), fields.get("value", str)
        if not (key and value):
            raise _bad("neither key nor value may be empty")
        _checked("put", self._store.put(key.encode(), value.encode()))
        return _success()

    def _get(self, key: str) -> Response:
        if value := self._store.get(key):
            return Response(HTTPStatus.OK, "application/octet-stream", value)
        if _checked("is_exist", self._store.is_exist(key)):
            raise _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "get failed; the log says why")
        raise _Refusal(HTTPStatus.NOT_FOUND, "Key not found")

    def _exist(self, key: str) -> Response:
        return _json(HTTPStatus.OK, exists=_checked("is_exist", self._store.is_exist(key)) > 0)

    def _remove(self, key: str) -> Response:
        _checked("remove", self._store.remove(key))
        return _success()

    def _mount(self, fields: _Fields) -> Response:
        size = fields.number("size", 1)
        mounted = self._store.allocate_and_mount_segment(size, *self._place(fields))
        _checked("allocate_and_mount_segment", mounted["ret"])
        return _success(
            segment_ids=mounted["segment_ids"], allocated_size=mounted["allocated_size"]
        )

    def _unmount(self, fields: _Fields) -> Response:
        code = self._store.unmount_and_free_segment(fields.segment_ids(), fields.grace())
        _checked("unmount_and_free_segment", code)
        return _success()

    def _mount_shm(self, fields: _Fields) -> Response:
        name = fields.get("name", str).removeprefix("/")
        if "/" in name:
            raise _bad("name must be that of a shared memory object")
        return _success(segment_ids=self._mount_file(_SHARED_MEMORY / name, fields))

    def _unmount_shm(self, fields: _Fields) -> Response:
        ids, grace = fields.segment_ids(), fields.grace()
        with self._reconfiguring:
            self._unmount_files(ids, grace)
        return _success()

    def _unmount_local_disk(self, fields: _Fields) -> Response:
        code = self._store.unmount_local_disk_segment(fields.grace())
        _checked("unmount_local_disk_segment", code)
        return _success()

    def _reconfigure(self, fields: _Fields) -> Response:
        mode = fields.get("mode", str).lower()
        if mode not in ("decode", "prefill"):
            raise _bad("mode must be decode or prefill")
        with self._reconfiguring:
            previous = self._decode_segments.copy()
            if mode == "prefill":
                self._unmount_files(previous)
                return _success(mode=mode)
            # The new memory comes first, so that a failure leaves the old.
            self._decode_segments += self._mount_file(Path(fields.get("path", str)), fields)
            self._unmount_files(previous)
            return _success(mode=mode, segment_ids=self._decode_segments)

    def _mount_file(self, path: Path, fields: _Fields) -> list[str]:
        path = path.resolve()
        if not any(folder.resolve() in path.parents for folder in _MOUNTABLE):
            raise _bad(f"the file must lie in {' or '.join(map(str, _MOUNTABLE))}")
        size, offset = fields.number("size", 1), fields.number("offset", 0)
        mounted = self._store.mount_segment(str(path), size, offset, *self._place(fields))
        _checked("mount_segment", mounted["ret"])
        return list(mounted["segment_ids"])

    def _unmount_files(self, ids: list[str], grace: int = 0) -> None:
        failed = [it for it in ids if self._store.unmount_segment([it], grace) != 0]
        gone = set(ids) - set(failed)
        self._decode_segments = [it for it in self._decode_segments if it not in gone]
        if failed:
            error = "unmount_segment failed; the log says why"
            raise _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, error, failed_segment_ids=failed)

    def _place(self, fields: _Fields) -> tuple[str, str]:
        return fields.get("protocol", str, self._protocol), fields.get("location", str, "")


def _checked(call: str, result: int) -> int:
    if result < 0:
        raise _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"{call} failed with code {result}")
    return result


def _bad(error: str) -> _Refusal:
    return _Refusal(HTTPStatus.BAD_REQUEST, error)


def _success(**others: object) -> Response:
    return _json(HTTPStatus.OK, status="success", **others)


def _json(status: HTTPStatus, /, **fields: object) -> Response:
    return Response(status, "application/json", json.dumps(fields).encode())
