"""A stub of the Hugging Face Hub on 127.0.0.1, which serves directories as model repositories.

    with serve_hub({"owner/model": (commit, directory)}) as url:
        subprocess.run(command, env=os.environ | {"HF_ENDPOINT": url})

huggingface_hub reads HF_ENDPOINT when it is imported. In a running process, patch its `constants.ENDPOINT` and
`constants.HUGGINGFACE_CO_URL_TEMPLATE` instead.
"""

import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

# The Hub stores weights in Git LFS, which identifies a file by its SHA-256. Git identifies the others by a SHA-1.
LFS_SUFFIXES = (".safetensors", ".bin")

_NAME = r"(?P<name>[^/]+/[^/]+)"
_INFO_URL = re.compile(rf"/api/models/{_NAME}(/revision/(?P<revision>[^/]+))?")
_TREE_URL = re.compile(rf"/api/models/{_NAME}/tree/(?P<revision>[^/]+)")
_FILE_URL = re.compile(rf"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_RANGE = re.compile(r"bytes=(?P<first>\d+)-(?P<last>\d*)")


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    blob_id: str
    sha256: str | None  # Only files in LFS have one.

    def make_tree_entry(self, name: str) -> dict[str, Any]:
        entry = {"type": "file", "path": name, "size": self.size, "oid": self.blob_id}
        if self.sha256:
            entry["lfs"] = {
                "oid": self.sha256,
                "size": self.size,
                "pointerSize": len(_make_lfs_pointer(self.sha256, self.size)),
            }
        return entry


@dataclass(frozen=True)
class _Repository:
    commit: str
    files: dict[str, _File]


def _make_lfs_pointer(sha256: str, size: int) -> bytes:
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()


def _compute_git_blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _describe_file(path: Path) -> _File:
    size = path.stat().st_size
    if path.suffix not in LFS_SUFFIXES:
        return _File(path, size, _compute_git_blob_id(path.read_bytes()), None)
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return _File(path, size, _compute_git_blob_id(_make_lfs_pointer(sha256, size)), sha256)


def _read_repository(commit: str, directory: Path) -> _Repository:
    if not directory.is_dir():
        raise NotADirectoryError(directory)
    paths = sorted(path for path in directory.absolute().rglob("*") if path.is_file())
    return _Repository(
        commit, {path.relative_to(directory.absolute()).as_posix(): _describe_file(path) for path in paths}
    )


class _Handler(BaseHTTPRequestHandler):
    """Handles the three requests of a download: a revision's commit, its list of files, and a file."""

    def __init__(self, repositories: Mapping[str, _Repository], *arguments: Any) -> None:
        self.repositories = repositories
        super().__init__(*arguments)

    def do_GET(self) -> None:
        with suppress(ConnectionError):  # The client may be killed during a download.
            self._handle_request(unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        """Keep stderr for the client's own output."""

    def _handle_request(self, path: str) -> None:
        match = _INFO_URL.fullmatch(path) or _TREE_URL.fullmatch(path) or _FILE_URL.fullmatch(path)
        if not match:
            self._send_headers(HTTPStatus.NOT_FOUND, 0)
            return
        repository = self.repositories.get(match["name"])
        if not repository:
            self._send_headers(HTTPStatus.NOT_FOUND, 0, {"X-Error-Code": "RepoNotFound"})
        elif match["revision"] not in (None, "main", repository.commit):
            self._send_headers(HTTPStatus.NOT_FOUND, 0, {"X-Error-Code": "RevisionNotFound"})
        elif match.re is _INFO_URL:
            siblings = [{"rfilename": name} for name in repository.files]
            self._send_json({"id": match["name"], "sha": repository.commit, "siblings": siblings})
        elif match.re is _TREE_URL:
            self._send_json([file.make_tree_entry(name) for name, file in repository.files.items()])
        else:
            self._send_file(repository, match["file"])

    def _send_file(self, repository: _Repository, name: str) -> None:
        headers = {"X-Repo-Commit": repository.commit}
        file = repository.files.get(name)
        if not file:
            self._send_headers(HTTPStatus.NOT_FOUND, 0, headers | {"X-Error-Code": "EntryNotFound"})
            return
        headers["ETag"] = f'"{file.sha256 or file.blob_id}"'
        start = 0
        stop = file.size
        # A client reads a safetensors header, or resumes a download, by asking for a range.
        if byte_range := _RANGE.fullmatch(self.headers.get("Range", "")):
            start = int(byte_range["first"])
            stop = min(stop, int(byte_range["last"] or stop) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        self._send_headers(HTTPStatus.PARTIAL_CONTENT if byte_range else HTTPStatus.OK, stop - start, headers)
        if self.command == "GET" and stop > start:
            with file.path.open("rb") as content:
                self.connection.sendfile(content, start, stop - start)

    def _send_json(self, value: Any) -> None:
        body = json.dumps(value).encode()
        self._send_headers(HTTPStatus.OK, len(body), {"Content-Type": "application/json"})
        if self.command == "GET":
            self.wfile.write(body)

    def _send_headers(self, status: HTTPStatus, length: int, headers: Mapping[str, str] | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()


@contextmanager
def serve_hub(repositories: Mapping[str, tuple[str, Path]]) -> Iterator[str]:
    """Serve each directory under its name, at its commit and at `main`, and yield the URL for HF_ENDPOINT.

    A commit is 40 hexadecimal digits. Every file is hashed first, so the directories must not change afterward.
    """
    served = {name: _read_repository(commit, directory) for name, (commit, directory) in repositories.items()}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, served)) as server:
        thread = threading.Thread(target=server.serve_forever, daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
