"""What a checkpoint holds of a model: all of it, or only its PEFT adapters."""

import abc
import copy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from shardkeep._errors import InvalidArgumentError
from shardkeep._hf.export_record import SAFETENSORS_DTYPES, ExportRecord
from shardkeep._hf.setups import refusal
from shardkeep._torch.layouts import is_sharded
from shardkeep._torch.modules import ModuleState
from shardkeep._torch.subclasses import has_inner_tensors

MODEL, ADAPTERS = "model", "adapters"

_DEFAULT_ADAPTER = "default"


class Weights(abc.ABC):
    """A model's part of a checkpoint. Its states hold the model's own tensors, never copies.

    Make a new one if a part of the model has been wrapped since.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._view = ModuleState(model)

    @abc.abstractmethod
    def state(self, stored: Collection[str] = ()) -> dict[str, Any]:
        """What to save, or what to load a checkpoint with the keys `stored` into."""

    @abc.abstractmethod
    def describe(self, state: dict[str, Any], record: ExportRecord) -> None:
        """Adds the files of weights that `save_pretrained` would make of a `state`."""

    @abc.abstractmethod
    def write_settings(self, folder: Path) -> None:
        """Writes the other files that `save_pretrained` would."""

    def is_sharded(self) -> bool:
        """After an evaluation, FSDP's `parameters()` may be whole. Its state never is."""
        return any(map(is_sharded, self._tensors().values()))

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self._view.state_dict()
        return {key: it for key, it in state.items() if isinstance(it, torch.Tensor)}


def weights_of(trainer: Any, overridden: Collection[str]) -> Weights:
    """Refuses a model that could not be resumed or exported.

    `overridden` names the trainer's own methods for the model's files. They get real files, unless
    those would have to be gathered from shards.
    """
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if type(model).__name__.endswith("PeftMixedModel"):
        raise refusal("PeftMixedModel")
    files = InFiles(model)
    may_use_files = not (trainer.is_fsdp_enabled or files.is_sharded())
    if overridden and may_use_files:
        return files
    if "_load_from_checkpoint" in overridden:
        raise refusal("a sharded model in a trainer that overrides _load_from_checkpoint")
    if not _has_adapters(model):
        return _WholeModel(model)
    try:
        return _Adapters(model)
    except InvalidArgumentError:
        if may_use_files:
            return files
        raise


def _has_adapters(model: Any) -> bool:
    is_peft_model = any(it.__module__.startswith("peft.") for it in type(model).__mro__)
    return is_peft_model or bool(getattr(model, "_hf_peft_config_loaded", False))


class InFiles(Weights):
    """The trainer writes and reads the model's files itself, and they are attached."""

    def state(self, stored: Collection[str] = ()) -> dict[str, Any]:
        return {}

    def describe(self, state: dict[str, Any], record: ExportRecord) -> None:
        """An export gives attached files back as they are."""

    def write_settings(self, folder: Path) -> None:
        """The trainer writes these too."""


class _WholeModel(Weights):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if getattr(model, "hf_quantizer", None):
            raise refusal("a quantized model without a PEFT adapter")
        _check_storable(self._tensors())

    def state(self, stored: Collection[str] = ()) -> dict[str, Any]:
        return {MODEL: self.model}

    def describe(self, state: dict[str, Any], record: ExportRecord) -> None:
        tensors = self._tensors()
        ties = getattr(self.model, "all_tied_weights_keys", None) or {}
        copies = {key for key, source in ties.items() if tensors.get(key) is tensors.get(source)}
        kept = {key: it for key, it in tensors.items() if key not in copies}
        record.add_safetensors(f"{MODEL}.", "model.safetensors", kept)

    def write_settings(self, folder: Path) -> None:
        if not isinstance(self.model, PreTrainedModel):
            return
        model: Any = self.model
        model.config.dtype = str(model.dtype).removeprefix("torch.")
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


class _Adapters(Weights):
    """Each adapter under the keys of its file, and with it any base weight that is trained."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # An adapter that transformers added has no PeftModel around it, but its file's keys do.
        self._wrapper = "base_model.model." if isinstance(model, PreTrainedModel) else ""
        self._model_keys = {name: self._find_keys(name) for name in model.peft_config}
        for tensors in self._by_adapter().values():
            _check_storable(tensors)

    def state(self, stored: Collection[str] = ()) -> dict[str, Any]:
        adapters = self._by_adapter(stored)
        state: dict[str, Any] = {}
        if _DEFAULT_ADAPTER in adapters:
            state[MODEL] = adapters.pop(_DEFAULT_ADAPTER)
        return state | {ADAPTERS: adapters} if adapters else state

    def describe(self, state: dict[str, Any], record: ExportRecord) -> None:
        default = {_DEFAULT_ADAPTER: state[MODEL]} if MODEL in state else {}
        for name, tensors in (default | state.get(ADAPTERS, {})).items():
            path = f"{_subfolder(name)}adapter_model.safetensors"
            record.add_safetensors(_prefix(name), path, tensors)

    def write_settings(self, folder: Path) -> None:
        base = self.model if self._wrapper else self.model.get_base_model()
        for name, config in self.model.peft_config.items():
            config = copy.copy(config)
            config.inference_mode = True
            config.base_model_name_or_path = (
                config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
            )
            # Without a task, AutoPeftModel needs to be told the base model's class.
            cls = next(it for it in type(base).__mro__ if not it.__name__.startswith("FSDP"))
            mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
            config.save_pretrained(
                str(folder / _subfolder(name)),
                auto_mapping_dict=None if config.task_type else mapping,
            )

    def _find_keys(self, adapter: str) -> dict[str, str]:
        """The model's key for each key of an adapter's file.

        PEFT's own selection gathers shards, and asks the hub about the base model. So it is run
        only once, and on stand-ins.
        """
        from peft.utils.save_and_load import get_peft_model_state_dict

        config = self.model.peft_config[adapter]
        problem = f"sharding with PEFT's {config.peft_type.value}, whose file is not just weights"
        if config.is_prompt_learning or config.peft_type == "ADALORA":
            raise refusal(problem)
        stand_ins = {k: torch.empty(it.shape, device="meta") for k, it in self._tensors().items()}
        key_of = {id(it): key for key, it in stand_ins.items()}
        selected = get_peft_model_state_dict(self.model, dict(stand_ins), adapter)
        if not selected or any(id(it) not in key_of for it in selected.values()):
            raise refusal(problem)
        return {self._wrapper + key: key_of[id(it)] for key, it in selected.items()}

    def _by_adapter(self, stored: Collection[str] = ()) -> dict[str, dict[str, torch.Tensor]]:
        for name in self.model.peft_config.keys() - self._model_keys.keys():
            self._model_keys[name] = self._find_keys(name)
        tensors = self._tensors()
        adapters = {
            name: {key: tensors[own] for key, own in self._model_keys[name].items()}
            for name in self.model.peft_config
        }
        taken = {id(it) for adapter in adapters.values() for it in adapter.values()}
        first = next(iter(adapters))
        for own, tensor in tensors.items():
            key = self._wrapper + own
            if (tensor.requires_grad and id(tensor) not in taken) or _prefix(first) + key in stored:
                adapters[first].setdefault(key, tensor)
        return adapters


def _prefix(adapter: str) -> str:
    return f"{MODEL}." if adapter == _DEFAULT_ADAPTER else f"{ADAPTERS}.{adapter}."


def _subfolder(adapter: str) -> str:
    return "" if adapter == _DEFAULT_ADAPTER else f"{adapter}/"


def _check_storable(tensors: Mapping[str, torch.Tensor]) -> None:
    for key, tensor in tensors.items():
        is_packed = not is_sharded(tensor) and has_inner_tensors(tensor)
        if is_packed or tensor.dtype not in SAFETENSORS_DTYPES:
            kind = type(tensor).__name__ if is_packed else tensor.dtype
            raise refusal(f"weights that safetensors cannot hold: {key!r} is a {kind}")
