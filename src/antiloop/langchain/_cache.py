"""Keeping loops out of a model's cache. LangChain stores an unstreamed answer before any callback sees it."""

from typing import Any

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.globals import get_llm_cache

from antiloop._detection.policy import Policy
from antiloop._service.lanes import Lanes
from antiloop._streams.readers import read
from antiloop.langchain._bindings import rebind, unbind


def without_caching_loops(runnable: Any, policy: Policy) -> Any:
    model = unbind(runnable)[0]
    if model is None or model.cache is False:
        return runnable
    cache = model.cache if isinstance(model.cache, BaseCache) else get_llm_cache()
    if cache is None:
        return runnable
    return rebind(runnable, lambda bare: bare.model_copy(update={"cache": _LoopFreeCache(cache, policy)}))


class _LoopFreeCache(BaseCache):
    def __init__(self, cache: BaseCache, policy: Policy) -> None:
        self._cache = cache
        self._policy = policy

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return self._cache.lookup(prompt, llm_string)

    async def alookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return await self._cache.alookup(prompt, llm_string)

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if not self._loops(return_val):
            self._cache.update(prompt, llm_string, return_val)

    async def aupdate(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if not self._loops(return_val):
            await self._cache.aupdate(prompt, llm_string, return_val)

    def clear(self, **kwargs: Any) -> None:
        self._cache.clear(**kwargs)

    def _loops(self, generations: RETURN_VAL_TYPE) -> bool:
        lanes = Lanes(self._policy)
        for generation in generations:
            read(getattr(generation, "message", None), lanes)
        return bool(lanes.hits)
