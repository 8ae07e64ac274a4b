"""Logging, exit statuses, out-of-memory retries, Hub errors and multi-value JSON."""

import logging
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from aurora.common.cli import run_with_exit_status
from aurora.common.distributed import DistributedContext
from aurora.common.errors import CheckFailed, InputError, RetryableError
from aurora.common.hub import translate_hub_errors
from aurora.common.logs import PACKAGE_LOGGERS, ImageProgress, create_progress_bar, log_to_stderr
from aurora.common.memory import retry_on_out_of_memory, run_with_batch_backoff, suppress_out_of_memory
from aurora.common.tables import parse_json_records, read_json_values


def raise_error(error):
    raise error


@pytest.mark.parametrize(("error_type", "expected"), [(CheckFailed, 1), (InputError, 2), (RetryableError, 2)])
def test_error_maps_to_exit_status(capsys, error_type, expected):
    assert run_with_exit_status(lambda: raise_error(error_type("the cause"))) == expected
    assert capsys.readouterr().err.endswith(": the cause\n")


@pytest.mark.parametrize("name", ["aurora.module", "geneval2.module", "evals.module", "__main__"])
def test_command_logs_info_to_stderr(capsys, name):
    def write_messages():
        logging.getLogger(name).debug("hidden")
        logging.getLogger(name).info("%d%% done", 50)

    assert run_with_exit_status(write_messages) == 0
    assert capsys.readouterr() == ("", "50% done\n")


def test_nested_blocks_and_a_root_handler_do_not_duplicate_messages(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    with log_to_stderr():
        with log_to_stderr():
            logging.getLogger("evals").info("inner")
        logging.getLogger("evals").info("outer")
    assert capsys.readouterr().err == "inner\nouter\n"


def test_failed_command_restores_the_loggers():
    def get_states():
        return [(each.level, each.propagate, list(each.handlers)) for each in map(logging.getLogger, PACKAGE_LOGGERS)]

    expected = get_states()
    run_with_exit_status(lambda: raise_error(InputError()))
    assert get_states() == expected


def test_command_keeps_the_callers_log_level(capsys, caplog):
    caplog.set_level(logging.ERROR, "evals")
    run_with_exit_status(lambda: logging.getLogger("evals.module").warning("hidden"))
    assert capsys.readouterr().err == ""


def test_log_message_clears_the_progress_bar(capsys):
    with log_to_stderr(), ImageProgress("Judging", 4):
        logging.getLogger("evals").info("a message")
    assert "\ra message\n" in capsys.readouterr().err


def test_unconfigured_caller_sees_bars_and_warnings(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    list(create_progress_bar(range(2), "Hashing", delay=0))
    logging.getLogger("evals.module").warning("a caveat")
    stderr = capsys.readouterr().err
    assert "Hashing" in stderr
    assert "a caveat" in stderr


@pytest.mark.parametrize(("name", "level"), [*((name, "WARNING") for name in PACKAGE_LOGGERS), (None, "ERROR")])
def test_silenced_logger_hides_bars(capsys, caplog, name, level):
    caplog.set_level(level, name)
    assert list(create_progress_bar(range(2), "Hashing", delay=0)) == [0, 1]
    with ImageProgress("Judging", 2) as progress:
        progress.add_completed()
    assert capsys.readouterr().err == ""


def test_backoff_halves_the_batch_and_processes_each_item_once(caplog):
    def sum_batch(batch):
        if batch[0] > 0 and len(batch) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return sum(batch)

    results = list(run_with_batch_backoff(sum_batch, list(range(9)), 4))
    assert results == [([0, 1, 2, 3], 6), ([4, 5], 9), ([6, 7], 13), ([8], 8)]
    assert caplog.messages == ["Out of memory at batch size 4. Continuing with 2."]


def test_backoff_raises_if_one_item_does_not_fit():
    with pytest.raises(MemoryError):
        list(run_with_batch_backoff(lambda _: raise_error(MemoryError()), [0, 1, 2], 3))


def test_only_out_of_memory_errors_are_retried_or_suppressed():
    with pytest.raises(RuntimeError, match="shape"):
        retry_on_out_of_memory(lambda: raise_error(RuntimeError("bad shape")), lambda: pytest.fail("retried"))
    with pytest.raises(RuntimeError, match="shape"), suppress_out_of_memory():
        raise RuntimeError("bad shape")
    with suppress_out_of_memory():
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


def test_dead_process_is_retryable(monkeypatch):
    monkeypatch.setattr("torch.distributed.all_gather_object", lambda *_: raise_error(RuntimeError("closed by peer")))
    with pytest.raises(RetryableError, match="has died"):
        DistributedContext(size=2).all_gather(lambda: None)


@pytest.mark.parametrize(("status", "expected"), [(404, InputError), (429, RetryableError), (503, RetryableError)])
def test_hub_status_decides_the_error_type(status, expected):
    response = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1"))
    with pytest.raises(expected, match="Can't fetch the judge"), translate_hub_errors("the judge"):
        raise HfHubHTTPError("failed", response=response)


def test_hub_timeout_is_retryable():
    with pytest.raises(RetryableError), translate_hub_errors("the judge"):
        raise FileNotFoundError("not in the cache") from TimeoutError()


@pytest.mark.parametrize(
    "text", ['{"a": 1}\n\n{"a": 2}\n', '[{"a": 1},\n{"a": 2}]', '{\n "a": 1\n}\n{\n "a": 2\n}', '{"a":1}\ufeff{"a":2}']
)
def test_json_layouts_give_the_same_records(text):
    assert [value for _, value in parse_json_records(Path("a.json"), text)] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(("line", "message"), [('{"a": 1, "a": 2}', "has the key 'a' twice"), ("{", "is not valid")])
def test_json_error_names_its_line_after_a_title(line, message):
    Path("a.jsonl").write_text(f'My prompts\n{{"a": 1}}\n\n{line}')
    with pytest.raises(InputError, match=f"line 4 {message}"):
        read_json_values(Path("a.jsonl"), "")
