"""Proxy training. The exports are lazy, so that `nas.training.report` can be read without PyTorch."""

from typing import TYPE_CHECKING

from nas.lazy import exports

if TYPE_CHECKING:
    from nas.training.loop import train_on as train_on
    from nas.training.recipes import new_model as new_model
    from nas.training.report import History as History
    from nas.training.report import TrainingReport as TrainingReport
    from nas.training.run import train as train
    from nas.training.run import training_throughput as training_throughput
else:
    __getattr__, __dir__, __all__ = exports(__name__, __file__)
