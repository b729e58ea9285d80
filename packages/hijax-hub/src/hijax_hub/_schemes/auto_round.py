"""AutoRound, which stores its integers in GPTQ's layout or in AWQ's."""

import functools
import re
from typing import Literal

import pydantic

import hijax
from hijax_hub._described import Closed, either
from hijax_hub._patterns import Pattern, Patterns
from hijax_hub._schemes import awq, gptq, makers
from hijax_hub._schemes.grouped import GroupSize
from hijax_hub._schemes.layer import Layer

MARKERS = {".qweight": ".weight"}


class Settings(Closed):
    harmless = f"{makers.GPTQMODEL} {makers.AUTO_ROUND}"

    bits: makers.Bits
    group_size: GroupSize
    sym: bool = False
    data_type: Literal["int"] = "int"
    packing_format: Literal[
        "auto",
        "auto_round",
        "auto_round:gptqmodel",
        "auto_round:auto_gptq",
        "auto_round:gptq",
        "auto_round:auto_awq",
        "auto_round:awq",
    ] = pydantic.Field("auto", validation_alias=either("packing_format", "backend"))
    extra_config: dict[Pattern, makers.Own] = pydantic.Field(default_factory=dict)

    @functools.cached_property
    def overrides(self) -> tuple[Patterns, list[makers.Own]]:
        """A key is a layer's name or, if it has a pattern's symbols, is searched for in names."""
        keys = [key for key in self.extra_config if re.search(r"[^\w.]", key)]
        owns = [self.extra_config[key] for key in keys]
        return Patterns(f".*(?:{key})" for key in keys), [*owns, makers.Own()]


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    if (own := settings.extra_config.get(layer.name)) is None:
        patterns, owns = settings.overrides
        own = owns[-1 if (found := patterns.first(layer.name)) is None else found]
    if own.data_type != "int":
        layer.refuse(f"its config has data_type={own.data_type!r} in extra_config, but integers")
    bits, group = own.bits or settings.bits, own.group_size or settings.group_size
    if settings.packing_format.endswith("awq"):
        return awq.weight(layer, bits, group)
    return gptq.weight(
        layer,
        bits,
        group,
        says_symmetric=settings.sym if own.sym is None else own.sym,
        is_less_one=settings.packing_format not in ("auto_round", "auto_round:gptqmodel"),
    )
