"""Prompts, and the servers' answers to them."""

import json
import random
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

from processes import HOST, Failure, Process

MODEL_NAME = "model"
# A whole number of pages, blocks and chunks in every framework, and the least that SGLang fetches.
PASSAGE_TOKENS = 256
# Float32 keys and values of 30 layers, each with 3 heads of 64.
PASSAGE_BYTES = PASSAGE_TOKENS * 4 * 2 * 30 * 3 * 64
ANSWER_TOKENS = 8
# A prefix that is loaded instead of computed changes the order of sums.
LOGPROB_TOLERANCE = 1e-3
ANSWER_SECONDS = 300

Prompt = tuple[int, ...]


def prompt(*passages: int) -> Prompt:
    """Seeded random tokens, and then the first few again, so that the model looks back at them."""
    words = range(1000, 20000)
    text = [it for seed in passages for it in random.Random(seed).sample(words, PASSAGE_TOKENS)]
    return (*text, *text[:4])


@dataclass(frozen=True)
class Answer:
    prompt: Prompt
    tokens: list[str]
    logprobs: list[float]
    cached_tokens: int
    seconds: float

    def agrees_with(self, other: "Answer") -> bool:
        return self.tokens == other.tokens and all(
            abs(ours - theirs) <= LOGPROB_TOLERANCE
            for ours, theirs in zip(self.logprobs, other.logprobs, strict=True)
        )


@dataclass(frozen=True)
class Server:
    """An inference server, and whatever runs beside it on its host."""

    port: int
    process: Process
    sidecars: tuple[Process, ...] = ()

    def wait(self) -> None:
        """The first answer is slow, and this one is too short to be cached."""
        self.process.wait_for_port(self.port)
        self.ask(prompt(0)[:4])

    def ask(self, prompt: Prompt, extra: Mapping[str, Any] | None = None) -> Answer:
        body = {
            "model": MODEL_NAME,
            "prompt": prompt,
            "max_tokens": ANSWER_TOKENS,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": 0,
            **(extra or {}),
        }
        request = urllib.request.Request(
            f"http://{HOST}:{self.port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        start = time.monotonic()
        try:
            with urllib.request.urlopen(request, timeout=ANSWER_SECONDS) as response:
                reply = json.load(response)
        except (OSError, HTTPException) as error:
            raise Failure(f"a request failed ({error}): see {self.process.log}") from error
        output = reply["choices"][0]["logprobs"]
        details = reply["usage"].get("prompt_tokens_details") or {}
        return Answer(
            prompt,
            output["tokens"],
            output["token_logprobs"],
            details.get("cached_tokens", 0),
            time.monotonic() - start,
        )
