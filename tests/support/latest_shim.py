"""What the vendor's third generation adds: /v1/decisions, assets, boxes, a cut billed whole."""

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
    """A value of the state such as "asset:door" stands for that asset."""
    assets = body.get("assets") or {}
    bound = {key: value for key, value in body.items() if key != "assets"}
    if isinstance(body["state"], dict):
        named = {f"asset:{name}": image for name, image in assets.items()}
        bound["state"] = {key: named.get(str(text), text) for key, text in body["state"].items()}
    return bound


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
        box = cfg.get("box", {})
        self.box_mode = box.get("mode", "generate")
        self.box_scheme = box.get("scheme", "flat")
        self.box_confidence = box.get("confidence", "generation")
        self.max_pixels = 0
        self.label_ids = dict.fromkeys(self.labels, 0)


class Engine:
    """It bills each chat of a box question, with its image expanded."""

    def __init__(self, vllm):
        self._vllm = vllm
        self.reply = '{"left": 0.1, "top": 0.1, "right": 0.2, "bottom": 0.2}'

    def _tokens(self, messages, **options):
        return len(self._vllm.post("/tokenize", {"messages": messages, **options})["tokens"])

    def chat_generate(self, messages, max_tokens, max_pixels, json_schema):
        return self.reply, self._tokens(messages)

    def label_logprobs_chat(self, messages, ids, max_pixels):
        tokens = self._tokens(messages, add_generation_prompt=False, continue_final_message=True)
        return dict.fromkeys(ids, -1.0), {"prompt_tokens": tokens}


class Shim(images_shim.Shim):
    def __init__(self, contract, vllm, min_context):
        super().__init__(contract, vllm, min_context)
        self.c = contract
        self.v = Engine(vllm)

    def decide_boxes(self, boxes, state, images):
        """A box is looked for in the first image, or in one whose key the question names."""
        if not images:
            raise BadRequest("a box needs an image")
        billed = 0
        for question in boxes.values():
            target = question["instructions"]
            named = [text for key, text in dict(state or {}).items() if f"`{key}`" in target]
            image = images[int(named[0][len("[image ") : -1]) - 1] if named else images[0]
            parts = [{"type": "image_url", "image_url": {"url": image}}]
            parts.append({"type": "text", "text": f"Locate {target}."})
            asked = [{"role": "user", "content": parts}]
            reply, tokens = self.v.chat_generate(asked, 32, self.c.max_pixels, json_schema={})
            billed += tokens
            readouts = [(f"Can {target} be seen?", image)]
            if reply and self.c.box_confidence == "tightness":
                redrawn = image[:-1] + "x"
                readouts.append((f"Is the frame snug around {target}?", redrawn))
            for text, shown in readouts:
                chat = self.c.image_prompt("", {"type": "noul", "instructions": text}, [shown])[0]
                ids = [self.c.label_ids[label] for label in "AB"]
                _, usage = self.v.label_logprobs_chat(chat, ids, self.c.max_pixels)
                billed += usage.get("prompt_tokens", 0)
        return {}, billed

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
        state, urls = images_shim.extract_images(bind_assets(body))
        record = render_state(state, True)
        boxes = {key: q for key, q in body["questions"].items() if q.get("type") == "box"}
        others = {key: q for key, q in body["questions"].items() if key not in boxes}
        billed = self.decide_boxes(boxes, state, urls)[1] if boxes else 0
        billed += self.bill(record, others, urls) if others else 0
        cut = bool(others) and self.would_cut(record, others, len(urls))
        return {
            "answers": {},
            "effort_used": {"state_selection": "some of it"} if cut else {},
            "usage": {"input_tokens": billed, "processed_input_tokens": billed - 9 * cut},
        }

    def answer(self, path, body):
        if not path.startswith("/v1/decisions"):
            return self.decide(body)
        return {"answers": [], "usage": self.decide(openai_request(body, "smol")[0])["usage"]}
