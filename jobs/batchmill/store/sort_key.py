"""Order prompts so that relatives are neighbours, without a tokenizer and without a sort."""

from array import array
from zlib import crc32

from batchmill.request import Request

_FIRST_PREFIX = 16
_GROWTH = 1.5


def sort_key(request: Request) -> bytes:
    """Short hashes of ever longer prefixes: the more two prompts share, the more their keys do."""
    if isinstance(request.prompt, list):
        data = memoryview(array("i", request.prompt).tobytes())
    else:
        turns = (f"{m.role}\0{m.content}\0" for m in request.messages or ())
        data = memoryview((request.prompt or "".join(turns)).encode())
    key = bytearray()
    digest, start, end = 0, 0, _FIRST_PREFIX
    while start < len(data):
        digest = crc32(data[start:end], digest)
        key += (digest & 0xFFFF).to_bytes(2)
        start, end = end, int(end * _GROWTH)
    return bytes(key)
