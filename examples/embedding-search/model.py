"""Serves all-MiniLM-L6-v2 on loopback, with as much of OpenAI's embeddings API as memwal uses."""

import argparse
import contextlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

MODEL = "all-MiniLM-L6-v2"
REPOSITORY = f"Xenova/{MODEL}"
TRUNCATION = Truncation(max_length=256)


class Model:
    def __init__(self) -> None:
        tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
        weights = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self.tokenizer = Tokenizer.from_file(tokenizer).compile()
        self.session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])

    def embed(self, text: str) -> list[float]:
        """The mean of the tokens' vectors, scaled to a length of 1."""
        tokens = self.tokenizer.encode(text, padding=None, truncation=TRUNCATION)
        ids = np.array([tokens.ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = self.session.run(None, inputs)[0][0].mean(axis=0)
        return (mean / np.linalg.norm(mean)).tolist()


class Handler(BaseHTTPRequestHandler):
    model: Model

    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            name, given = request["model"], request["input"]
        except (KeyError, TypeError, ValueError):
            return self.refuse(400, "the body must be JSON with `model` and `input`")
        if self.path != "/v1/embeddings" or name != MODEL:
            return self.refuse(404, f"there is only {MODEL}, at /v1/embeddings")
        texts = given if isinstance(given, list) else [given]
        if not all(isinstance(text, str) for text in texts):
            return self.refuse(400, "`input` must be a text or a list of texts")
        data = [
            {"object": "embedding", "index": index, "embedding": self.model.embed(text)}
            for index, text in enumerate(texts)
        ]
        self.answer(200, {"object": "list", "model": MODEL, "data": data})

    def refuse(self, status: int, message: str) -> None:
        self.answer(status, {"error": {"message": message}})

    def answer(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080, help="0 takes a free one")
    port = parser.parse_args().port
    Handler.model = Model()
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
