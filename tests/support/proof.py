"""The lines that even a healthy job prints."""

import re

_PROOF = re.compile(r"^ddp-sentinel: (?:watching .*|summary: .*(?:\n  \d.*)*)\n?", re.MULTILINE)


def proof_in(log):
    return [block.rstrip("\n").removeprefix("ddp-sentinel: ") for block in _PROOF.findall(log)]


def without_proof(log):
    return _PROOF.sub("", log)
