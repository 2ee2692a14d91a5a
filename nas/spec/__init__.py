"""The spec: everything that a user says about a search."""

from nas.spec.files import load_spec
from nas.spec.schema import ObjectiveSpec, ServingSpec, Spec, validate

__all__ = ["ObjectiveSpec", "ServingSpec", "Spec", "load_spec", "validate"]
