"""The public API for comparing and evaluating models. See docs/compare.md and docs/eval.md."""

from refold.runtime.evals.comparison import Comparison, compare
from refold.runtime.evals.evaluation import Evaluation, evaluate
from refold.runtime.evals.scores import Difference, Score
from refold.runtime.evals.tasks import EXAMPLES
from refold.runtime.evals.trial import Limits, Run

__all__ = [
    "EXAMPLES",
    "Comparison",
    "Difference",
    "Evaluation",
    "Limits",
    "Run",
    "Score",
    "compare",
    "evaluate",
]
