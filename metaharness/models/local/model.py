"""A local model as the event loop sees it. torch is imported on the first call, by the worker."""

import asyncio
import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from metaharness.errors import InputError, nearest
from metaharness.models.local.backends import Backend, with_transformers
from metaharness.models.local.worker import Worker
from metaharness.models.prices import PriceTable
from metaharness.models.table import ModelTable
from metaharness.types import Price, Reply, Request, Sampling

if TYPE_CHECKING:
    from metaharness.models.local.engine import Engine

DEFAULT_MAX_TOKENS = 256
FREE = PriceTable(input=0, output=0)
TEMPLATE_OPTIONS = "chat_template_kwargs"  # vLLM's name for them


class LocalModel:
    def __init__(
        self, source: str | Path, table: ModelTable, backend: Backend = with_transformers
    ) -> None:
        for name in table.extra.keys() - {TEMPLATE_OPTIONS}:
            hint = nearest(name, [TEMPLATE_OPTIONS])
            raise InputError(f"Unknown key {name!r} in the extra of {table.model}. {hint}")
        if not isinstance(table.extra.get(TEMPLATE_OPTIONS, {}), dict):
            raise InputError(f"{TEMPLATE_OPTIONS} in the extra of {table.model} must be a table.")
        self._source, self._table, self._backend = source, table, backend
        self._worker, self._loaded = Worker(self._load), ExitStack()

    @cached_property
    def identity(self) -> Mapping[str, Any]:
        if isinstance(self._source, Path):
            return self._table.identity() | {"weights": _fingerprint(self._source)}
        return self._table.identity()

    @property
    def price(self) -> Price:
        return self._table.price or FREE

    @property
    def requests_per_minute(self) -> float | None:
        return self._table.requests_per_minute

    def resolve(self, wanted: Sampling) -> Sampling:
        return self._table.resolve(wanted, DEFAULT_MAX_TOKENS)

    async def complete(self, request: Request, seed: int) -> Reply:
        request = replace(request, sampling=self.resolve(request.sampling))
        return await asyncio.wrap_future(self._worker.submit(request, seed))

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.close)
        await asyncio.to_thread(self._loaded.close)

    def _load(self) -> "Engine":
        # torch's threads spin while they wait for each other. When another process has one of the
        # cores, that makes generation several times slower. It is read once, as torch loads.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        from metaharness.models.local.engine import Engine

        opening = self._backend(self._source, self._table.model)
        checkpoint, new_sampler = self._loaded.enter_context(opening)
        return Engine(checkpoint, new_sampler, self._table.extra.get(TEMPLATE_OPTIONS, {}))


def _fingerprint(folder: Path) -> str:
    """Changes when a folder is saved over. It reads sixteen pieces of each file, not gigabytes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 16, 2**16)):
                    file.seek(offset)
                    digest.update(file.read(2**16))
    return digest.hexdigest()[:16]
