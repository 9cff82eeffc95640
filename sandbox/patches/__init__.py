"""Turn a model's text in the `apply_patch` format into a list of file changes."""

from refold.sandbox.patches.errors import PatchError
from refold.sandbox.patches.plan import PatchPlan, plan_patch

__all__ = ["PatchError", "PatchPlan", "plan_patch"]
