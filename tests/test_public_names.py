"""The public names are a promise, so none comes or goes by accident."""

import inspect

import pytest

import optimcore as oc

TOP_LEVEL = """
    Adadelta Adagrad Adam AdamW Adamax EmaState EmptyState GradientTransformation
    GradientTransformationExtraArgs MaskOrFn MaskedNode MaskedState Momentum NAdam Optimizer
    Param RMSprop SGD ScalarOrSchedule ScaleByAdaDeltaState ScaleByAdamState ScaleByAmsgradState
    ScaleByLionState ScaleByRStdDevState ScaleByRmsState ScaleByRssState ScaleByScheduleState
    Schedule TraceState adadelta adagrad adam adamax adamw add_decayed_weights amsgrad
    apply_updates array_namespace call chain clip clip_by_global_norm cond constant_schedule
    cosine_decay_schedule ema get_num_threads global_norm identity join_schedules lamb
    linear_schedule lion masked per_leaf polynomial_schedule rmsprop scale scale_by_adadelta
    scale_by_adam scale_by_adamax scale_by_amsgrad scale_by_learning_rate scale_by_lion
    scale_by_rms scale_by_rss scale_by_schedule scale_by_stddev scale_by_trust_ratio schedules
    set_num_threads sgd trace tree warmup_cosine_decay_schedule with_extra_args_support
"""
SCHEDULES = """
    constant_schedule cosine_decay_schedule join_schedules linear_schedule polynomial_schedule
    warmup_cosine_decay_schedule
"""
TREE = "Tree cast_like leaves map zeros_like"


@pytest.mark.parametrize(
    ("module", "names"),
    [(oc, TOP_LEVEL), (oc.schedules, SCHEDULES), (oc.tree, TREE)],
    ids=["optimcore", "schedules", "tree"],
)
def test_public_names_are_these(module, names):
    assert sorted(module.__all__) == sorted(names.split())
    assert all(hasattr(module, name) for name in module.__all__)


def test_public_functions_and_classes_are_documented():
    public = [getattr(oc, name) for name in oc.__all__]
    defined = [value for value in public if inspect.isfunction(value) or type(value) is type]
    assert [value.__name__ for value in defined if not value.__doc__] == []
