"""Refuses a Blosc chunk that is cut short.

Blosc believes the size in a chunk's header, and decodes whatever lies in memory past its end.
"""

from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import WrapperStore

_HEADER_BYTES = 16


class CheckedStore(WrapperStore[Store]):
    """A store for an array whose chunks are each one Blosc frame."""

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await super().get(key, prototype, byte_range)
        if content is not None and key[-1].isdigit():
            stated = int.from_bytes(content[12:_HEADER_BYTES].to_bytes(), "little")
            if len(content) < max(stated, _HEADER_BYTES):
                raise ValueError(f"the chunk {key} is cut short")
        return content
