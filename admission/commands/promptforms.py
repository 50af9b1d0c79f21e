"""The fingerprints that a request's prompts have in a ledger, in whatever form they were sent.

A harness may send a text as token ids, and a client may send an object as a JSON string.
"""

from collections.abc import Iterator, Sequence

from admission.apis import fingerprint
from admission.backends.probe import Site
from admission.backends.tokens import Tokens
from admission.core.errors import BadSetting, Refusal
from admission.core.jsonbody import JsonObject
from admission.proof.datasets.questions import other_forms_of
from admission.proof.ledger.format import VERSION
from admission.proof.ledger.ledger import Ledger


class PromptForms:
    """Tries each form of a request against one ledger."""

    def __init__(self, site: Site, ledger: Ledger) -> None:
        self._ledger = ledger
        self._has_token_ids = ledger.has_token_ids()
        # A server is asked only if one was named.
        server_is_named = site.settings.vllm or site.settings.source_of("upstream") != "default"
        can_tokenize = site.tokenizer or server_is_named or site.may_run
        self._tokens = Tokens(site) if can_tokenize else None
        versions = {run.version for run in ledger.runs.values()}
        self._versions = sorted(versions or {VERSION}, reverse=True)
        # Whether the last prompt that was found had special tokens. The next is tried so first.
        self._had_special_tokens = False
        # Some text was not found, and could not be looked for as token ids.
        self.lacked_a_tokenizer = False

    async def of(
        self, body: JsonObject, text_fields: Sequence[str], context: str | None = None
    ) -> list[str]:
        """Give the fingerprints of the first form that the ledger has, or else of the body as is.

        `context` is the part of a prompt that comes before an answer which is scored.
        """
        for form in _with_each_state(body):
            for version in self._versions:
                fingerprints = fingerprint.fingerprints(form, text_fields, version)
                if fingerprints and all(map(self._ledger.has_prompt, fingerprints)):
                    return fingerprints
        text = fingerprint.plain_text(body, text_fields)
        if text is not None and self._has_token_ids:
            as_ids = await self._as_token_ids(text, context)
            if as_ids:
                return [as_ids]
        return fingerprint.fingerprints(body, text_fields, self._versions[0])

    async def _as_token_ids(self, text: str, context: str | None) -> str | None:
        if self._tokens is None:
            self.lacked_a_tokenizer = True
            return None
        for has_special_tokens in self._had_special_tokens, not self._had_special_tokens:
            try:
                found = await self._find_ids(self._tokens, text, context, has_special_tokens)
            except Refusal as refusal:
                if refusal.blames_client:
                    return None
                why = f"cannot tokenize the records: {refusal.message}; pass --tokenizer"
                raise BadSetting(why) from None
            if found:
                self._had_special_tokens = has_special_tokens
                return found
        return None

    async def _find_ids(
        self, tokens: Tokens, text: str, context: str | None, has_special_tokens: bool
    ) -> str | None:
        ids = await tokens.encode(text, has_special_tokens)
        if context and not self._ledger.has_prompt(fingerprint.of_ids(ids)):
            # lm-eval keeps the tokens that the context has alone.
            head = await tokens.encode(context.rstrip(), has_special_tokens)
            ids = head + ids[len(head) :]
        found = fingerprint.of_ids(ids)
        return found if self._ledger.has_prompt(found) else None


def _with_each_state(body: JsonObject) -> Iterator[JsonObject]:
    """Give a request, and then a decision with its state as a client may have written it."""
    yield body
    if "questions" in body:
        field = "state" if "state" in body else "input"
        for state in other_forms_of(body.get(field)):
            yield body | {field: state}
