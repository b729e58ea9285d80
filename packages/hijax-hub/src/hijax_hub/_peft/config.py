"""adapter_config.json."""

import functools
import math
import pathlib
from typing import Literal

import pydantic

from hijax_hub import _files
from hijax_hub._described import Closed, Section, Size
from hijax_hub._files import Json
from hijax_hub._patterns import Pattern, Patterns

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE = "Merge it into the model with PEFT's merge_and_unload, and load that."
# hijax-hub 0.1.0 wrote exactly these keys, and beside them any notes that its caller passed.
_FIRST_KEYS = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_FIRST_KEYS |= {"target_modules", "modules_to_save", "fan_in_fan_out"}


class Config(Closed):
    advice = MERGE
    # The tensors show which layers and biases were trained. The rest is for training, or is a note.
    harmless = """
        target_modules exclude_modules layers_to_transform layers_pattern bias lora_bias lora_dropout
        modules_to_tie target_modules_to_tie megatron_config megatron_core runtime_config eva_config
        corda_config loftq_config qalora_group_size inference_mode base_model_name_or_path revision
        auto_mapping peft_version
    """

    peft_type: Literal["LORA"]
    task_type: str = "CAUSAL_LM"
    r: Size = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[Pattern, Size] = pydantic.Field(default_factory=dict)
    alpha_pattern: dict[Pattern, float] = pydantic.Field(default_factory=dict)
    fan_in_fan_out: bool = False
    modules_to_save: list[str] = pydantic.Field(default_factory=list)
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    @pydantic.field_validator("init_lora_weights")
    @classmethod
    def _leaves_the_base(cls, start: bool | str) -> bool | str:
        plain = "gaussian", "eva", "orthogonal", "mica", "nora"
        if isinstance(start, str) and start.lower() not in plain:
            raise ValueError(
                "that start changes the base model as well. Save the adapter again with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it"
            )
        return start

    @functools.cached_property
    def ranks(self) -> tuple[Patterns, list[int]]:
        return Patterns(self.rank_pattern, at_end=True), [*self.rank_pattern.values(), self.r]

    @functools.cached_property
    def alphas(self) -> tuple[Patterns, list[float]]:
        alphas = [*self.alpha_pattern.values(), self.lora_alpha]
        return Patterns(self.alpha_pattern, at_end=True), alphas

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = (
            values[-1 if (found := patterns.first(module)) is None else found]
            for patterns, values in (self.ranks, self.alphas)
        )
        return int(rank), alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read(folder: pathlib.Path) -> tuple[Config, Json]:
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise ValueError(
                f"it has no {file}. Give a folder that PEFT's save_pretrained wrote, with "
                "safe_serialization=True, since a .bin file cannot be read without running code."
            )
    values = _files.read_json(folder / CONFIG)
    # Every PEFT that has `use_rslora` also writes `megatron_core`.
    if values.keys() >= _FIRST_KEYS and "megatron_core" not in values:
        known = {*Config.model_fields, *Config.harmless.split()}
        values = {key: value for key, value in values.items() if key in known}
    return Config.read(Section(values, CONFIG)), values
