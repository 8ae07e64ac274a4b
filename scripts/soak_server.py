"""Soak-test the reward server on loopback with valid requests, invalid requests and clients that disconnect early.

The test fails on any wrong score, on a score for an invalid item, or if the server's memory grows.
"""

import json
import random
import select
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import log
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed
from aurora.common.files import write_json
from benchmarks.judge import make_block_image
from benchmarks.servers import get_json, make_flow_factory_body, make_unirl_item, post_json, start_reward_server
from geneval2 import SoftTIFA
from geneval2.judges.remote.connection import encode_png_base64
from geneval2.prompts.schema import Atom, Prompt
from geneval2.serving.validation import MAX_QUESTIONS
from geneval2.synthetic.grammar import generate_prompts

CLIENT_COUNT = 8
CASE_COUNT = 48
TOLERANCE = 1e-4  # On the absolute difference of log rewards.
MAX_GROWTH = 1.05  # The limit on the ratio of median memory in the last fifth of the requests to that in the second.
# The relative frequency of each kind of request. The names are keys in results/server-soak.json.
KINDS = {"score": 40, "compute": 30, "bad item": 10, "bad compute": 4, "not JSON": 3, "too large": 3, "hang up": 10}


@dataclass(frozen=True)
class Options:
    judge: Path
    """The directory of a small judge."""
    requests: int = 5000
    out: Path = Path("results/server-soak.json")


class Case(NamedTuple):
    prompt: Prompt
    image: str
    reward: float  # The expected reward, from the plain backend in this process.


def make_cases(judge: Path, count: int) -> list[Case]:
    prompts = generate_prompts(count)
    images = [make_block_image(seed, 64 + 32 * (seed % 3)) for seed in range(count)]
    scores = SoftTIFA(judge, backend="plain").score(images, prompts)
    return [Case(score.prompt, encode_png_base64(image), score.gm) for image, score in zip(images, scores, strict=True)]


def check_reply(condition: bool, reply: object) -> None:
    if not condition:
        raise CheckFailed(f"The server gave a wrong reply: {reply!r:.300}")


@dataclass
class SoakClient:
    url: str
    cases: Sequence[Case]
    differences: list[float] = field(default_factory=list)

    def send_request(self, request_index: int) -> str:
        """Send one request, check its reply, and return its kind."""
        rng = random.Random(request_index)
        [kind] = rng.choices(list(KINDS), list(KINDS.values()))
        case = rng.choice(self.cases)
        text = case.prompt.text
        valid_item = make_unirl_item(text, case.image, rng.choice([case.prompt.atoms, None]))
        if kind == "score":
            reply = post_json(f"{self.url}/score", {"requests": [valid_item]}).json()
            check_reply(reply["errors"] == [{}], reply)
            self.check_reward(reply["results"][0]["geneval2"]["vqascore"], case)
        elif kind == "compute":
            reply = post_json(f"{self.url}/compute", make_flow_factory_body([text], [case.image])).json()
            check_reply(set(reply) == {"rewards"}, reply)
            self.check_reward(reply["rewards"][0], case)
        elif kind == "bad item":
            reply = post_json(
                f"{self.url}/score", {"requests": [rng.choice(make_invalid_items(case, request_index)), valid_item]}
            ).json()
            check_reply(
                reply["results"][0] == {} and [bool(error) for error in reply["errors"]] == [True, False], reply
            )
            self.check_reward(reply["results"][1]["geneval2"]["vqascore"], case)
        elif kind == "bad compute":
            reply = post_json(
                f"{self.url}/compute", make_flow_factory_body([text], [truncate_image(case.image)])
            ).json()
            check_reply(set(reply) == {"error"}, reply)
        elif kind == "not JSON":
            with self.open_request(b'{"requests": [', 14) as connection:
                status = connection.recv(12)
            check_reply(status.endswith(b"400"), status)
        elif kind == "too large":
            item = make_unirl_item(text, case.image, case.prompt.atoms[:1] * (MAX_QUESTIONS + 1))
            response = post_json(f"{self.url}/score", {"requests": [item]})
            check_reply(response.status_code == 413, response.text)
        else:
            self.disconnect_early(case, request_index, rng)
        return kind

    def check_reward(self, reward: float, case: Case) -> None:
        self.differences.append(abs(log(reward) - log(case.reward)))
        check_reply(self.differences[-1] < TOLERANCE, f"reward {reward}, expected {case.reward}")

    def open_request(self, body: bytes, declared_length: int) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port), timeout=600)
        head = "POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {declared_length}\r\n\r\n".encode() + body)
        return connection

    def disconnect_early(self, case: Case, request_index: int, rng: random.Random) -> None:
        """Disconnect partway through the body, or while waiting for the reply. The question is new to the server."""
        item = make_unirl_item(case.prompt.text, case.image, [Atom(f"Is this image number {request_index}?", "Yes")])
        body = json.dumps({"requests": [item] * 3}).encode()
        with self.open_request(rng.choice([body, body, body[:100]]), len(body)) as connection:
            select.select([connection], [], [], rng.uniform(0, 0.1))


def truncate_image(image: str) -> str:
    """Return the first half of a base64 image. The header stays valid, so only decoding fails."""
    return image[: len(image) // 8 * 4]


def make_invalid_items(case: Case, request_index: int) -> list[dict[str, Any]]:
    text = case.prompt.text
    return [
        make_unirl_item(text, truncate_image(case.image)),
        make_unirl_item(text, "not base64!"),
        make_unirl_item(f"prompt number {request_index}, which has no questions", case.image),
        make_unirl_item(text, case.image, [Atom(f"How many of {request_index} are there?", "Yes")]),
        make_unirl_item(text, case.image, [Atom(f"Is <|image_pad|> number {request_index}?", "Yes")]),
        {"history": []},
    ]


def run_soak_test(url: str, server: psutil.Process, cases: Sequence[Case], request_count: int) -> dict[str, Any]:
    client = SoakClient(url, cases)
    kinds: Counter[str] = Counter()
    memory = []
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for kind in executor.map(client.send_request, range(request_count)):
            kinds[kind] += 1
            memory.append(server.memory_info().rss)
    fifths = [memory[part * request_count // 5 : (part + 1) * request_count // 5] for part in range(5)]
    health = get_json(f"{url}/health")
    return {
        "requests": request_count,
        "clients": CLIENT_COUNT,
        "kinds": dict(kinds),
        "scores_checked": len(client.differences),
        "largest_log_difference": max(client.differences),
        "median_megabytes_by_fifth": [round(median(fifth) / 1e6, 1) for fifth in fifths],
        "server": {key: health[key] for key in ("batches", "judged", "dropped")},
    }


def main(options: Options) -> None:
    with start_reward_server(options.judge) as server:
        cases = make_cases(options.judge, CASE_COUNT)
        record = run_soak_test(server.url, psutil.Process(server.process.pid), cases, options.requests)
        server.process.terminate()
        record["exit_status"] = server.process.wait(120)
    write_json(options.out, record)
    print(json.dumps(record, indent=2))
    _, warm_megabytes, *_, final_megabytes = record["median_megabytes_by_fifth"]
    if final_megabytes > MAX_GROWTH * warm_megabytes:
        raise CheckFailed(f"The server's memory grew from {warm_megabytes} MB to {final_megabytes} MB.")
    if record["exit_status"]:
        raise CheckFailed(f"The server exited with status {record['exit_status']} on SIGTERM.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
