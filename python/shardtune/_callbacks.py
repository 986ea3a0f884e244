"""The user's functions that take part in a run, and the replies to the program's requests (src/base/caller.h)."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ._errors import InputError
from ._reward_calls import BadRewardError, describe_failure, score
from ._rewards import Rewards


@dataclass
class Event:
    """A step or a validation that has just ended. The run waits while the callbacks have it."""

    kind: Literal["step", "validation"]
    metrics: dict[str, Any]
    """Its line of metrics.jsonl or eval.jsonl."""
    _is_stopped: bool = field(default=False, init=False, repr=False)

    @property
    def step(self) -> int:
        """The steps taken so far, which is 0 for the validation before training."""
        return int(self.metrics["step"])

    def stop(self) -> None:
        """Ends training after this step. The run saves a checkpoint and its result, and `train` returns."""
        self._is_stopped = True


class Callback:
    """A base for callbacks with a method for each kind of event. A plain function of an `Event` is a callback too."""

    def on_step(self, event: Event) -> None:
        """Called after each optimizer step."""

    def on_validation(self, event: Event) -> None:
        """Called after each validation."""

    def __call__(self, event: Event) -> None:
        (self.on_step if event.kind == "step" else self.on_validation)(event)


class Metric:
    """A function of a validation's answers, with a name and a direction.

    It is called as `function(answers, expected)`, and also with `prompts=` if it has a parameter of that name. It
    returns a number, or a list with a number or None for each answer, whose mean is then the metric.

    Args:
        function: The function.
        name: Its name in the logs and for `eval.best`. The default is the function's own.
        greater_is_better: Its direction for `eval.best`. The default is True, unless the name ends in "loss".
    """

    def __init__(
        self, function: Callable[..., Any], *, name: str | None = None, greater_is_better: bool | None = None
    ) -> None:
        self.function = function
        self.name: str = name or str(getattr(function, "__name__", ""))
        self._greater_is_better = greater_is_better

    @property
    def greater_is_better(self) -> bool:
        return not self.name.endswith("loss") if self._greater_is_better is None else bool(self._greater_is_better)

    def _score(self, samples: Sequence[Mapping[str, Any]]) -> float | list[float | None] | None:
        answers, expected, prompts = ([sample[key] for sample in samples] for key in ("answer", "expected", "prompt"))
        wants_prompts = "prompts" in inspect.signature(self.function).parameters
        value = self.function(answers, expected, **({"prompts": prompts} if wants_prompts else {}))
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple):
            return self._number(value)
        if len(value) != len(samples):
            raise InputError(f"the metric {self.name} returned {len(value)} numbers; return 1, or {len(samples)}")
        return [self._number(own) for own in value]

    def _number(self, value: Any) -> float | None:
        if value is not None and (isinstance(value, str) or not hasattr(value, "__float__")):
            kind = type(value).__name__
            raise InputError(f"the metric {self.name} returned a {kind}; return a number, or one for each answer")
        return float(value) if value is not None and math.isfinite(value) else None


def take_metrics(settings: dict[str, Any], more: Any) -> list[Metric]:
    """Takes the functions out of the flat settings' `eval` keys, where `more` joins `eval.metrics`."""
    given = [*_metrics_in(settings.pop("eval.metrics", None)), *_metrics_in(more)]
    names = [item for item in given if isinstance(item, str)]
    metrics = [item for item in given if isinstance(item, Metric)]
    if names:
        settings["eval.metrics"] = names
    if callable(best := settings.get("eval.best")) or isinstance(best, Metric):
        chosen = _as_metric(best)
        if not any(metric.function == chosen.function for metric in metrics):
            metrics.append(chosen)
        settings["eval.best"] = next(metric.name for metric in metrics if metric.function == chosen.function)
    if any(metric.name in ("", "<lambda>") for metric in metrics):
        raise InputError("metrics: a function has no name; give it one, as in metrics={'mine': function}")
    return metrics


def _metrics_in(given: Any) -> list[str | Metric]:
    if isinstance(given, Mapping):
        return [_as_metric(item, name) for name, item in given.items()]
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [item if isinstance(item, str) else _as_metric(item) for item in items]


def _as_metric(item: Any, name: str | None = None) -> Metric:
    if isinstance(item, Metric):
        return Metric(item.function, name=name or item.name, greater_is_better=item._greater_is_better)
    if not callable(item):
        raise InputError(f"metrics has a {type(item).__name__}; give functions, or the names of built-in metrics")
    return Metric(item, name=name)


class Responder:
    """This side of the channel to the program."""

    def __init__(self, callbacks: Any = None, metrics: Iterable[Metric] = (), rewards: Rewards | None = None) -> None:
        self._callbacks = list(callbacks if isinstance(callbacks, Iterable) else [callbacks] if callbacks else [])
        self._metrics = list(metrics)
        self._rewards = rewards or {}
        self.was_asked = False
        self.reward_failure: Exception | None = None
        for callback in self._callbacks:
            if not callable(callback) or isinstance(callback, type):
                raise InputError(f"callbacks has {callback!r}; give functions, or instances of shardtune.Callback")

    def describe(self) -> dict[str, Any]:
        metrics = [{"name": metric.name, "greater_is_better": metric.greater_is_better} for metric in self._metrics]
        return {"watches": bool(self._callbacks), "metrics": metrics, "rewards": list(self._rewards)}

    def reply(self, request: Mapping[str, Any]) -> dict[str, Any]:
        self.was_asked = True
        if request["kind"] == "reward":
            return {"id": request["id"], **self._reward(request)}
        if request["kind"] == "score":
            scores = {metric.name: metric._score(request["samples"]) for metric in self._metrics}
            return {"id": request["id"], "scores": scores}
        event = Event(request["kind"], request["metrics"])
        for callback in self._callbacks:
            callback(event)
        return {"id": request["id"], "end": event._is_stopped}

    def _reward(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """A failure goes to the program, which knows the row's place, and saves before it ends."""
        try:
            return score(self._rewards[request["name"]], request)
        except Exception as error:
            self.reward_failure = None if isinstance(error, BadRewardError) else error
            return describe_failure(error)
