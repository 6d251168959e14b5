"""What a save notes of the transformers models in its state, so that they can be served alone.

client/formats/export/model_choice.h describes the record.
"""

import contextlib
import copy
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._torch.modules import ModuleState, modules_in

_FILE = ".shardkeep-models.json"


def record_of(state: Any) -> dict[str, bytes]:
    """The file to attach, if there is one. It runs no hook or collective, and asks no hub."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    models = []
    for outer, view in modules_in(state):
        # Nobody asked for this, so a configuration that cannot be written must not fail the save.
        with contextlib.suppress(Exception):
            models += [it | {"prefix": outer + it["prefix"]} for it in _described(view)]
    return {_FILE: json.dumps({"models": models}).encode()} if models else {}


def _described(view: ModuleState) -> Iterator[dict[str, Any]]:
    """The outermost such model, unless what is around it has parameters of its own."""
    whole = sys.modules["transformers.modeling_utils"].PreTrainedModel
    adapted = getattr(sys.modules.get("peft"), "PeftModel", ())
    prefix, model = next(
        (it for it in view.parts if isinstance(it[1], (whole, adapted))), ("", None)
    )
    if model is None or len(list(model.parameters())) != len(list(view.module.parameters())):
        return
    has_adapters = not isinstance(model, whole) or getattr(model, "_hf_peft_config_loaded", False)
    description = _adapter(model) if has_adapters else _whole_model(model)
    yield description | {"prefix": view.unwrap(prefix)}


def _whole_model(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [_class_of(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    files = {"config.json": _text(config)}
    if getattr(model, "generation_config", None):
        files["generation_config.json"] = model.generation_config.to_json_string()
    own = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = [key for key, source in ties.items() if key in own and own[key] is own.get(source)]
    return {"files": files, "tied": tied}


def _adapter(model: Any) -> dict[str, Any]:
    """The active adapter. PEFT itself picks and renames its keys, from stand-ins."""
    from peft.utils.save_and_load import get_peft_model_state_dict

    is_wrapped = hasattr(model, "get_base_model")
    base = model.get_base_model() if is_wrapped else model
    (name,) = model.active_adapters if is_wrapped else model.active_adapters()
    view = ModuleState(model)
    tensors = {
        view.unwrap(prefix + key): tensor
        for prefix, part in view.parts
        for key, tensor in (part._parameters | part._buffers).items()
        if tensor is not None
    }
    stand_ins = {key: torch.empty(it.shape, device="meta") for key, it in tensors.items()}
    key_of = {id(it): key for key, it in stand_ins.items()}
    config = copy.copy(model.peft_config[name])
    targets = config.target_modules or ()
    has_own_embeddings = base.config.get_text_config().vocab_size != _first_vocabulary(
        base.name_or_path, base.config.get_text_config().vocab_size
    ) or any(it in targets for it in ("embed_tokens", "lm_head"))
    picked = get_peft_model_state_dict(
        model, dict(stand_ins), name, save_embedding_layers=has_own_embeddings
    )
    wrapper = "" if is_wrapped else "base_model.model."
    keys = {wrapper + key: key_of[id(it)] for key, it in picked.items()}

    settings = config.to_dict() | {"inference_mode": True}
    settings["base_model_name_or_path"] = config.base_model_name_or_path or base.name_or_path
    if not config.task_type:  # AutoPeftModel then needs to be told the base model's class.
        cls = _class_of(base)
        settings["auto_mapping"] = {
            "base_model_class": cls.__name__,
            "parent_library": cls.__module__,
        }
    return {"files": {"adapter_config.json": _text(settings)}, "keys": keys}


@functools.cache
def _first_vocabulary(source: str, otherwise: int) -> int:
    """The size of the base model's vocabulary before any resizing, if its files are at hand."""
    try:
        config = sys.modules["transformers"].AutoConfig.from_pretrained(
            source, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return otherwise
    return int(config.get_text_config().vocab_size)


def _class_of(model: Any) -> type:
    """`fully_shard` puts a class of its own in front."""
    return next(it for it in type(model).__mro__ if not it.__name__.startswith("FSDP"))


def _text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"  # Of sets.
