"""The features of the vendor's third generation: /v1/decisions, and a cut that is billed whole."""

from tests.support import images_shim
from tests.support.images_shim import (
    VLLM,
    BadRequest,
    make_handler,
    parse_multipart,
    render_state,
)

__all__ = ["VLLM", "make_handler", "parse_multipart"]

SELECTORS = ("v2", "headtail")
IMAGE_BOUND = 102400 // 1024 + 2


def fetch_image_url(url, max_bytes=None):
    raise AssertionError("only the shim itself may fetch a link")


def extract_images(body):
    state, urls = images_shim.extract_images(body)
    return state, [url if url.startswith("data:") else fetch_image_url(url) for url in urls]


def bind_assets(body):
    """Only its presence matters: it tells the proxy that this release reads `assets`."""


def openai_request(body, served):
    if body.get("model") != served:
        raise BadRequest("that model is not served")
    asked = [{"type": "noul", "instructions": one["instructions"]} for one in body["questions"]]
    return {"state": body["input"], "questions": {f"q_{n}": one for n, one in enumerate(asked)}}, []


class Contract(images_shim.Contract):
    def __init__(self, cfg, env):
        super().__init__(cfg, env)
        self.selector = cfg.get("selector", "v2")
        self.state_cap = cfg.get("state_cap")
        self.slack = cfg.get("slack", 16)


class Shim(images_shim.Shim):
    def health(self):
        return {
            **super().health(),
            "selector": self.contract.selector,
            "state_cap": self.contract.state_cap,
        }

    def would_cut(self, record, questions, images):
        contract = self.contract
        if contract.selector == "headtail":
            return self.truncate_state(record) != record
        bare = max(
            len(self.vllm.tokenize(contract.question_prompt("", q)[0])) for q in questions.values()
        )
        budgets = [
            self.max_model_len - contract.slack - bare - images * IMAGE_BOUND,
            contract.state_cap,
        ]
        return len(self.vllm.tokenize(record)) > min(one for one in budgets if one is not None)

    def decide(self, body):
        self.check_backend()
        state, urls = images_shim.extract_images(body)
        record = render_state(state, True)
        billed = self.bill(record, body["questions"], urls)
        cut = self.would_cut(record, body["questions"], len(urls))
        return {
            "answers": {},
            "effort_used": {"state_selection": "some of it"} if cut else {},
            "usage": {"input_tokens": billed, "processed_input_tokens": billed - 9 * cut},
        }

    def answer(self, path, body):
        if not path.startswith("/v1/decisions"):
            return self.decide(body)
        return {"answers": [], "usage": self.decide(openai_request(body, "smol")[0])["usage"]}
