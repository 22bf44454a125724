"""What is being predicted: it decides the rows of a step, and how a model is measured."""

from recsys.data.store import Array
from recsys.training.engine import Engine
from recsys.training.tasks.base import Measured as Measured
from recsys.training.tasks.base import Task as Task
from recsys.training.tasks.click import ClickTask, SampledClickTask
from recsys.training.tasks.next_item import NextItemTask


def task_for(engine: Engine, training_rows: Array) -> Task:
    if engine.model.next_item:
        return NextItemTask(engine, training_rows)
    return (ClickTask if engine.dataset.schema.labels else SampledClickTask)(engine, training_rows)
