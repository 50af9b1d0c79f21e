"""A small stand-in for the vendor's decision shim, in the standard library alone.

It turns `{"state", "questions"}` into one single-token vLLM completion per question. Like the
vendor's file, it keeps only the head and tail of a long record and does not say so: that is the
fault admission-proxy exists to catch, so do not mend it here.

    python reference_shim.py --config serve_config.json --vllm http://127.0.0.1:8000 --port 18091
"""

from __future__ import annotations

import argparse
import json
import math
import os
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

DECISION_PREFIXES = ("/v1/systemone", "/api/alpha/decisions")
VLLM_TIMEOUT = 180


class BadRequest(ValueError):
    status = 400


class Unprocessable(ValueError):
    status = 422


class UpstreamError(Exception):
    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


def render_state(state: Any, compact: bool) -> str:
    if isinstance(state, str):
        return state
    if compact:
        return json.dumps(state, separators=(",", ":"), ensure_ascii=False)
    return json.dumps(state, indent=1)


def options_of(question: Mapping[str, Any], max_options: int = 255) -> tuple[list[str], list[str]]:
    """Return the names of a question's options and their descriptions."""
    kind, criteria = question.get("type", "choice"), question.get("criteria")
    if kind == "choice" and isinstance(criteria, dict):
        options = criteria
    elif kind == "score" and isinstance(criteria, list):
        options = {str(level): meaning for level, meaning in enumerate(criteria)}
    elif kind == "noul" and isinstance(criteria, dict | None):
        options = {side: (criteria or {}).get(side) for side in ("true", "false")}
    else:
        raise Unprocessable("expected a choice with an object, a score with a list, or a noul")
    if not 1 <= len(options) <= max_options:
        raise Unprocessable(f"a question takes 1 to {max_options} options, not {len(options)}")
    meanings = ["" if given is None else render_state(given, True) for given in options.values()]
    return list(options), meanings


def render_chat(system: str, user: str, prefill: str, chat: bool = True) -> str:
    if not chat:
        return "\n\n".join((system, user, prefill))
    turns = (("system", system), ("user", user), ("assistant", prefill))
    return "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in turns)


def common_prefix_len(seqs: Sequence[Sequence[int]]) -> int:
    if len(seqs) < 2:
        return 0
    columns = enumerate(zip(*seqs, strict=False))
    return next((at for at, column in columns if len(set(column)) > 1), min(map(len, seqs)))


class Contract:
    """How prompts are worded, as set by serve_config.json."""

    def __init__(self, cfg: Mapping[str, Any], env: Mapping[str, str] = os.environ) -> None:
        prompt = cfg["prompt"]
        self.model: str = env.get("SHIM_MODEL") or cfg["model"]
        self.labels: list[str] = cfg["labels"]
        self.temperature: float = cfg["temperature"]
        self.noul_floor: float = cfg["noul_floor"]
        self.system: str = prompt["system"]
        self.chat: bool = prompt["chat_template"]
        self.layout: str = prompt["layout"]
        self.state_compact: bool = prompt["state_compact"]
        self.prefill: str = prompt["prefill"]
        self.default_instructions: str = prompt["default_instructions"]
        self.max_state_tokens: int = prompt["max_state_tokens"]

    def question_prompt(
        self, state_text: str, q: Any, qid: str = "q"
    ) -> tuple[str, list[str], list[str], list[str]]:
        """Return the prompt, and its options' names, descriptions and labels."""
        if not isinstance(q, dict):
            raise Unprocessable(f"question {qid!r} is not an object")
        names, meanings = options_of(q, len(self.labels))
        labels = self.labels[: len(names)]
        menu = [
            f"[{label}] {name}" + (f" = {meaning}" if meaning else "")
            for label, name, meaning in zip(labels, names, meanings, strict=True)
        ]
        asked = render_state(q.get("instructions") or self.default_instructions, True)
        user = "\n".join(["# Record", state_text, "", "# Question", asked, *menu])
        return render_chat(self.system, user, self.prefill, self.chat), names, meanings, labels


class VLLM:
    def __init__(self, base: str, model: str) -> None:
        self.base = base.rstrip("/")
        self.model = model
        # An HTTP_PROXY in the environment is not meant for the server next door.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        payload = json.dumps({"model": self.model, **body}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.base + path, payload, headers)
        try:
            with self._opener.open(request, timeout=VLLM_TIMEOUT) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            said = f"vLLM answered {error.code} on {path}: {error.read(300)!r}"
            raise UpstreamError(said, {400: 422, 404: 503}.get(error.code, 502)) from error
        except Exception as error:
            raise UpstreamError(f"no answer from vLLM on {path}: {error}") from error

    def tokenize(self, text: str) -> list[int]:
        return list(self.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"])

    def detokenize(self, ids: Sequence[int]) -> str:
        return str(self.post("/detokenize", {"tokens": ids})["prompt"])

    def label_logprobs(self, prompt: str, ids: Sequence[int]) -> tuple[list[float], int]:
        """Return each label's log-probability as the next token, and the prompt's billed length."""
        asked = {
            "prompt": prompt,
            "max_tokens": 1,
            "add_special_tokens": False,
            "logprobs": 1,
            "logprob_token_ids": ids,
            "return_tokens_as_token_ids": True,
        }
        reply = self.post("/v1/completions", asked)
        top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
        return [top[f"token_id:{token}"] for token in ids], reply["usage"]["prompt_tokens"]


class Shim:
    def __init__(self, contract: Contract, vllm: VLLM, min_context: int = 4096) -> None:
        self.contract = contract
        self.vllm = vllm
        self.min_context = min_context
        self.max_model_len: int | None = None
        self.label_ids: list[int] = []

    def check_backend(self) -> None:
        """Learn the labels' tokens. Success is remembered for good, as in the vendor's shim."""
        if self.label_ids:
            return
        prefill = self.contract.prefill
        stem = self.vllm.post("/tokenize", {"prompt": prefill, "add_special_tokens": False})
        if stem["max_model_len"] < self.min_context:
            raise UpstreamError(f"vLLM's max_model_len is under {self.min_context}", 503)
        spelled = [self.vllm.tokenize(f"{prefill} {label}") for label in self.contract.labels]
        if any(ids[:-1] != stem["tokens"] for ids in spelled):
            raise UpstreamError("each label must be one token after the prefill", 503)
        self.max_model_len = stem["max_model_len"]
        self.label_ids = [ids[-1] for ids in spelled]

    def truncate_state(self, text: str) -> str:
        limit = self.contract.max_state_tokens
        if not limit or len(text.encode()) <= limit:
            return text
        ids = self.vllm.tokenize(text)
        if len(ids) <= limit:
            return text
        kept = (ids[: limit // 2], ids[len(ids) - limit // 2 :])
        return "\n...\n".join(map(self.vllm.detokenize, kept))

    def decide(self, body: Any) -> dict[str, Any]:
        if not (isinstance(body, dict) and isinstance(body.get("questions"), dict)):
            raise Unprocessable("the questions must be an object")
        if not body["questions"]:
            raise BadRequest("there are no questions")
        self.check_backend()
        state = self.truncate_state(render_state(body["state"], self.contract.state_compact))
        answers, prompts, billed = {}, [], 0
        for qid, question in body["questions"].items():
            prompt, names, _, _ = self.contract.question_prompt(state, question, qid)
            logprobs, tokens = self.vllm.label_logprobs(prompt, self.label_ids[: len(names)])
            answers[qid] = self._answer(question.get("type", "choice"), names, logprobs)
            prompts.append(self.vllm.tokenize(prompt))
            billed += tokens
        billed -= common_prefix_len(prompts) * (len(prompts) - 1)
        return {
            "model": self.contract.model,
            "answers": answers,
            "effort_used": {},
            "usage": {"input_tokens": billed, "output_tokens": 0},
        }

    def _answer(self, kind: str, names: list[str], logprobs: list[float]) -> dict[str, Any]:
        weights = [math.exp((one - max(logprobs)) / self.contract.temperature) for one in logprobs]
        odds = {name: weight / sum(weights) for name, weight in zip(names, weights, strict=True)}
        if kind == "noul":
            return {"type": kind, "noul": odds["true"]}
        best = max(odds, key=odds.__getitem__)
        verdict = best if kind == "choice" else sum(int(level) * p for level, p in odds.items())
        return {"type": kind, kind: verdict, "probabilities": odds, "confidence": odds[best]}

    def health(self) -> dict[str, Any]:
        contract = self.contract
        return {
            "ok": bool(self.label_ids),
            "model": contract.model,
            "shim": "admission-proxy reference shim",
            "backend": f"vllm {self.vllm.base}",
            "layout": contract.layout,
            "chat_template": contract.chat,
            "state_compact": contract.state_compact,
            "prefill": contract.prefill,
            "max_state_tokens": contract.max_state_tokens,
            "max_options": len(contract.labels),
            "noul_floor": {"value": contract.noul_floor, "source": "config"},
            "vllm_max_model_len": self.max_model_len,
        }


def make_handler(shim: Shim) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            if self.path.startswith("/health"):
                try:
                    shim.check_backend()
                except UpstreamError as error:
                    self.reply(503, {**shim.health(), "error": str(error)})
                else:
                    self.reply(200, shim.health())
            elif self.path.startswith("/v1/models"):
                self.reply(200, {"object": "list", "data": [{"id": shim.contract.model}]})
            else:
                self.reply(404, {"error": "not found"})

        def do_POST(self) -> None:
            if not self.path.startswith(DECISION_PREFIXES):
                self.reply(404, {"error": "not found"})
                return
            try:
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = 200, shim.decide(json.loads(sent))
            except Exception as error:
                status, reply = getattr(error, "status", 422), {"detail": str(error)}
            self.reply(status, reply)

        def reply(self, status: int, body: Mapping[str, Any]) -> None:
            payload = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(payload)))
            self.end_headers()
            self.wfile.write(payload)

        def log_message(self, format: str, *args: Any) -> None:
            """Stay quiet: the proxy in front keeps the request log."""

    return Handler


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="A stand-in for the vendor's decision shim.")
    parser.add_argument("--config", type=Path, default=Path(__file__).parent / "serve_config.json")
    parser.add_argument("--vllm", default="http://127.0.0.1:8000", help="vLLM's address")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=18091)
    parser.add_argument("--model", help="the name vLLM serves, if not the config's")
    parser.add_argument(
        "--min-context", type=int, default=4096, help="least max_model_len to accept"
    )
    args = parser.parse_args(argv)
    contract = Contract(json.loads(args.config.read_bytes()))
    contract.model = args.model or contract.model
    shim = Shim(contract, VLLM(args.vllm, contract.model), args.min_context)
    Server((args.host, args.port), make_handler(shim)).serve_forever()


if __name__ == "__main__":
    main()
