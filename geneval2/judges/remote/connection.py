"""The HTTP client of `geneval2.serve` and `vllm serve`: JSON, an API key, retries, and concurrent requests."""

import os
import re
import threading
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, override
from urllib.parse import urlsplit

from PIL import Image
from requests import RequestException, Session
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

from aurora.common.errors import InputError, RetryableError
from geneval2.judges import Answer, Judge, JudgeRequest
from geneval2.judges.spec import JudgeSpec, ServedModel

DEFAULT_SERVER = "http://127.0.0.1:8000"
MODELS_PATH = "/v1/models"  # Both kinds of server answer here, so one request distinguishes them.
API_KEY_VARIABLE = "GENEVAL2_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
API_KEY_HINT = f"Set {VLLM_KEY_VARIABLE} for a vLLM server, or {API_KEY_VARIABLE}, which overrides it, for any server."
TIMEOUT_SECONDS = (10.0, 120.0)  # For the connection, and for the response.
MAX_BACKOFF_SECONDS = 60
RETRY = Retry(
    6, allowed_methods=None, status_forcelist=[408, 429, *range(500, 600)], backoff_factor=0.5, backoff_jitter=0.5
)
DEFAULT_CONCURRENCY = 32


class HttpClient:
    def __init__(self, url: str, connection_count: int = 1) -> None:
        self.url = url
        variable = API_KEY_VARIABLE if os.environ.get(API_KEY_VARIABLE) else VLLM_KEY_VARIABLE
        self._api_key = read_api_key(variable)
        self.cancelled = threading.Event()  # Setting it ends the retries of every thread.
        self._session = Session()
        self._session.mount(url, HTTPAdapter(pool_maxsize=connection_count))
        is_loopback = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        self._session.trust_env = not is_loopback  # A local server is never reached through a proxy.
        self._session.auth = self._add_authorization

    def _add_authorization(self, request: Any) -> Any:
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"
        return request

    def redact_text(self, value: object) -> str:
        """Truncate a server's text for an error message, and mask the API key in case the server echoed it."""
        text = str(value)
        return (text.replace(self._api_key, "***") if self._api_key else text)[:300]

    def request_json(self, path: str, body: Any = None, timeout_seconds: float | None = None) -> Any:
        """POST `body`, or GET if there is none, and return the response's JSON.

        Raises InputError if the server rejects the request, and RetryableError if it is unreachable or keeps failing.
        Retries happen here and not in requests' adapter, which wouldn't retry a truncated response.
        """
        method = "POST" if body else "GET"
        timeout = (TIMEOUT_SECONDS[0], timeout_seconds or TIMEOUT_SECONDS[1])
        retry = RETRY
        while True:
            retry_after_seconds = None
            try:
                response = self._session.request(
                    method, self.url + path, json=body, timeout=timeout, allow_redirects=False
                )
                if response.status_code == 200:
                    return response.json()
                cause = f"status {response.status_code}: {self.redact_text(response.text)}"
                if not retry.is_retry(method, response.status_code):
                    hint = f" {API_KEY_HINT}" if response.status_code in (401, 403) else ""
                    raise InputError(f"The server at {self.url} rejected the request with {cause}.{hint}")
                with suppress(InvalidHeader):
                    retry_after_seconds = retry.get_retry_after(response.raw)
            except RequestException as error:
                cause = type(error).__name__
            try:
                retry = retry.increment()
            except MaxRetryError:
                break
            if self.cancelled.wait(min(retry_after_seconds or retry.get_backoff_time(), MAX_BACKOFF_SECONDS)):
                break
        raise RetryableError(
            f"The server at {self.url} keeps failing ({cause}). Finished work is saved: check the server, and rerun."
        )


def read_api_key(variable: str) -> str:
    """Return the key in an environment variable, or an empty string."""
    api_key = os.environ.get(variable, "").strip()
    if not (api_key.isascii() and api_key.isprintable()):  # The HTTP library's own error would print the key.
        raise InputError(f"{variable} contains characters that can't be sent in a header.")
    return api_key


def _normalize_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query:  # The message omits the URL, which may contain a key.
        raise InputError(f"--server must look like {DEFAULT_SERVER}. A key goes in the environment, not in the URL.")
    return parts.geturl().rstrip("/").removesuffix("/v1")


def list_models(url: str | None) -> tuple[HttpClient, Any]:
    """Connect to a server of either kind, and return the client and the server's model list."""
    client = HttpClient(_normalize_url(url or DEFAULT_SERVER))
    return client, client.request_json(MODELS_PATH)


def find_served_model(client: HttpClient, models: Any, spec: JudgeSpec, served_name: str | None) -> ServedModel:
    """Find the judge in a vLLM server's model list. `served_name` is the value of --served-model."""
    try:
        roots = {model["id"]: str(model.get("root") or model["id"]) for model in models["data"]}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{client.url} doesn't list its models as `geneval2.serve` or `vllm serve` does.") from error
    for name, root in roots.items():
        if served_name not in (None, name):
            continue
        is_judge = root.lower() == spec.name.lower() or Path(root).resolve() == spec.model_directory.resolve()
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", root)
        # --served-model is trusted for a path on the server, which can't be verified, but not for another Hub model.
        if is_judge or (served_name and not is_hub_name):
            return ServedModel(client.url, name, root)
    raise InputError(
        f"The server at {client.url} doesn't serve {spec.name}. Its model names, and what it loaded for each: "
        f"{client.redact_text(roots)}. Name that model with --judge. If the server loaded a copy of the judge from an "
        "absolute path, give its name with --served-model."
    )


def encode_png_base64(image: Image.Image) -> str:
    pixels = image.copy()
    pixels.info = {}  # Drop the metadata, or the server would apply its transparency or rotation again.
    buffer = BytesIO()
    pixels.save(buffer, "PNG", compress_level=1)
    return b64encode(buffer.getvalue()).decode()


class RemoteJudge(Judge):
    """Keeps several images in flight to a server, and loses no completed answers when the server fails."""

    def __init__(self, spec: JudgeSpec, batch_size: int | None = None) -> None:
        assert spec.served
        self.served = spec.served
        self.concurrency = batch_size or DEFAULT_CONCURRENCY
        self.client = HttpClient(spec.served.url, self.concurrency)

    @abstractmethod
    def build_call(self, request: JudgeRequest) -> Callable[[], Any]:
        """Return a function that sends one image to the server. Only that function runs on another thread."""

    @abstractmethod
    def parse_response(self, request: JudgeRequest, response: Any) -> list[Answer]:
        """Validate that function's result, and convert it to answers."""

    @override
    def score(self, requests: Iterable[JudgeRequest]) -> Iterator[list[Answer]]:
        completed = chain.from_iterable(batch.items() for batch in self.score_as_completed(requests))
        return (answers for _, answers in sorted(completed))

    @override
    def score_as_completed(self, requests: Iterable[JudgeRequest]) -> Iterator[dict[int, list[Answer]]]:
        """After a failure, send no new images. Those in flight that succeed are yielded before the error is raised."""
        unsent = enumerate(requests)
        first_error = None
        in_flight: dict[Future[Any], tuple[int, JudgeRequest]] = {}
        self.client.cancelled.clear()
        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                while True:
                    free_slot_count = 0 if first_error else self.concurrency - len(in_flight)
                    for index, request in islice(unsent, free_slot_count):
                        in_flight[pool.submit(self.build_call(request))] = index, request
                    if not in_flight:
                        break
                    for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                        index, request = in_flight.pop(future)
                        if error := future.exception():
                            first_error = first_error or error
                            self.client.cancelled.set()
                        else:
                            yield {index: self.parse_response(request, future.result())}
            finally:
                self.client.cancelled.set()
        if first_error:
            raise first_error
