"""What a save notes of the transformers models in its state, so that they can be served alone.

client/formats/export/model_choice.h describes the record.
"""

import json
import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardkeep._state.keys import as_utf8
from shardkeep._torch.modules import ModuleState, modules_in

_FILE = ".shardkeep-models.json"

# For each model: the adapter's name and the shapes that its keys were found for, and those keys.
_known_keys: WeakKeyDictionary[Any, tuple[str, Any, dict[str, str]]] = WeakKeyDictionary()


def record_of(state: Any) -> dict[str, bytes]:
    """The file to attach, if there is one. It runs no hook or collective, and asks no hub."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    models = []
    for outer, view in modules_in(state):
        if not (found := _model_in(view)):
            continue
        prefix, model = found
        try:
            description = _adapter(model) if _has_adapters(model) else _whole_model(model)
        except Exception as error:  # Nobody asked for this, so it must not fail the save.
            description = {"problem": as_utf8(f"{type(error).__name__}: {error}")}
        models.append(description | {"prefix": as_utf8(outer + view.unwrap(prefix))})
    return {_FILE: json.dumps({"models": models}).encode()} if models else {}


def _model_in(view: ModuleState) -> tuple[str, Any] | None:
    """The outermost such model and its prefix, unless what is around it has parameters too."""
    whole = getattr(sys.modules["transformers.modeling_utils"], "PreTrainedModel", ())
    kinds: Any = whole, getattr(sys.modules.get("peft"), "PeftModel", ())
    for prefix, part in view.parts:
        if isinstance(part, kinds):
            is_all = not prefix or len([*part.parameters()]) == len([*view.module.parameters()])
            return (prefix, part) if is_all else None
    return None


def _has_adapters(model: Any) -> bool:
    return hasattr(type(model), "get_base_model") or bool(
        getattr(model, "_hf_peft_config_loaded", False)
    )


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
    """The active one."""
    is_wrapped = hasattr(type(model), "get_base_model")
    base = model.get_base_model() if is_wrapped else model
    name, *others = model.active_adapters if is_wrapped else model.active_adapters()
    config = model.peft_config[name]
    if others or config.is_prompt_learning:
        raise ValueError("only one active adapter, of trained weights, can be served alone")
    wrapper = "" if is_wrapped else "base_model.model."
    keys = {wrapper + key: own for key, own in _adapter_keys(model, base, name).items()}

    settings = config.to_dict() | {"inference_mode": True}
    settings["base_model_name_or_path"] = config.base_model_name_or_path or base.name_or_path
    if not config.task_type:  # AutoPeftModel then needs to be told the base model's class.
        cls = _class_of(base)
        settings["auto_mapping"] = {
            "base_model_class": cls.__name__,
            "parent_library": cls.__module__,
        }
    return {"files": {"adapter_config.json": _text(settings)}, "keys": keys}


def _adapter_keys(model: Any, base: Any, name: str) -> dict[str, str]:
    """PEFT itself picks and renames them, from stand-ins. That is slow, so they are kept."""
    from peft.utils.save_and_load import get_peft_model_state_dict

    view = ModuleState(model)
    shapes = {
        view.unwrap(prefix + key): tensor.shape
        for prefix, part in view.parts
        for key, tensor in (part._parameters | part._buffers).items()
        if tensor is not None
    }
    if (known := _known_keys.get(model)) and known[:2] == (name, shapes):
        return known[2]
    targets = model.peft_config[name].target_modules or ()
    with_embeddings = _may_be_resized(base) or "embed_tokens" in targets or "lm_head" in targets
    stand_ins = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    key_of = {id(it): key for key, it in stand_ins.items()}
    picked = get_peft_model_state_dict(
        model, dict(stand_ins), name, save_embedding_layers=with_embeddings
    )
    if not key_of.keys() >= set(map(id, picked.values())):
        raise ValueError("this adapter's file is not simply its trained weights")
    keys = {key: key_of[id(it)] for key, it in picked.items()}
    _known_keys[model] = name, shapes, keys
    return keys


def _may_be_resized(base: Any) -> bool:
    """Whether its vocabulary may differ from that of the files that it was loaded from."""
    size = getattr(base.config.get_text_config(), "vocab_size", None)
    if size is None or not base.name_or_path:
        return False
    try:
        first = sys.modules["transformers"].AutoConfig.from_pretrained(
            base.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return True
    return bool(first.get_text_config().vocab_size != size)


def _class_of(model: Any) -> type:
    """`fully_shard` puts a class of its own in front."""
    return next(it for it in type(model).__mro__ if not it.__name__.startswith("FSDP"))


def _text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"  # Of sets.
