"""A loopback stub of `vllm serve` for testing failures. By default, it answers with a real tiny judge."""

import json
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from typing import override

import torch
from PIL import Image

from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.prompts.schema import Atom

MAX_LOGPROB_TOKEN_IDS = 128  # vLLM's limit, in its sampling_params.py


class Handler(BaseHTTPRequestHandler):
    @override
    def log_message(self, *_):
        pass

    def send_json(self, status, body, headers=()):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.send_json(200, {"data": [{"id": "served", "root": self.server.root}]})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if len(request["logprob_token_ids"]) > MAX_LOGPROB_TOKEN_IDS:
            return self.send_json(400, {"error": "too many logprob_token_ids"})
        with server.counter_lock:
            server.authorizations.append(self.headers["Authorization"])
            request_number = len(server.authorizations)
            server.in_flight_count += 1
            server.max_in_flight_count = max(server.max_in_flight_count, server.in_flight_count)
        with server.model_lock:
            reply = server.build_reply(request)
        with server.counter_lock:
            server.in_flight_count -= 1
        if response := server.inject_fault(request_number, reply):
            self.send_json(*response)  # Otherwise the connection closes without a response.


class FakeServer(ThreadingHTTPServer):
    def __init__(self, judge):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = str(judge)
        self.judge = load_judge(resolve_judge(str(judge), "plain"))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.counter_lock = threading.Lock()
        self.model_lock = threading.Lock()
        self.authorizations = []
        self.in_flight_count = 0
        self.max_in_flight_count = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @override
    def handle_error(self, *_):
        pass  # A client that timed out has disconnected.

    def inject_fault(self, request_number, reply):
        """Return the arguments of `send_json`, or None. Tests replace this method."""
        return 200, reply

    @torch.inference_mode()
    def build_reply(self, request):
        image_part, question = request["messages"][0]["content"]
        image = Image.open(BytesIO(b64decode(image_part["image_url"]["url"].removeprefix("data:image/png;base64,"))))
        start, _, end = question["text"].rpartition(" ")
        inputs = self.judge.prompt_encoder.build_inputs(image, Atom(start, "", "", end))
        logprobs = self.judge.model(**inputs).logits[0, -1].log_softmax(-1)
        first, *rest = (
            {"token": f"token_id:{token}", "logprob": float(logprobs[token])}
            for token in [int(logprobs.argmax()), *request["logprob_token_ids"]]
        )
        choice = {"logprobs": {"content": [first | {"top_logprobs": rest}]}}
        return {"choices": [choice], "usage": {"prompt_tokens": inputs["input_ids"].shape[1]}}
