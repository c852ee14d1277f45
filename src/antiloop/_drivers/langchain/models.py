"""Reading and changing the sampling of a LangChain chat model."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from langchain_core.language_models import BaseChatModel

from antiloop._core.providers import Provider, chat_provider
from antiloop._core.sampling import ALIASES, Sampling
from antiloop._drivers.langchain import internals

Kwargs = Mapping[str, Any]

GROUPS = ("extra_body", "options", "generation_config", "additional_model_request_fields")
"""Arguments that hold further request parameters, which win over the plain ones."""

_PROVIDERS: dict[str, Provider] = {
    "ChatOllama": "ollama",
    "ChatAnthropic": "anthropic",
    "ChatGoogleGenerativeAI": "gemini",
}


def _classes(model: BaseChatModel) -> list[str]:
    """By name, so that no provider's package need be installed."""
    return [base.__name__ for base in type(model).__mro__]


def _provider_of(model: Any, kwargs: Kwargs) -> Provider:
    classes = _classes(model)
    if "BaseChatOpenAI" not in classes:
        return next((_PROVIDERS[name] for name in classes if name in _PROVIDERS), "unknown")
    if internals.uses_responses_api(model, kwargs):
        return "openai-responses"
    url = getattr(model.root_async_client, "base_url", None) or model.openai_api_base or "https://api.openai.com"
    name = kwargs.get("model") or model.model_name or getattr(model, "deployment_name", None)
    return chat_provider(name, urlsplit(str(url)).hostname or "")


def _plain_layers(model: BaseChatModel, kwargs: Kwargs) -> list[Kwargs]:
    return [kwargs, vars(model).get("model_kwargs") or {}, vars(model)]


def _group(name: str, model: BaseChatModel, kwargs: Kwargs) -> Kwargs | None:
    """A group from a call replaces the model's own whole."""
    return next((layer[name] for layer in _plain_layers(model, kwargs) if isinstance(layer.get(name), Mapping)), None)


def sampling_of(model: BaseChatModel, kwargs: Kwargs) -> Sampling:
    """The sampling of the request that `model.invoke(..., **kwargs)` sends."""
    provider = _provider_of(model, kwargs)
    layers = _plain_layers(model, kwargs)
    if provider == "ollama" and "options" in kwargs:
        layers = [{"model": layer.get("model")} for layer in layers]
    groups = [group for name in GROUPS if (group := _group(name, model, kwargs))]
    sampling = Sampling.read(*groups, *layers, provider=provider)
    return sampling.model_copy(update={"locked": True}) if _has_fixed_sampling(model) else sampling


def _has_fixed_sampling(model: BaseChatModel) -> bool:
    if (model.profile or {}).get("temperature") is False or "temperature" not in type(model).model_fields:
        return True
    return "ChatGoogleGenerativeAI" in _classes(model) and internals.gemini_drops_temperature(model)


def resample(model: BaseChatModel, kwargs: Kwargs, target: Sampling) -> tuple[BaseChatModel, dict[str, Any]]:
    """A copy of `model`, and the arguments to add to `kwargs`, that together send `target`.

    Settings go on the copy's fields, where a later `bind_tools` keeps them, and wherever else would outrank those.
    """
    current = sampling_of(model, kwargs)
    update: dict[str, Any] = {}
    added: dict[str, Any] = {}
    fieldless = False
    for setting, aliases in ALIASES.items():
        if (value := getattr(target, setting)) == getattr(current, setting):
            continue
        value = list(value) if setting == "stop" else value
        added |= {alias: value for alias in aliases if alias in kwargs}
        field = next((alias for alias in aliases if alias in type(model).model_fields), None)
        fieldless |= field is None
        # ChatOllama refuses stop sequences that come both ways.
        if field and not (setting == "stop" and "stop" in kwargs):
            update[field] = value
        if setting == "model" and "deployment_name" in type(model).model_fields:
            update["deployment_name"] = value
        for name in ("model_kwargs", *GROUPS):
            group = added.get(name) or update.get(name) or _group(name, model, kwargs) or {}
            if held := {alias: value for alias in aliases if alias in group}:
                _put_group(name, {**group, **held}, model, kwargs, update, added)

    if current.provider == "openai-compatible" and target.repeat_penalty != current.repeat_penalty:
        body = added.get("extra_body") or update.get("extra_body") or _group("extra_body", model, kwargs) or {}
        _put_group("extra_body", {**body, **target.kwargs()["extra_body"]}, model, kwargs, update, added)
    copy: Any = model.model_copy(update=update) if update else model
    if update:
        internals.forget_cache_key(copy)
    if current.provider == "ollama" and (fieldless or "options" in kwargs):
        # Passing any option replaces them all, num_ctx included.
        options = internals.ollama_options(copy, kwargs.get("options"))
        added["options"] = {**options, **target.kwargs().get("options", {})}
    return copy, added


def _put_group(
    name: str, group: Kwargs, model: BaseChatModel, kwargs: Kwargs, update: dict[str, Any], added: dict[str, Any]
) -> None:
    own_field = name in type(model).model_fields and not any(
        name in layer for layer in _plain_layers(model, kwargs)[:2]
    )
    (update if own_field else added)[name] = group
