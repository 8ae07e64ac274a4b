"""The reward server's queue, limits and access control, with a stub judge that tests can block or fail."""

import json
import socket
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import override

import pytest
import uvicorn
from PIL import Image

from aurora.common.errors import InputError
from benchmarks.servers import create_session, make_flow_factory_body, make_unirl_item, post_json
from geneval2 import SoftTIFA
from geneval2.judges import Answer, Judge
from geneval2.judges.spec import ServerInfo
from geneval2.serving import validation
from geneval2.serving.access import AccessPolicy, bind_socket, build_access_policy
from geneval2.serving.app import create_app
from geneval2.serving.batcher import Batcher
from geneval2.serving.protocols import NativeProtocol, TrainerProtocols
from tests import tiny

PROMPT = "a red car"
CUSTOM_PROMPT = {"prompt": "a kite", "vqa_list": [["Is it a kite?", "Yes"]]}
FAILING_WIDTH = 13
NAN_WIDTH = 14


class WidthJudge(Judge):
    """Scores an image by its width, in batches of four."""

    def __init__(self):
        self.batches = []
        self.unblocked = threading.Event()
        self.unblocked.set()

    @override
    def fits_in_batch(self, prepared):
        return len(prepared) <= 4

    @override
    def score(self, requests):
        self.batches.append([request.image.width for request in requests])
        assert self.unblocked.wait(60)
        if FAILING_WIDTH in self.batches[-1]:
            raise ValueError("/a/path/on/the/server")
        for image, atoms in requests:
            yield [Answer(float("nan") if image.width == NAN_WIDTH else image.width / 100, "Yes")] * len(atoms)


class Service:
    def __init__(self, key):
        self.judge = WidthJudge()
        self.batcher = Batcher(self.judge, lambda atoms: None)
        native = NativeProtocol(ServerInfo(tiny.OFFICIAL_RECORD, "fingerprint"), lambda atoms: None)
        trainers = TrainerProtocols([], "gm", "fingerprint")
        app = create_app(AccessPolicy("127.0.0.1", key), self.batcher, trainers, native)
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        listener = bind_socket("127.0.0.1", 0)
        listener.listen()
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        threading.Thread(target=self.server.run, args=([listener],), daemon=True).start()
        threading.Thread(target=self.batcher.run_loop, daemon=True).start()

    def post_images(self, *images):
        return post_json(f"{self.url}/score", make_score_body(*images))

    def send_raw_request(self, body, length):
        connection = socket.create_connection(self.address, timeout=60)
        head = f"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        return connection


@pytest.fixture
def service(request):
    service = Service(getattr(request, "param", ""))
    yield service
    service.judge.unblocked.set()
    service.server.should_exit = True
    service.batcher.close()


def encode_image(width, file_format="PNG"):
    buffer = BytesIO()
    Image.new("RGB", (width, 16)).save(buffer, file_format)
    return b64encode(buffer.getvalue()).decode()


def make_score_body(*images):
    return {"requests": [make_unirl_item(PROMPT, image) for image in images]}


def read_widths(response):
    return [round(100 * result["geneval2"]["vqascore"]) if result else None for result in response.json()["results"]]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("The condition was still false after 60 s.")


def test_queued_requests_are_prepared_and_batched(service):
    service.judge.unblocked.clear()
    with ThreadPoolExecutor(5) as clients:
        replies = [clients.submit(service.post_images, encode_image(20))]
        wait_until(lambda: service.judge.batches)
        replies += [clients.submit(service.post_images, encode_image(width)) for width in range(21, 25)]
        wait_until(lambda: len(service.batcher._prepared) == 4)
        service.judge.unblocked.set()
    assert [read_widths(reply.result()) for reply in replies] == [[width] for width in range(20, 25)]
    assert [len(batch) for batch in service.judge.batches] == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize("bad", [FAILING_WIDTH, NAN_WIDTH])
def test_failing_image_does_not_affect_batch(service, bad):
    service.judge.unblocked.clear()
    with ThreadPoolExecutor(2) as clients:
        clients.submit(service.post_images, encode_image(20))
        wait_until(lambda: service.judge.batches)
        reply = clients.submit(service.post_images, encode_image(21), encode_image(bad), encode_image(22))
        wait_until(lambda: len(service.batcher._prepared) == 3)
        service.judge.unblocked.set()
    assert read_widths(reply.result()) == [21, None, 22] and "/a/path" not in reply.result().text
    response = post_json(f"{service.url}/compute", make_flow_factory_body([PROMPT], [encode_image(bad)]))
    assert set(response.json()) == {"error"}


def test_disconnect_cancels_queued_items(service):
    service.judge.unblocked.clear()
    with ThreadPoolExecutor(1) as client:
        client.submit(service.post_images, encode_image(20))
        wait_until(lambda: service.judge.batches)
        body = json.dumps(make_score_body(*[encode_image(30)] * 12))
        with service.send_raw_request(body, len(body)):
            wait_until(lambda: service.batcher.queued_count == 13)
        wait_until(lambda: service.batcher.queued_count == 1)
        service.judge.unblocked.set()
    assert read_widths(service.post_images(encode_image(21))) == [21] and service.judge.batches == [[20], [21]]


def test_only_supported_image_bytes_are_accepted(service):
    Image.new("RGB", (40, 16)).save("local.png")
    path = str(Path("local.png").absolute())
    bad = [
        path,
        b64encode(path.encode()).decode(),
        f"{service.url}/health",
        encode_image(20, "EPS"),
        "",
        "\ud800",
        None,
    ]
    good = [encode_image(20, "JPEG"), encode_image(21, "WEBP"), f"data:image/png;base64,{encode_image(22)}"]
    response = service.post_images(*bad, *good)
    assert read_widths(response) == [None] * len(bad) + [20, 21, 22]
    assert all(error["geneval2"] for error in response.json()["errors"][: len(bad)])

    body = make_score_body(encode_image(20), encode_image(21))
    body["requests"][0]["history"][0]["video_path"] = path
    body["requests"][1]["required_rewards"].append("pickscore")
    response = post_json(f"{service.url}/score", body)
    assert read_widths(response) == [None, 21] and list(response.json()["errors"][1]) == ["pickscore"]


def test_identities_echo_each_request_and_state_the_scorer_version(service):
    version = create_session().get(f"{service.url}/health").json()["scorer_version"]
    identity = {"request_id": "r", "sample_id": "s", "group_id": "g", "source_rank": 0, "policy_version": 3}
    identity["idempotency_key"] = "k"
    body = make_score_body(encode_image(20), encode_image(21), "not an image", encode_image(23))
    for item, pinned_version in zip(body["requests"], [None, version, version, "other"], strict=True):
        item.update(identity, scorer_version=pinned_version)
    response = post_json(f"{service.url}/score", body)
    assert response.json()["identities"] == [identity | {"scorer_version": version}] * 4
    assert read_widths(response) == [20, 21, None, None]
    assert version in response.json()["errors"][3]["geneval2"]


def test_scorer_version_depends_on_the_mean_and_the_judge():
    settings = [("gm", "judge-a"), ("am", "judge-a"), ("gm", "judge-b")]
    assert len({TrainerProtocols([], *setting).scorer_version for setting in settings}) == 3


def test_misplaced_vqa_list_is_an_error_for_its_item(service):
    questions = {"vqa_list": CUSTOM_PROMPT["vqa_list"]}
    body = make_score_body(*map(encode_image, range(20, 25)))
    body["requests"][0].update(questions)
    body["requests"][1]["history"][0].update(questions)
    body["requests"][2]["metadata"] = {"extra": questions}
    body["requests"][3]["vqa_list"] = None
    response = post_json(f"{service.url}/score", body)
    assert read_widths(response) == [None, None, None, 23, 24]
    assert all("metadata.vqa_list" in error["geneval2"] for error in response.json()["errors"][:3])
    assert read_widths(post_json(f"{service.url}/score", make_score_body(encode_image(20)) | questions)) == [None]
    body = make_flow_factory_body([PROMPT], [encode_image(20)]) | {"metadata": [questions]}
    assert "would be ignored" in post_json(f"{service.url}/compute", body).json()["error"]


@pytest.mark.parametrize("body", [[], {}, {"requests": 3, "prompt": "a"}, {"prompt": [PROMPT], "image": []}])
def test_malformed_request_returns_error(service, body):
    for path, status in (("/score", 400), ("/compute", 200), ("/v1/answers", 400)):
        response = post_json(service.url + path, body)
        assert (response.status_code, set(response.json())) == (status, {"error"})


@pytest.mark.parametrize(
    ("limit", "status"),
    [
        *((name, 413) for name in ("BODY_BYTES", "REQUEST_IMAGES", "PIXELS", "PROMPT_CHARACTERS", "QUESTIONS")),
        *((name, 413) for name in ("QUESTION_CHARACTERS", "ANSWER_CHARACTERS")),
        *((name, 429) for name in ("BUFFERED_BYTES", "QUEUED_IMAGES")),
    ],
)
def test_request_over_limit_is_rejected(service, monkeypatch, limit, status):
    images = [encode_image(20)] * 2
    with monkeypatch.context() as patch:
        patch.setattr(validation, f"MAX_{limit}", 1)
        assert service.post_images(*images).status_code == status
        assert post_json(f"{service.url}/compute", make_flow_factory_body([PROMPT] * 2, images)).status_code == status
    assert not service.judge.batches and read_widths(service.post_images(*images)) == [20, 20]


def test_oversized_image_does_not_affect_request(service, monkeypatch):
    monkeypatch.setattr(validation, "MAX_PIXELS", 20 * 16)
    assert read_widths(service.post_images(encode_image(21), encode_image(20))) == [None, 20]


def test_body_size_and_read_time_are_limited(service, monkeypatch):
    with service.send_raw_request("", validation.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12).endswith(b"413")
    monkeypatch.setattr(validation, "MAX_BODY_BYTES", 1000)
    monkeypatch.setattr(validation, "MAX_BUFFERED_BYTES", 1500)
    chunks = (b" " * 400 for _ in range(3))
    response = create_session().post(f"{service.url}/score", chunks, headers={"Content-Type": "application/json"})
    assert response.status_code == 413
    assert [read_widths(service.post_images(encode_image(20))) for _ in range(10)] == [
        [20]
    ] * 10  # Buffered bytes are released.
    monkeypatch.setattr(validation, "READ_TIMEOUT_SECONDS", 0.05)
    with service.send_raw_request("{", 100) as connection:
        assert connection.recv(12).endswith(b"408")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": None}, 415),
        ({"Host": "page.invalid:8000"}, 403),
        ({"Host": "127.0.0.1.page.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "[::1]:8000", "Content-Type": "Application/JSON; charset=utf-8"}, 200),
    ],
)
def test_browser_requests_are_rejected(service, headers, status):
    body = json.dumps(make_score_body(encode_image(20)))
    response = create_session().post(
        f"{service.url}/score", body, headers={"Content-Type": "application/json"} | headers
    )
    assert (response.status_code, bool(service.judge.batches)) == (status, status == 200)


@pytest.mark.parametrize("service", ["s3cret"], indirect=True)
def test_api_key_protects_every_route(service, monkeypatch):
    assert service.post_images(encode_image(20)).status_code == 401
    for key in ("Bearer s3cre", "Bearer s3crét", ""):
        assert create_session().get(f"{service.url}/health", headers={"Authorization": key}).status_code == 401
    monkeypatch.setenv("GENEVAL2_API_KEY", "wrong")
    with pytest.raises(InputError, match="401.*GENEVAL2_API_KEY"):
        SoftTIFA(backend="server", server=service.url)
    monkeypatch.setenv("GENEVAL2_API_KEY", "s3cret")
    [score] = SoftTIFA(backend="server", server=service.url).score([Image.new("RGB", (20, 16))], [CUSTOM_PROMPT])
    assert score.atoms == (0.2,)


def test_non_loopback_host_needs_key_or_flag(monkeypatch):
    monkeypatch.delenv("GENEVAL2_API_KEY", raising=False)
    assert build_access_policy("0.0.0.0", allow_no_key=True).api_key == ""
    monkeypatch.setenv("GENEVAL2_API_KEY", "s3cret\n")
    assert build_access_policy("0.0.0.0", allow_no_key=False).api_key == "s3cret"
    with pytest.raises(InputError, match="Drop one"):
        build_access_policy("0.0.0.0", allow_no_key=True)
