"""What the tools that write GPTQ's and AWQ's layouts put in their configs, under any label."""

import functools
from typing import Annotated, Literal

import pydantic

from hijax_hub._described import Closed, either
from hijax_hub._patterns import Patterns, compiled
from hijax_hub._schemes.grouped import GroupSize

Bits = Literal[2, 3, 4, 8]

# These record how the weights were chosen and which layers were, or pick a kernel. GPTQModel's,
# AutoGPTQ's, AutoAWQ's and Transformers' are one list, since each copies the others' keys.
GPTQMODEL = """
    quant_method method lm_head damp_percent damp_auto_increment static_groups true_sequential mse
    act_group_aware hyb_act model_name_or_path model_file_base_name dataset tokenizer batch_size
    pad_token_id model_seqlen max_input_length cache_block_outputs block_name_to_quantize
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_not_convert backend
    use_cuda_fp16 use_exllama disable_exllama disable_exllamav2 exllama_config
"""
AUTO_ROUND = """
    quant_method provider autoround_version amp batch_size dataset enable_minmax_tuning iters lr
    enable_norm_bias_tuning enable_quanted_input use_quant_input enable_alg_ext minmax_lr nsamples
    n_samples gradient_accumulate_steps low_gpu_mem_usage scale_dtype seqlen train_bs
    block_name_to_quantize to_quant_block_names quant_block_list modules_in_block_to_quantize
    act_bits act_data_type act_group_size act_sym act_dynamic static_kv_dtype static_kv_granularity
    static_attention_dtype static_attention_granularity
"""


class Own(Closed):
    """What one layer has in place of the model's settings."""

    harmless = f"{GPTQMODEL} {AUTO_ROUND} pack_dtype"

    # A layer of 16 bits or more is left in floats, so it never gets here.
    bits: Literal[2, 3, 4, 8, 16, 32] | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    data_type: Literal["int", "fp", "float", "bfloat", "float16", "bfloat16"] = "int"


def _unsigned(pattern: str) -> str:
    return pattern.removeprefix("+:").removeprefix("-:")


def _signed_pattern(text: str) -> str:
    compiled(_unsigned(text))
    return text


class Grouped(Closed):
    """The settings that GPTQ and AWQ share."""

    harmless = f"{GPTQMODEL} {AUTO_ROUND}"

    bits: Bits = pydantic.Field(validation_alias=either("bits", "w_bit", "wbits"))
    group_size: GroupSize = pydantic.Field(validation_alias=either("group_size", "q_group_size"))
    data_type: Literal["int"] = "int"
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[Annotated[str, pydantic.AfterValidator(_signed_pattern)], Own] = pydantic.Field(
        default_factory=dict
    )
    # The tensors settle these, so two files that differ in them still mean one model.
    sym: bool = pydantic.Field(False, exclude=True)
    desc_act: bool = pydantic.Field(False, exclude=True)
    meta: dict[str, object] = pydantic.Field(default_factory=dict, exclude=True)

    @functools.cached_property
    def overrides(self) -> tuple[Patterns, list[Own]]:
        return Patterns(map(_unsigned, self.dynamic)), [*self.dynamic.values(), Own()]

    def for_layer(self, name: str) -> Own:
        patterns, owns = self.overrides
        return owns[-1 if (found := patterns.first(name)) is None else found]
