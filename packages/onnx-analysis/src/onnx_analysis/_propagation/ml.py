"""Result shapes of the `ai.onnx.ml` operators for which ONNX infers none, or not in every opset."""

from __future__ import annotations

from math import prod

import onnx_ir as ir

from onnx_analysis._propagation.facts import Fact, shaped
from onnx_analysis._propagation.run import ShapeRule, Step
from onnx_analysis._sizes import Size

_FLOAT = ir.DataType.FLOAT


def samples(step: Step) -> Size:
    """How many samples the input holds. A vector is one."""
    shape = step.shape(0)
    return shape[0] if len(shape) > 1 else 1


def _classifier(step: Step, *, is_pairwise: bool = False) -> list[Fact]:
    names = step.attribute("classlabels_strings")
    classes = len(
        names or step.attribute("classlabels_ints") or step.required("classlabels_int64s")
    )
    scores = classes * (classes - 1) // 2 if is_pairwise and classes > 2 else classes
    labels = shaped([samples(step)], ir.DataType.STRING if names else ir.DataType.INT64)
    return [labels, *_table(step, scores)]


def _support_vector_classifier(step: Step) -> list[Fact]:
    """Without probabilities, there is a score for each pair of classes."""
    is_pairwise = step.attribute("support_vectors") and not step.attribute("prob_a")
    return _classifier(step, is_pairwise=bool(is_pairwise))


def _table(step: Step, columns: int) -> list[Fact]:
    return [shaped((samples(step), columns), _FLOAT)]


def _array_feature_extractor(step: Step) -> list[Fact]:
    return [shaped((*(step.shape(0)[:-1] or [1]), prod(step.shape(1))))]


_RULES: dict[str, ShapeRule] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "FeatureVectorizer": lambda step: _table(step, sum(step.required("inputdimensions"))),
    "Imputer": lambda step: [shaped(step.shape(0), step.operand(0).dtype)],
    "LinearRegressor": lambda step: _table(step, step.attribute("targets", 1)),
    "Normalizer": lambda step: [shaped(step.shape(0), _FLOAT)],
    "Scaler": lambda step: [shaped(step.shape(0), _FLOAT)],
    "SVMClassifier": _support_vector_classifier,
    "SVMRegressor": lambda step: _table(step, 1),
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": lambda step: _table(step, step.attribute("n_targets")),
}
RULES = {f"ai.onnx.ml.{name}": rule for name, rule in _RULES.items()}
