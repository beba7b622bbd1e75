"""What `record_norms` adds to a step."""

import functools

import optimcore as oc
from benchmarks.contestants import ADAMW, Default, Optimcore
from benchmarks.measurement import cost, named
from benchmarks.workloads import WORKLOADS


def recording(effort):
    given = WORKLOADS["gpt-11m"].weights(), WORKLOADS["gpt-11m"].gradient_sets()
    make = functools.partial(oc.AdamW, **ADAMW, record_norms=True)
    for label, kind in (("default", Default), ("unchecked", Optimcore)):
        ours, plain = kind(*given, make=make), named("without", kind(*given))
        yield cost(f"AdamW with record_norms, {label}, gpt-11m", ours, plain, effort, at_most=1.1)
