"""Object stores, through fsspec. The C++ side calls these from several threads, as it would a shoal::Storage."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

# A larger file is sent in blocks. S3 takes at most 10,000 for a file, of at least 5 MiB each.
_BLOCK_BYTES = 32 << 20
_MOST_BLOCKS = 9_000
_UNFINISHED = ".shoal-draft"
_SECRET_NAME = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?<=\?)\w[\w-]*=\S+|(?<=Credential=)\S+|(?<=Signature=)\S+")


def location(path: str | os.PathLike[str]) -> str:
    """A path or URL as the C++ side takes it. It stays a string, since pathlib would drop one of a URL's slashes."""
    return re.sub("^(file|local)://(localhost(?=/))?", "", os.fsdecode(path))


class Store:
    """Serves the URLs of one scheme. Any failure is an OSError that names the URL, and no secret."""

    is_in_use = False

    def __init__(self, scheme: str) -> None:
        import fsspec

        try:
            kind = fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            raise ValueError(f"fsspec cannot open {scheme}:// URLs: {error}") from None
        # The clients of object stores are asynchronous. The others, such as SFTP's, lead to file systems, where a
        # folder must be made, and a file shows before it is whole.
        self._is_file_system = not kind.async_impl
        Store.is_in_use = True

    def find(self, url: str) -> str:
        with _using(url, "reach") as (client, path), contextlib.suppress(FileNotFoundError):
            client.invalidate_cache()
            return str(client.info(path)["type"])
        return ""

    def sizes_in(self, url: str) -> dict[str, int]:
        with _using(url, "list") as (client, path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            client.invalidate_cache()
            sizes = {entry["name"].strip("/"): int(entry.get("size") or 0) for entry in client.ls(path, detail=True)}
            return {name.rpartition("/")[2]: size for name, size in sizes.items() if name != path.strip("/")}
        return {}

    def size(self, url: str) -> int:
        with _using(url, "read") as (client, path):
            client.invalidate_cache()
            return int(client.info(path)["size"])

    def read(self, url: str, offset: int, count: int) -> bytes:
        with _using(url, "read") as (client, path):
            return bytes(client.cat_file(path, start=offset, end=offset + count))

    def create(self, url: str, size: int) -> "_Upload":
        return _Upload(url, size, renames=self._is_file_system)

    def remove(self, url: str) -> None:
        with _using(url, "delete") as (client, path), contextlib.suppress(FileNotFoundError):
            client.rm_file(path)

    def remove_empty_folder(self, url: str) -> None:
        if self._is_file_system and not self.sizes_in(url):
            with _using(url, "delete") as (client, path), contextlib.suppress(FileNotFoundError):
                client.rmdir(path)


class _Upload:
    def __init__(self, url: str, size: int, *, renames: bool) -> None:
        self._url, self._suffix = url, _UNFINISHED if renames else ""
        self._portions: list[bytes] = []
        self._stream: Any = None
        if size > _BLOCK_BYTES:
            with _using(url, "write") as (client, path):
                block = max(_BLOCK_BYTES, (size // _MOST_BLOCKS >> 20) + 1 << 20)
                self._stream = client.open(self._prepare(client, path), "wb", block_size=block, autocommit=renames)

    def append(self, data: bytes) -> None:
        if self._stream is None:
            self._portions.append(data)
            return
        with _using(self._url, "write"):
            self._stream.write(data)

    def finish(self) -> None:
        with _using(self._url, "write") as (client, path):
            if self._stream is None:
                client.pipe_file(self._prepare(client, path), b"".join(self._portions))
            else:
                self._stream.close()
                if not self._suffix:
                    self._stream.commit()
                self._stream = None
            if self._suffix:
                _rename(client, path + self._suffix, path)

    def _prepare(self, client: Any, path: str) -> str:
        """Returns the path to write to."""
        if self._suffix:
            client.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path + self._suffix

    def __del__(self) -> None:
        """The blocks of an upload that is neither committed nor discarded stay in a bucket, unseen."""
        if self._stream is not None and not self._suffix:
            with contextlib.suppress(Exception):
                self._stream.closed = True
                self._stream.discard()


def _rename(client: Any, path: str, new_path: str) -> None:
    from fsspec import AbstractFileSystem

    if type(client).mv is not AbstractFileSystem.mv:
        client.mv(path, new_path)
    else:
        # That one would do the same, but take the path for a pattern.
        client.cp_file(path, new_path)
        client.rm_file(path)


@contextlib.contextmanager
def _using(url: str, action: str) -> Iterator[tuple[Any, str]]:
    from fsspec.core import url_to_fs

    client = None
    try:
        client, path = url_to_fs(url)
        yield client, path
    except Exception as error:
        if isinstance(error, FileNotFoundError) and action == "read":
            raise FileNotFoundError(f"{url} is missing") from None
        raise OSError(f"cannot {action} {url}: {describe_error(error, client)}") from None


def describe_error(error: Exception, client: Any = None) -> str:
    settings = {**os.environ, "": getattr(client, "storage_options", {})}
    return f"{type(error).__name__}: {_without_secrets(str(error), settings)}"


def _without_secrets(text: str, settings: dict[str, Any]) -> str:
    """A client's error may quote the request that it made."""
    for name, value in settings.items():
        if isinstance(value, dict):
            text = _without_secrets(text, value)
        elif isinstance(value, str) and len(value.strip()) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value.strip(), "***")
    return _SECRET_IN_TEXT.sub("***", text)
