"""A running shim, and its requests rendered by its own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from admission.backends.shim.health import ShimHealth
from admission.backends.shim.loader import ShimFile
from admission.core.errors import Code, Refusal, invalid
from admission.core.jsonbody import JsonObject
from admission.counting.prefix import Fan
from admission.counting.prompts import Chat


@dataclass(frozen=True, slots=True)
class Decision:
    """A request to the shim, as its own code has read it."""

    # The state as the prompt will hold it.
    record: str
    questions: dict[str, JsonObject]
    inline_images: tuple[str, ...] = ()
    linked_images: int = 0


@dataclass(frozen=True)
class Shim:
    """The shim's file, together with what the running shim says of itself."""

    file: ShimFile
    health: ShimHealth
    context_slack: int

    @property
    def tokens_allowed_per_image(self) -> int:
        return self.health.images.token_bound if self.health.images else 0

    def parse_multipart(self, content_type: str, raw: bytes) -> JsonObject:
        with self._as_the_shim_fails():
            return dict(self.file.module.parse_multipart(content_type, raw))

    def from_openai(self, body: JsonObject) -> JsonObject:
        """Restate a request to /v1/decisions as one to /v1/systemone."""
        with self._as_the_shim_fails():
            return dict(self.file.module.openai_request(body, self.health.model)[0])

    def decision(self, body: JsonObject) -> Decision:
        """Take the images out of a request's state, and render the rest as its record."""
        images = self.health.images
        state = body["state"]
        urls = []
        with self._as_the_shim_fails():
            if images:
                state, urls = self.file.module.extract_images(body)
            record = self.file.module.render_state(state, self.file.contract.state_compact)
        if images and len(urls) > images.max_images:
            raise invalid(f"The request has {len(urls)} images; the limit is {images.max_images}.")
        inline = tuple(url for url in urls if url.startswith("data:"))
        return Decision(record, body["questions"], inline, linked_images=len(urls) - len(inline))

    def prompts(self, decision: Decision) -> Fan:
        """Render every question's prompt, with an unexpanded slot for each inline image."""
        with self._as_the_shim_fails():
            return Fan.of(self._prompt(decision, name) for name in decision.questions)

    def _prompt(self, decision: Decision, name: str) -> str:
        contract = self.file.contract
        question = decision.questions[name]
        if decision.inline_images:
            images = list(decision.inline_images)
            return str(contract.image_prompt(decision.record, question, images, name)[1])
        return str(contract.question_prompt(decision.record, question, name)[0])

    def first_image_prompt(self, decision: Decision) -> Chat:
        """The first question as the shim sends it to vLLM when there are images."""
        name, question = next(iter(decision.questions.items()))
        with self._as_the_shim_fails():
            rendered = self.file.contract.image_prompt(
                decision.record, question, list(decision.inline_images), name
            )
        request = {
            "messages": rendered[0],
            "add_generation_prompt": False,
            "continue_final_message": True,
            "add_special_tokens": False,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        if self.health.images and self.health.images.max_pixels:
            request["mm_processor_kwargs"] = {"max_pixels": self.health.images.max_pixels}
        return Chat(request)

    @contextmanager
    def _as_the_shim_fails(self) -> Iterator[None]:
        """The shim answers 400 to its BadRequest, and 422 to any other exception."""
        try:
            yield
        except Exception as error:
            bad_request = getattr(self.file.module, "BadRequest", ())
            status = 400 if isinstance(error, bad_request) else 422
            message = f"The shim rejects this request: {str(error)[:300]}"
            raise Refusal(Code.INVALID_REQUEST, message, server_status=status) from None
