"""Launchers for the reward server and `vllm serve` on loopback, and builders of the requests that trainers send."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import requests

from aurora.common.errors import CheckFailed
from geneval2.judges.remote.connection import API_KEY_VARIABLE
from geneval2.prompts.schema import Atom

VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_API_KEY": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def make_vllm_environment(device: str) -> dict[str, str]:
    """On a CPU, vLLM would otherwise reserve most of the memory, and bind its threads to all cores but one."""
    cpu_defaults = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"} if device == "cpu" else {}
    return cpu_defaults | dict(os.environ) | VLLM_ENVIRONMENT


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[str]


def create_session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # Ignore proxy settings, because all requests go to loopback.
    return session


def post_json(url: str, body: Any) -> requests.Response:
    with create_session() as client:
        return client.post(url, json=body, timeout=600)


def get_json(url: str) -> Any:
    with create_session() as client:
        return client.get(url, timeout=60).json()


def make_unirl_item(prompt: str, image: str, atoms: Sequence[Atom] | None = None) -> dict[str, Any]:
    metadata = {"vqa_list": [[atom.question, atom.answer] for atom in atoms]} if atoms else None
    return {"history": [{"text": prompt, "image_b64": image}], "required_rewards": ["geneval2"], "metadata": metadata}


def make_flow_factory_body(prompts: Sequence[str], images: Sequence[str]) -> dict[str, Any]:
    return {"prompt": prompts, "image": images, "video": None, "condition_images": None, "condition_videos": None}


@contextmanager
def start_reward_server(judge: Path, *flags: object, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "geneval2.serve", "--judge", str(judge), "--port", "0", *map(str, flags)]
    variables = os.environ | {API_KEY_VARIABLE: ""} | dict(environment or {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            assert process.stdout
            ready_line = process.stdout.readline()
            if not ready_line:
                raise CheckFailed("The reward server didn't start. See its error output above.")
            yield Server(ready_line.split()[-1], process)
        finally:
            process.kill()


@contextmanager
def start_vllm_server(python: str, judge: Path, device: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", str(judge)]
    command += ["--served-model-name", "judge", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--max-model-len", "2048", "--enable-prefix-caching", "--generation-config", "vllm"]
    command += ["--mm-processor-kwargs", '{"max_pixels": 65536}', "--limit-mm-per-prompt", '{"image": 1, "video": 0}']
    variables = make_vllm_environment(device)
    if device == "cpu":  # The same settings as --backend vllm.
        command += ["--dtype", "float32", "--enforce-eager", "--block-size", "32"]
    process = subprocess.Popen(command, env=variables, stdout=sys.__stderr__, text=True, start_new_session=True)
    try:
        while not _is_responding(f"{url}/v1/models"):
            if process.poll() is not None:
                raise CheckFailed(f"vLLM failed under {python}. Set --vllm-python to a Python that has vLLM.")
            time.sleep(0.5)
        yield Server(url, process)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_responding(url: str) -> bool:
    try:
        return bool(get_json(url))
    except requests.ConnectionError:
        return False
