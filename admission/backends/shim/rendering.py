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
    # The state as the prompt will hold it.
    record: str
    questions: dict[str, JsonObject]
    inline_images: tuple[str, ...] = ()
    linked_images: int = 0


@dataclass(frozen=True)
class Shim:
    file: ShimFile
    health: ShimHealth
    context_slack: int

    def parse_multipart(self, content_type: str, raw: bytes) -> JsonObject:
        with self._as_the_shim_fails():
            return dict(self.file.module.parse_multipart(content_type, raw))

    def from_openai(self, body: JsonObject) -> JsonObject:
        with self._as_the_shim_fails():
            return dict(self.file.module.openai_request(body, self.health.model)[0])

    def decision(self, body: JsonObject) -> Decision:
        images = self.health.images
        with self._as_the_shim_fails():
            state, urls = self.file.module.extract_images(body) if images else (body["state"], [])
            record = self.file.module.render_state(state, self.file.contract.state_compact)
        if images and len(urls) > images.max_images:
            raise invalid(f"The request has {len(urls)} images; the limit is {images.max_images}.")
        inline = tuple(url for url in urls if url.startswith("data:"))
        return Decision(record, body["questions"], inline, len(urls) - len(inline))

    def prompts(self, decision: Decision) -> Fan:
        """Every question's prompt as text, with an unexpanded slot for each inline image."""
        contract, record, images = self.file.contract, decision.record, list(decision.inline_images)
        with self._as_the_shim_fails():
            return Fan.of(
                contract.image_prompt(record, question, images, name)[1]
                if images
                else contract.question_prompt(record, question, name)[0]
                for name, question in decision.questions.items()
            )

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
            status = 400 if isinstance(error, getattr(self.file.module, "BadRequest", ())) else 422
            message = f"The shim rejects this request: {str(error)[:300]}"
            raise Refusal(Code.INVALID_REQUEST, message, server_status=status) from None
