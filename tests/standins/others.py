"""The servers that have much of vLLM's API: SGLang, KServe, and one of which nothing is known."""

from admission.testing.simulator import MODEL
from tests.standins.vllm import Vllm

_GENERATING = ("/v1/completions", "/v1/chat/completions")


class _CutsUnasked(Vllm):
    switches = ()
    keeps = property(lambda self: self.max_model_len - 1)

    def tokenize(self, body):
        return super().tokenize(body | {"only counted": True, "return_token_strs": False})

    def cut(self, ids, body):
        if "only counted" in body:
            return ids
        self.cuts += len(ids) > self.keeps
        return ids[: self.keeps]

    def only(self, *paths):
        return {path: answer for path, answer in Vllm.posts(self).items() if path in paths}


class Sglang(_CutsUnasked):
    """With --allow-auto-truncate."""

    keeps = property(lambda self: self.max_model_len - 7)

    def pages(self):
        card = {"id": "smol", "owned_by": "sglang", "max_model_len": self.max_model_len}
        info = {"max_req_input_len": self.keeps + 1, "allow_auto_truncate": True}
        return {"/health": {}, "/v1/models": {"data": [card]}, "/server_info": info}

    def posts(self):
        detokenize = {"/detokenize": lambda body: {"text": self.tokenizer.decode(body["tokens"])}}
        return self.only("/tokenize", *_GENERATING) | detokenize


class Generic(_CutsUnasked):
    needs = ("--tokenizer", MODEL)

    def pages(self):
        return {"/v1/models": {"data": [{"id": "smol", "max_model_len": self.max_model_len}]}}

    def posts(self):
        return self.only(*_GENERATING, "/v1/responses", "/v1/embeddings")


class KServe(_CutsUnasked):
    """It cuts what it embeds, and rejects a long prompt otherwise."""

    def __init__(self, max_model_len):
        super().__init__(max_model_len)
        self.needs = "--tokenizer", MODEL, "--max-model-len", max_model_len

    def pages(self):
        ready = {"/v2/health/ready": {"ready": True}, "/v2/models/smol/ready": {"ready": True}}
        return {"/v1/models": {"models": ["smol"]}, **ready}

    def posts(self):
        served = self.only(*_GENERATING, "/v1/embeddings")
        return {f"/openai{path}": answer for path, answer in served.items()}

    def cut(self, ids, body):
        return super().cut(ids, body) if "input" in body else ids
