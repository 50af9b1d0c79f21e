"""A simulated vLLM that scores and embeds, in each of the ways that real ones were seen to bill."""

from admission.testing.simulator import Rejected
from tests.support.servers import Vllm, tokenizer

BERT = "sentence-transformers/all-MiniLM-L6-v2"
_SHAPES = [("query", "documents"), ("queries", "documents"), ("queries", "items")]
_SHAPES += [("data_1", "data_2"), ("text_1", "text_2")]


class Scorer(Vllm):
    def __init__(self, method, max_model_len=256):
        super().__init__(max_model_len)
        self.tokenizer = tokenizer(BERT)
        self.method = method
        self.max_embed_len = max_model_len

    def application(self):
        app = super().application()
        for path in "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score":
            app.router.add_post(path, self.json_route(self._score))
        app.router.add_post("/v2/embed", self.json_route(self._embed))
        app.router.add_post("/invocations", self.json_route(self._invoke))
        return app

    def pool(self, body):
        keep = body.get("truncate_prompt_tokens")
        if keep is not None and keep > self.max_embed_len:
            raise Rejected(
                f"truncate_prompt_tokens cannot be over max_model_len = {self.max_embed_len}"
            )
        return super().pool(
            body | {"truncate_prompt_tokens": self.max_embed_len} if keep == -1 else body
        )

    def _invoke(self, body):
        return self.pool(body) if "input" in body else self._score(body)

    def _embed(self, body):
        prefix = {None: "", "query": "the query: "}.get(body.get("input_type"))
        if prefix is None:
            raise Rejected("Unsupported input_type")
        cut = {} if body.get("truncate") == "NONE" else {"truncate_prompt_tokens": -1}
        usage = self.pool({"input": [prefix + text for text in body["texts"]], **cut})["usage"]
        return {
            "meta": {"billed_units": {"input_tokens": usage["prompt_tokens"], "image_tokens": 0}}
        }

    def _score(self, body):
        shape = next(shape for shape in _SHAPES if body.keys() >= set(shape))
        queries, documents = (
            [body[key]] if isinstance(body[key], str) else body[key] for key in shape
        )
        pairs = [(queries[index % len(queries)], one) for index, one in enumerate(documents)]
        encode = self.tokenizer.encode
        prompts = {
            "apart": lambda: [encode(text) for text in queries + documents],
            "paired": lambda: [encode(query, document or None) for query, document in pairs],
            "joined": lambda: [encode(query + document) for query, document in pairs],
            "unknown": lambda: [encode(" ".join(queries + documents))],
        }[self.method]()
        return {"usage": self.usage(prompts)}
