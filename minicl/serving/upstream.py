"""Have vLLM or llama.cpp's llama-server generate the answer, with the adapter that was chosen."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from ..core.messages import MiniclError, warn
from ..data.tokenizing import ExampleTokenizer
from ..export.writers import adapter_names, check_adapter, check_exportable
from ..inference.routing import BASE
from ..store.run import Run
from .batching import Job
from .protocol import ApiError, Json, Progress

LONGEST_LINE = 1 << 20
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what reading a bad reply raises


class Upstream:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = urlsplit(url), timeout
        if self.url.scheme not in ("http", "https") or not self.url.hostname or self.url.username:
            raise MiniclError("--upstream takes a URL such as http://127.0.0.1:8080.")
        # For each adapter, and None for the base model: the fields that select it in a request.
        self.offered: dict[str | None, Json] = {}
        self.adapters: list[str] = []  # the name of each branch's adapter
        self.trusted: dict[str, str] = {}  # names without a version, by the version they stand for

    @contextmanager
    def open(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        kind = HTTPSConnection if self.url.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("MINICL_UPSTREAM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        path = self.url.path.rstrip("/").removesuffix("/v1") + path
        try:
            with closing(kind(self.url.netloc, timeout=self.timeout)) as connection:
                content = body and json.dumps(body).encode()
                connection.request("POST" if body else "GET", path, content or None, headers)
                with connection.getresponse() as response:
                    yield response
        except (OSError, HTTPException, *MALFORMED) as error:
            self.offered = {}  # it may come back with other adapters
            if isinstance(error, TimeoutError):
                raise ApiError(504, f"The upstream was silent for {self.timeout:g} s.") from None
            cause = error if isinstance(error, OSError | MiniclError) else "its reply is malformed"
            raise ApiError(502, f"The upstream server failed: {cause}.") from None

    def refresh(self) -> dict[str | None, Json]:
        offered: dict[str | None, Json] = {}
        with self.open("/lora-adapters") as response:
            if response.status == 200:  # only llama-server has this route
                listed = {PureWindowsPath(x["path"]).stem: x["id"] for x in json.load(response)}
                for name in (None, *listed):
                    lora = [{"id": id, "scale": float(x == name)} for x, id in listed.items()]
                    offered[name] = {"lora": lora}
        if not offered:
            with self.open("/v1/models") as response:
                for model in json.load(successful(response))["data"]:
                    offered[model["id"]] = {"model": model["id"]}
                    offered.setdefault(None, {"model": model.get("parent") or model["id"]})
        self.offered = offered
        return offered

    def adopt(self, run: Run) -> None:
        """Check that the upstream can answer as this model would, and use its adapters from now."""
        network, manifest = run.network, run.manifest
        renames = any(record.definition.renamed for record in manifest.tasks)
        try:
            if network.backbone.is_encoder_decoder or network.settings.quantize or renames:
                raise MiniclError("It needs a decoder, without --quantize or renamed labels.")
            check_exportable(run, None)
            check_adapter(network)
        except MiniclError as error:
            raise MiniclError(f"This run can be served only without --upstream. {error}") from None
        offered, names = self.refresh(), adapter_names(run)
        for name in names:
            plain = name.rpartition("-")[0]
            if name not in offered and plain in offered and not self.adapters:
                warn(f"The upstream's adapter {plain} may be out of date, since it is not {name}.")
                self.trusted[name] = plain
            if name not in offered and self.trusted.get(name) not in offered.keys() - {None}:
                raise MiniclError(
                    f"The upstream lacks the adapter {name}. Export the run with --export-peft, "
                    "and start the upstream with one of the scripts in the export."
                )
        self.adapters = names

    def forward(self, job: Job, tokenizer: ExampleTokenizer, check: Callable[[], None]) -> Progress:
        # The name is taken now, since the run may change before the generator starts.
        index = job.branch if len(self.adapters) > 1 else 0  # most methods have one for all
        name = None if job.branch == BASE else self.adapters[index or 0]
        return self.stream(name, job, tokenizer, check)

    def stream(
        self, name: str | None, job: Job, tokenizer: ExampleTokenizer, check: Callable[[], None]
    ) -> Progress:
        offered, decoding, words = self.offered or self.refresh(), job.decoding, tokenizer.tokenizer
        if (fields := offered.get(name) or offered.get(self.trusted.get(name or "", ""))) is None:
            raise ApiError(502, f"The upstream no longer has the adapter {name}.")
        # Token ids keep the prompt exactly the task's. Both servers have defaults of their own.
        body: dict[str, Any] = {"prompt": list(job.prompt), "max_tokens": decoding.max_new_tokens}
        body |= {"temperature": decoding.temperature or 0, "seed": job.seed % 2**31, "min_p": 0}
        body |= {"top_p": decoding.top_p or 1, "top_k": decoding.top_k or -1, **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if "lora" in fields:
            end = tokenizer.is_chatting and words.special_in(tokenizer.chat.around_answer.end)
            body |= dict.fromkeys(["stop", "preserved_tokens"], [end] if end else [])
        else:
            body |= {"stop_token_ids": list(job.stop_ids), "repetition_penalty": 1}
        # SentencePiece puts a space before the first token, which decoding here would drop.
        space = " " if " " in words.decode(words.encode("a") * 2) else ""
        text, count, reason = "", 0, None
        with self.open("/v1/completions", body) as response:
            while True:
                line = successful(response).readline(LONGEST_LINE)
                if not line or line.strip() == b"data: [DONE]":
                    break
                check()
                if line.startswith(b"data:"):
                    event = json.loads(line[5:])
                    for choice in event["choices"]:
                        text, count = text + choice["text"], count + 1
                        reason = choice.get("finish_reason") or reason
                    count = (event.get("usage") or {}).get("completion_tokens", count)
                    yield text.removeprefix(space), count, None
            if reason not in ("stop", "length"):
                raise MiniclError("it did not finish the answer")
        yield text.removeprefix(space), count, reason


def successful(response: HTTPResponse) -> HTTPResponse:
    if response.status != 200:
        raise MiniclError(f"it answered with status {response.status}")
    return response
