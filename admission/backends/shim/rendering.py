"""A running shim, and its requests rendered by its own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from admission.backends.shim.health import ShimHealth
from admission.backends.shim.loader import ShimFile
from admission.core.errors import Code, Refusal, invalid, uncountable
from admission.core.jsonbody import JsonObject, leaves
from admission.core.unread import Unread
from admission.counting.prefix import Fan
from admission.counting.prompts import Chat


class BoxPrompt(NamedTuple):
    """One chat that the shim sends for a box question."""

    # They hold a tiny image in the position of the real one.
    messages: list[JsonObject]
    image: str
    max_pixels: int | None
    # The model writes a reply of its own. Otherwise it continues the last message.
    generates: bool
    # It is sent only if the model finds a box.
    is_optional: bool = False

    @property
    def text(self) -> str:
        return "\n".join(map(str, leaves(self.messages)))


@dataclass(frozen=True, slots=True)
class Decision:
    """A request to the shim, as its own code has read it."""

    # The state as the prompt will hold it.
    record: str
    # All but the box questions, which read no record and have prompts of their own.
    questions: dict[str, JsonObject]
    # Each is a data URI or a link.
    images: tuple[str, ...] = ()
    box_prompts: tuple[BoxPrompt, ...] = ()
    unread: tuple[Unread, ...] = ()

    @property
    def inline_images(self) -> list[str]:
        return [image for image in self.images if image.startswith("data:")]

    @property
    def link_count(self) -> int:
        return len(self.images) - len(self.inline_images)


@dataclass(frozen=True)
class Shim:
    """The shim's file, together with what the running shim says of itself."""

    file: ShimFile
    health: ShimHealth
    context_slack: int

    @property
    def tokens_allowed_per_image(self) -> int:
        return self.health.images.token_bound if self.health.images else 0

    @property
    def max_pixels(self) -> int | None:
        return self.health.images.max_pixels if self.health.images else None

    @property
    def answers_boxes(self) -> bool:
        return hasattr(getattr(self.file.module, "Shim", None), "decide_boxes")

    def parse_multipart(self, content_type: str, raw: bytes) -> JsonObject:
        with self.running_its_code("state"):
            return dict(self.file.module.parse_multipart(content_type, raw))

    def from_openai(self, body: JsonObject) -> JsonObject:
        """Restate a request to /v1/decisions as one to /v1/systemone."""
        with self.running_its_code("input"):
            return dict(self.file.module.openai_request(body, self.health.model)[0])

    def with_assets_bound(self, body: JsonObject) -> JsonObject:
        """Put the images of a request's `assets` where the request names them."""
        has_assets = body.get("assets") or body.get("_parts")
        if not has_assets or not self.file.has("bind_assets"):
            return body
        with self.running_its_code("assets"):
            return dict(self.file.module.bind_assets(body))

    def extract_images(self, body: JsonObject) -> tuple[Any, list[str]]:
        """Give a request's state without its images, and all the images that the shim finds."""
        if not self.health.images:
            return body["state"], []
        with self.running_its_code("images"):
            state, images = self.file.module.extract_images(body)
        limit = self.health.images.max_images
        if len(images) > limit:
            raise invalid(f"The request has {len(images)} images; the limit is {limit}.")
        return state, images

    def record_of(self, state: Any) -> str:
        with self.running_its_code("state"):
            return str(self.file.module.render_state(state, self.file.contract.state_compact))

    def prompts(self, decision: Decision) -> Fan:
        """Render every question's prompt, with an unexpanded slot for each inline image."""
        with self.running_its_code("questions"):
            return Fan.of(self._prompt(decision, name) for name in decision.questions)

    def _prompt(self, decision: Decision, name: str) -> str:
        contract = self.file.contract
        question = decision.questions[name]
        if images := decision.inline_images:
            return str(contract.image_prompt(decision.record, question, images, name)[1])
        return str(contract.question_prompt(decision.record, question, name)[0])

    def first_image_prompt(self, decision: Decision) -> Chat:
        """The first question as the shim sends it to vLLM when there are images."""
        name, question = next(iter(decision.questions.items()))
        with self.running_its_code("questions"):
            messages, *_ = self.file.contract.image_prompt(
                decision.record, question, decision.inline_images, name
            )
        return chat_of(messages, self.max_pixels, generates=False)

    @contextmanager
    def running_its_code(self, param: str) -> Iterator[None]:
        """Turn an exception of the shim's code, at work on the field `param`, into a refusal."""
        try:
            yield
        except ImportError:
            why = f"the shim's code needs a file that is not beside {self.file.path.name}"
            raise uncountable(param, why) from None
        except Exception as error:
            # The shim answers 400 to its BadRequest, and 422 to any other exception.
            bad_request = getattr(self.file.module, "BadRequest", ())
            status = 400 if isinstance(error, bad_request) else 422
            message = f"The shim rejects this request: {str(error)[:300]}"
            raise Refusal(Code.INVALID_REQUEST, message, server_status=status) from None


def chat_of(messages: list[JsonObject], max_pixels: int | None, *, generates: bool) -> Chat:
    """Make a chat with the options that the shim sends with it."""
    request = {
        "messages": messages,
        "add_generation_prompt": generates,
        "continue_final_message": not generates,
        "add_special_tokens": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    if max_pixels:
        request["mm_processor_kwargs"] = {"max_pixels": max_pixels}
    return Chat(request)
