"""The hooks through which hijax finds this package."""

from typing import Any

import hijax
from hijax_rank1 import (
    _algebra,
    _lora,
    _norms,
    _parts,
    _products,
    _systems,
    _tangents,
    _truncation,
    _types,
)


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {
        "hijax-rank1/Rank1": _types.Rank1Ty,
        "hijax-rank1/LowRank": _types.LowRankTy,
        "hijax-rank1/LoRA": _lora.LoRATy,
        "hijax-rank1/Shifted": _parts.ShiftedTy,
    }


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    return [
        *(_types.outer_p, _types.low_rank_p, _products.product_p, _tangents.tangent_product),
        *(_algebra.transpose, _algebra.cast, _algebra.scale, _algebra.add),
        *(_algebra.slice_, _algebra.take, _truncation.truncate_p),
        *(_norms.diagonal_p, _norms.norm_p, _systems.solve_p, _systems.slogdet_p),
        _systems.inverse_p,
    ]


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_rank1 import _cases

    return _cases.CASES
