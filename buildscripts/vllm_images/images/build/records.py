"""Small notes in the store that say which blob a piece of work came to."""

import json
from pathlib import Path
from typing import Any

from vllm_images.core.files import canonical_json
from vllm_images.core.store import Store, digest_of, hex_of

# Raise this with any change to the builder that changes an image's bytes.
FORMAT = 2

# Their blobs go into a layer as soon as the record is asked for. A layer is read, and checked, only
# when it leaves the store, which keeps a rebuild quick.
_READ_AT_ONCE = ("bytecode",)


def key_of(*inputs: Any) -> str:
    return digest_of(canonical_json([FORMAT, *inputs]))


class Records:
    """A record that is missing or damaged, or whose blob is, only means that the work is redone."""

    def __init__(self, store: Store, kind: str, reuse: bool = True) -> None:
        self._store = store
        self._folder = store.folder(kind)
        self._reuse = reuse
        self._is_read = kind in _READ_AT_ONCE

    def get(self, key: str) -> dict[str, Any] | None:
        paths = self._store.places(self._path(key)) if self._reuse else ()
        return next(filter(None, (self._read(key, path) for path in paths)), None)

    def _read(self, key: str, path: Path) -> dict[str, Any] | None:
        try:
            stored = json.loads(path.read_bytes())
            record: dict[str, Any] = stored["record"]
            if stored["check"] != key_of(key, record):
                return None
            untouched = stored["stamp"] == self._stamp(record["digest"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None
        if (self._is_read or not untouched) and not self._store.verify(record["digest"]):
            return None
        if not untouched:
            self.put(key, record)
        return record

    def put(self, key: str, record: dict[str, Any]) -> None:
        stamp = self._stamp(record["digest"])
        stored = {"format": FORMAT, "record": record, "stamp": stamp, "check": key_of(key, record)}
        self._store.write(self._path(key), canonical_json(stored))

    def _path(self, key: str) -> Path:
        return self._folder / f"{hex_of(key)}.json"

    def _stamp(self, digest: str) -> list[int]:
        status = self._store.blob(digest).stat()
        return [status.st_size, status.st_mtime_ns]
