"""Serve Soft-TIFA as a reward: one judge for many processes.

The server answers UniRL's POST /score, Flow-Factory's POST /compute, and this package's --backend server.
"""

import os
import signal
import socket
import sys
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from PIL import Image

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError
from aurora.common.hashing import hash_json
from geneval2.benchmarks.geneval2 import DATA_VARIABLE, load_prompts
from geneval2.judges import JudgeRequest, validate_finite
from geneval2.judges.backend_base import JudgeBackend
from geneval2.judges.backends import BACKENDS, create_backend
from geneval2.judges.flags import JudgeFlags
from geneval2.judges.loader import JudgeLoader
from geneval2.judges.spec import ModelBackendName, ServerInfo
from geneval2.prompts.schema import Atom, Prompt
from geneval2.serving.access import AccessPolicy, bind_socket, build_access_policy
from geneval2.serving.batcher import Batcher
from geneval2.serving.protocols import Mean, NativeProtocol, TrainerProtocols

WARM_UP_ATOMS = (Atom("Is the image black?", "Yes"), Atom("How many cats are in the image?", "one"))
# uvicorn's default of 5 s is shorter than a training step, so a client's request would race the connection's closing.
KEEP_ALIVE_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Options(JudgeFlags):
    port: int = 8000
    """The port to listen on. With 0, a free port is chosen and printed."""
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address needs a key in $GENEVAL2_API_KEY, or --allow-no-key."""
    allow_no_key: bool = False
    """Let anyone who can reach --host use the server. This is for clients that can't send a key."""
    reward: Mean = "gm"
    """Whether the reward is the geometric or the arithmetic mean of an image's atom scores."""
    benchmark_data: Path | None = None
    """A prompt file with the questions of custom prompts. Prompts in the benchmark's grammar need none."""


def main(options: Options) -> None:
    access = build_access_policy(options.host, options.allow_no_key)
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError(
            "The server needs FastAPI and uvicorn: install the serve extra, or pip install fastapi uvicorn."
        )
    if BACKENDS[options.backend].is_remote:
        local_names = ", ".join(name for name in get_args(ModelBackendName) if not BACKENDS[name].is_remote)
        raise InputError(f"The server loads its own judge, so --backend must be one of {local_names}.")
    prompt_file = options.benchmark_data or os.environ.get(DATA_VARIABLE)
    prompts = load_prompts(prompt_file) if prompt_file else []
    with bind_socket(access.host, options.port) as listener:
        run_server(options, prompts, access, listener)


def run_server(options: Options, prompts: Sequence[Prompt], access: AccessPolicy, listener: socket.socket) -> None:
    """Load the judge and serve until a signal arrives. The judge runs on the main thread, and uvicorn on another."""
    import uvicorn

    from geneval2.serving.app import create_app

    backend = create_backend(options.resolve_standalone_judge())
    backend.validate_atoms({atom for prompt in prompts for atom in prompt.atoms})
    server_info = _build_server_info(backend)
    with JudgeLoader(backend, options.batch_size).use_judge() as judge:
        [answers] = judge.score([JudgeRequest(Image.new("RGB", (256, 256)), WARM_UP_ATOMS)])
        validate_finite(answers, "a black image")

        batcher = Batcher(judge, backend.validate_atoms)
        trainers = TrainerProtocols(prompts, options.reward, server_info.fingerprint)
        app = create_app(access, batcher, trainers, NativeProtocol(server_info, backend.validate_atoms))
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS
        )
        server = uvicorn.Server(config)

        def stop_server(*_: Any) -> None:
            server.should_exit = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A further Ctrl-C ends the process immediately.

        def serve_requests() -> None:
            try:
                server.run([listener])  # This returns once every accepted request has its response.
            finally:
                batcher.close()

        signal.signal(signal.SIGTERM, stop_server)
        signal.signal(signal.SIGINT, stop_server)
        listener.listen(config.backlog)
        url = _format_url(listener)
        print(f"Serving Soft-TIFA {options.reward.upper()} from {server_info.format_judge()} at {url}", flush=True)
        threading.Thread(target=serve_requests, daemon=True).start()
        batcher.run_loop()
    if not server.should_exit:
        raise CheckFailed("The web server stopped unexpectedly. The cause is logged above.")


def _build_server_info(backend: JudgeBackend) -> ServerInfo:
    record = backend.spec.to_record()
    if Path(record.name).is_dir():  # Clients publish the record, so omit the path.
        record = replace(record, name=Path(record.name).resolve().name)
    fields = backend.get_cache_key_fields()
    if backend.spec.function and not backend.spec.has_explicit_version:
        fields = {**fields, "the process": uuid.uuid4().hex}  # Its weights may differ after a restart.
    return ServerInfo(record, hash_json(fields))


def _format_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
