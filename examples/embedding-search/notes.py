"""Posts notes with their embeddings, and at once finds them by meaning, by words and by both."""

import argparse
import os
import sys
from typing import Any

import numpy as np
import onnxruntime
import requests
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
TRUNCATION = Truncation(max_length=256)
NOTES = {
    1: "Knead the dough, let it rise overnight and bake it in a hot oven.",
    2: "The night train to Vienna leaves from platform nine.",
    3: "Error E4012 means that the disk is full.",
    4: "Our cat sleeps on the windowsill all afternoon.",
}
NEW_NOTE = {5: "The puppy needs a walk and fresh water twice a day."}


class Model:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
        weights = hf_hub_download(MODEL, "onnx/model.onnx")
        self.session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])

    def embed(self, text: str) -> list[float]:
        """The mean of the tokens' vectors. Cosine distance makes its length irrelevant."""
        tokens = self.tokenizer.encode(text, padding=None, truncation=TRUNCATION)
        ids = np.array([tokens.ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        return self.session.run(None, inputs)[0][0].mean(axis=0).tolist()


class Notes:
    def __init__(self, url: str) -> None:
        self.url, self.model = f"{url}/api/v1/tables/notes", Model()

    def post(self, route: str, body: object) -> Any:
        headers = {"x-api-key": os.environ["MEMWAL_TOKEN"]} if "MEMWAL_TOKEN" in os.environ else {}
        answer = requests.post(f"{self.url}/{route}", json=body, headers=headers, timeout=60)
        if not answer.ok:
            sys.exit(f"memwal answers {answer.status_code}: {answer.text}")
        return answer.json()

    def write(self, notes: dict[int, str]) -> None:
        rows = [{"id": n, "text": t, "embedding": self.model.embed(t)} for n, t in notes.items()]
        self.post("rows", rows)

    def find(self, by: str, question: str) -> None:
        search: dict[str, object] = {"k": 1, "columns": ["text"]}
        if by in ("meaning", "both"):
            search["vector"] = self.model.embed(question)
        if by in ("words", "both"):
            search["text"] = question
        hits = self.post("search", search)["rows"]
        print(f"{question} (by {by}): {hits[0]['text'] if hits else 'nothing'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="memwal's address")
    notes = Notes(parser.parse_args().url)

    notes.write(NOTES)
    notes.find("meaning", "making bread")
    notes.find("words", "E4012")
    notes.find("both", "railway to Vienna")

    notes.write(NEW_NOTE)
    notes.find("words", "dog care")
    notes.find("meaning", "dog care")


if __name__ == "__main__":
    main()
