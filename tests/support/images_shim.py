"""The reference shim, with the features that the vendor's second generation adds: images."""

import base64
import json
from email import message_from_bytes

from admission.shim import reference_shim as base
from admission.shim.reference_shim import VLLM, BadRequest, render_state

__all__ = ["VLLM", "BadRequest", "render_state"]

SLOT = "<filename><gh_stars><filename>"


def is_image_part(value):
    return isinstance(value, dict) and value.get("type") == "image" and "image" in value


def extract_images(body):
    urls = list(body.get("images") or [])

    def lift(value):
        if is_image_part(value):
            urls.append(value["image"])
            return f"[image {len(urls)}]"
        if isinstance(value, str) and value.startswith("data:image/"):
            urls.append(value.replace(" ", ""))
            return f"[image {len(urls)}]"
        if isinstance(value, dict):
            return {key: lift(item) for key, item in value.items()}
        if isinstance(value, list):
            return [lift(item) for item in value]
        return value

    return lift(body["state"]), urls


def parse_multipart(content_type, raw):
    parts = message_from_bytes(f"Content-Type: {content_type}\n\n".encode() + raw).get_payload()
    files = [part.get_payload(decode=True) for part in parts if part.get_filename()]
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
    fields = {part.get_param("name", header="content-disposition"): part for part in parts}
    return {**json.loads(fields["request"].get_payload(decode=True)), "images": urls}


class Contract(base.Contract):
    def image_prompt(self, state_text, q, image_urls, qid="q"):
        text = self.question_prompt(state_text, q, qid)[0]
        before, opening, rest = text.partition("<|im_start|>user\n")
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
        asked = {"type": "text", "text": rest.rpartition("<|im_end|>")[0]}
        messages = [
            {"role": "system", "content": self.system},
            {"role": "user", "content": [*pictures, asked]},
            {"role": "assistant", "content": self.prefill},
        ]
        return messages, before + opening + SLOT * len(image_urls) + rest


class Shim(base.Shim):
    def health(self):
        return {**super().health(), "images": {"max_images": 2, "max_pixels": 102400}}

    def decide(self, body):
        state, urls = extract_images(body)
        record = self.truncate_state(render_state(state, True))
        return {
            "answers": {},
            "usage": {"input_tokens": self.bill(record, body["questions"], urls)},
        }

    def bill(self, record, questions, urls):
        """Tokenize each whole conversation, images expanded: not the way the proxy works it out."""
        options = {"add_generation_prompt": False, "continue_final_message": True}
        chats = [self.contract.image_prompt(record, q, urls)[0] for q in questions.values()]
        ids = [
            self.vllm.post("/tokenize", {"messages": chat, **options})["tokens"] for chat in chats
        ]
        return sum(map(len, ids)) - base.common_prefix_len(ids) * (len(ids) - 1)

    def answer(self, path, body):
        return self.decide(body)


def make_handler(shim):
    class Handler(base.make_handler(shim)):
        def do_POST(self):
            raw, kind = (
                self.rfile.read(int(self.headers["Content-Length"])),
                self.headers["Content-Type"],
            )
            body = parse_multipart(kind, raw) if kind.startswith("multipart") else json.loads(raw)
            self.reply(200, shim.answer(self.path, body))

    return Handler
