"""After an incident: what token ids spell, and how much of a record's text that holds. Imports no tokenizer."""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Iterable
from typing import Any

from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.compat.trees import is_array, leaves_of

_SECONDS_BETWEEN_SEARCHES = 60
_MAX_TOKENIZERS = 4
_SHORTEST_CUT = 32
_IDS_FROM = 0x20000
"""Token ids are compared as characters too, from a range that text hardly uses."""


@functools.lru_cache(maxsize=1)
def _search(base: type, _period: float) -> list["weakref.ref[Any]"]:
    return [weakref.ref(found) for found in find_instances(lambda kind: base in kind.__mro__)[:_MAX_TOKENIZERS]]


def token_ids(value: Any) -> list[int] | None:
    """None unless the value is a flat sequence of whole numbers."""
    values = value.tolist() if is_array(value) and value.ndim == 1 else value
    return values if type(values) is list and values and type(values[0]) is int else None


def _as_characters(ids: list[int]) -> str:
    """Empty for labels with ignored positions, and for masks."""
    are_tokens = all(type(id_) is int and 0 <= id_ <= sys.maxunicode - _IDS_FROM for id_ in ids) and max(ids) > 1
    return "".join([chr(_IDS_FROM + id_) for id_ in ids]) if are_tokens else ""


class Speller:
    """Uses the Transformers tokenizers that the process holds. It only decodes, which changes none of their state."""

    def __init__(self) -> None:
        base = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
        references = _search(base, time.monotonic() // _SECONDS_BETWEEN_SEARCHES) if base else []
        self._tokenizers = [tokenizer for reference in references if (tokenizer := reference()) is not None]
        self._special = {str(token) for tokenizer in self._tokenizers for token in tokenizer.all_special_tokens}

    def _plain(self, text: str) -> str:
        """Tokenizers change case and spacing, and add tokens of their own."""
        for token in self._special:
            text = text.replace(token, "")
        return "".join(text.casefold().split())

    def spellings(self, ids: list[int]) -> list[str]:
        texts = [_as_characters(ids)]
        for tokenizer in self._tokenizers if texts[0] else ():
            with contextlib.suppress(Exception):  # These may be another tokenizer's ids.
                texts.append(self._plain(tokenizer.decode(ids)))
        return [text for text in dict.fromkeys(texts) if text]

    def strings(self, record: Any) -> list[str]:
        """Its texts and its runs of token ids, in the form of `spellings`."""
        leaves = (leaf for _, leaf in leaves_of(record, longest=0))
        found = (
            self._plain(leaf) if isinstance(leaf, str) else _as_characters(token_ids(leaf) or [0]) for leaf in leaves
        )
        return [string for string in dict.fromkeys(found) if string]


def length_held(strings: Iterable[str], texts: list[str]) -> int:
    """How many characters of `strings` the texts hold. Each counts whole, or up to where a text was truncated."""
    return sum(max((_overlap(string, text) for text in texts), default=0) for string in strings)


def _overlap(string: str, text: str) -> int:
    if string in text:
        return len(string)
    start = text.find(string[:_SHORTEST_CUT]) if len(string) > _SHORTEST_CUT else -1
    return len(text) - start if start >= 0 and string.startswith(text[start:]) else 0
