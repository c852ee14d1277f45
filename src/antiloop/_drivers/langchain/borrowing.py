"""Putting a guard into a model's HTTP client and cache for as long as a guarded call lasts.

A callback cannot hand LangChain another model, so the model's own parts are changed, and are put back when the last
call that shares them is done. What is put in acts only on guarded calls, and passes all others straight through.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel

from antiloop._drivers.aiohttp import middleware_for
from antiloop._drivers.internals import replace_transports
from antiloop._drivers.langchain import internals
from antiloop._drivers.transport import Owner, Transport

Release = Callable[[], None]
FindOwner = Callable[[], Owner | None]


@dataclass
class _Loan:
    restore: Release
    users: int = 0


_loans: dict[int, _Loan] = {}
_loan_lock = threading.RLock()


def _borrow(target: object, install: Callable[[], Release]) -> Release:
    def release() -> None:
        with _loan_lock:
            loan.users -= 1
            if not loan.users and _loans.get(id(target)) is loan:
                del _loans[id(target)]
                loan.restore()

    with _loan_lock:
        loan = _loans.get(id(target)) or _loans.setdefault(id(target), _Loan(install()))
        loan.users += 1
    return release


def borrow_client(model: Any, find_owner: FindOwner, *, is_async: bool) -> Release | None:
    """None if the model has no HTTP client that can be guarded."""
    if is_async and (arguments := internals.aiohttp_arguments(model)) is not None:
        return _borrow(arguments, lambda: _add_middleware(arguments, find_owner))
    if (client := internals.http_client(model, is_async=is_async)) is not None:
        return _borrow(client, lambda: _add_transport(client, find_owner))
    return None


def _add_transport(client: Any, find_owner: FindOwner) -> Release:
    added: list[Transport] = []

    def guarded(transport: Any) -> Transport:
        if not isinstance(transport, Transport):
            added.append(transport := Transport(transport))
        transport.find_owner = find_owner
        return transport  # type: ignore[no-any-return]

    replace_transports(client, guarded)
    # One that `guard_client` has taken over meanwhile stays.
    return lambda: replace_transports(client, lambda used: used.inner if used in added and not used.scopes else used)


def _add_middleware(arguments: dict[str, Any], find_owner: FindOwner) -> Release:
    before = arguments.get("middlewares")
    arguments["middlewares"] = (middleware_for(find_owner), *(before or ()))
    return lambda: arguments.update(middlewares=before) if before else arguments.pop("middlewares") and None


def cache_of(model: Any) -> BaseCache | None:
    """The cache that a chat model writes its answers to."""
    if not isinstance(model, BaseChatModel) or model.cache is False:
        return None
    return model.cache if isinstance(model.cache, BaseCache) else get_llm_cache()


def borrow_cache(model: BaseChatModel, check: Callable[[Sequence[Any]], None]) -> Release:
    """LangChain stores an unstreamed answer before any callback sees it, so `check` is given each one first."""

    def install() -> Release:
        own = model.cache
        vars(model)["cache"] = checked = _CheckedCache(own, check)
        return lambda: vars(model).update(cache=own) if model.cache is checked else None

    return _borrow(model, install)


class _CheckedCache(BaseCache):
    """A copy of the model that is made meanwhile keeps this, so the global cache is looked up afresh each time."""

    def __init__(self, own: object, check: Callable[[Sequence[Any]], None]) -> None:
        self._own, self._check = own, check

    @property
    def _cache(self) -> BaseCache | None:
        return self._own if isinstance(self._own, BaseCache) else get_llm_cache()

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return None if self._cache is None else self._cache.lookup(prompt, llm_string)

    async def alookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return None if self._cache is None else await self._cache.alookup(prompt, llm_string)

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        self._check(return_val)
        if self._cache is not None:
            self._cache.update(prompt, llm_string, return_val)

    async def aupdate(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        self._check(return_val)
        if self._cache is not None:
            await self._cache.aupdate(prompt, llm_string, return_val)

    def clear(self, **kwargs: Any) -> None:
        if self._cache is not None:
            self._cache.clear(**kwargs)
