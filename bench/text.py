"""Text that no contender has seen, so that no cache of whole prompts can help."""

import itertools
import random
import string

from admission.counting.local import load_pretrained
from admission.testing.simulator import MODEL


class Writer:
    """Words by Zipf's law; one in ten is a number or a made-up word, which no word cache holds."""

    def __init__(self) -> None:
        self._tokenizer = load_pretrained(MODEL).backend_tokenizer
        vocabulary = self._tokenizer.get_vocab()
        by_rank = sorted(vocabulary, key=vocabulary.__getitem__)
        self._words = [
            word[1:]
            for word in by_rank
            if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
        ]
        self._weights = list(
            itertools.accumulate(1 / rank for rank in range(1, len(self._words) + 1))
        )
        self._random = random.Random()

    def words(self, count: int) -> str:
        chance = self._random
        words = chance.choices(self._words, cum_weights=self._weights, k=count)
        for index in range(0, count, 10):
            made_up = "".join(chance.choices(string.ascii_lowercase, k=7))
            words[index] = made_up + "," if index % 20 else f"{chance.randrange(10**5)}.\n"
        return " ".join(words)

    def tokens(self, count: int) -> str:
        ids = self._tokenizer.encode_batch_fast([self.words(count)])[0].ids
        return str(self._tokenizer.decode(ids[:count]))
