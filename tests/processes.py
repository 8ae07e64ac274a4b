"""Run commands in killable processes, forked from a server that has preloaded the slow imports."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
from functools import partial
from importlib.util import find_spec
from multiprocessing import forkserver
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def _run_module(module, args, working_directory, environment, threads, prepare):
    import torch

    os.chdir(working_directory)
    os.environ.update(environment)
    torch.set_num_threads(threads)
    if prepare:
        prepare()
    sys.argv = [module, *args]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def start_process(module, *args, environment=(), prepare=None):
    """Start `python -m module args`. The child first calls `prepare`, which must be picklable."""
    import torch

    arguments = (module, [str(arg) for arg in args], Path.cwd(), dict(environment), torch.get_num_threads(), prepare)
    process = _CONTEXT.Process(target=_run_module, args=arguments, daemon=True)
    process.start()
    return process


def start_fork_server():
    """Start the fork server now, before other code starts it with a shorter preload list."""
    forkserver.ensure_running()


def wait_for_exit(process, timeout_seconds=240):
    """Return the exit status, or None after killing the process and its descendants at the timeout."""
    process.join(timeout_seconds)
    status = process.exitcode
    if status is None:
        for descendant in psutil.Process(process.pid).children(recursive=True):
            descendant.kill()
        process.kill()
    return status


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def send_signal_after_calls(target, call_count, signal_number):
    """Send this process a signal after `call_count` calls of the function with the dotted name `target`."""
    from pkgutil import resolve_name

    owner, _, name = target.rpartition(".")
    original = getattr(resolve_name(owner), name)
    calls = []

    def call_and_count(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(None)
        if len(calls) == call_count:
            os.kill(os.getpid(), signal_number)
        return result

    setattr(resolve_name(owner), name, call_and_count)


def block_exit():
    """Keep this process alive after its command, so that a kill never races its exit."""
    sys.exit = lambda _: signal.pause()


def redirect_output(descriptor, path):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)


def limit_file_size(size):
    """Simulate a full disk: a write past `size` bytes is partial, and raises OSError."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _build_torchrun_flags(process_count):
    addresses = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    return ["--nproc-per-node", process_count, *addresses, "--master-port", find_free_port()]


def build_torchrun_command(process_count, module, *args):
    """Return a torchrun command line that uses only loopback."""
    flags = _build_torchrun_flags(process_count)
    return [sys.executable, "-m", "torch.distributed.run", *map(str, [*flags, "-m", module, *args])]


def _prepare_torchrun(output_directory):
    multiprocessing.current_process().daemon = False  # A daemonic process can't start workers.
    redirect_output(1, output_directory / "stdout")
    redirect_output(2, output_directory / "stderr")


def run_torchrun(process_count, program, *args):
    """Run a module, or the script at a Path, under torchrun on loopback, and return a CompletedProcess with its text.

    torchrun forks its workers, so they inherit the fork server's imports. New interpreters take 15 s each.
    """
    script = program.absolute() if isinstance(program, Path) else find_spec(program).origin
    arguments = [*_build_torchrun_flags(process_count), "--start-method", "fork", "--run-path", script, *args]
    with TemporaryDirectory() as directory:
        prepare = partial(_prepare_torchrun, Path(directory))
        process = start_process("torch.distributed.run", *arguments, environment=LOOPBACK_ENVIRONMENT, prepare=prepare)
        status = wait_for_exit(process)
        return CompletedProcess(
            arguments, status, *(Path(directory, name).read_text() for name in ("stdout", "stderr"))
        )


LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
