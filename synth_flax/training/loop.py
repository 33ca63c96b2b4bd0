"""The loop: steps, and between them logging, scoring, saving and stopping."""

import contextlib
import dataclasses
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import multihost_utils
from tqdm import tqdm

from synth_flax.config.run import TrainConfig
from synth_flax.data.encoding import Shape
from synth_flax.errors import Stopped, UserError
from synth_flax.parallel.hardware import CHIPS
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.runs.folder import RunFolder
from synth_flax.tasks.task import Metrics
from synth_flax.training.step import StepMetrics, TrainState

# The device always has this many steps queued. A longer queue would delay the save on SIGTERM.
STEPS_AHEAD = 4


class Meter:
    def __init__(self) -> None:
        self._pending: list[tuple[int, StepMetrics, int]] = []
        self.restart_clock()

    def add(self, step: int, metrics: StepMetrics, flops: int) -> None:
        self._pending.append((step, metrics, flops))
        if len(self._pending) > STEPS_AHEAD:
            self._pending[-1 - STEPS_AHEAD][1].loss.block_until_ready()

    def restart_clock(self) -> None:
        self._started, self._untimed = time.perf_counter(), len(self._pending)

    def read(self) -> Metrics:
        """Waits for the steps since the last reading, and refuses any that was not finite."""
        steps, timed_from = jax.device_get(self._pending), self._untimed
        seconds = time.perf_counter() - self._started
        self._pending = []
        for step, metrics, _ in steps:
            loss, norm = metrics.loss, metrics.gradient_norm
            if not (math.isfinite(loss) and math.isfinite(norm)):
                raise diverged(step, f"the loss is {loss:.4g} and its gradient {norm:.4g}")
        if not steps:
            return {}
        last, timed = steps[-1][1], steps[timed_from:]
        row: Metrics = {
            f"train/{name}": float(getattr(last, name))
            for name in ("loss", "gradient_norm", "learning_rate")
        }
        if timed:
            row["train/seconds_per_step"] = seconds / len(timed)
            row["train/tokens_per_second"] = sum(int(m.tokens) for _, m, _ in timed) / seconds
            row["train/flops_per_second"] = rate = sum(flops for *_, flops in timed) / seconds
            if chip := CHIPS.get(jax.devices()[0].device_kind):
                row["train/mfu"] = 100 * rate / (chip.peak_flops * len(jax.devices()))
        return row


def diverged(step: int, symptom: str) -> UserError:
    return UserError(
        f"training is not finite at step {step}: {symptom}. Nothing from then on was saved, and "
        "earlier checkpoints stay; run again with a lower optimizer.learning_rate"
    )


class StopRequests:
    def __init__(self) -> None:
        self.signal_number: int = signal.SIGTERM
        self._received = self._agreed = False
        self._earlier: dict[int, Any] = {}
        # With several hosts JAX's runtime owns SIGTERM, and finds a step that all can stop at.
        self._shared = jax.process_count() > 1

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT] if self._shared else [signal.SIGINT, signal.SIGTERM]
            self._earlier = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def due(self, steps_taken: int) -> bool:
        """Must be asked at every step, counting from 1 even in a resumed run.

        A signal that came before the first step is set for 1, and JAX would never pass it.
        """
        if self._shared:
            self._agreed = multihost_utils.reached_preemption_sync_point(steps_taken)
        return self.pending

    @property
    def pending(self) -> bool:
        """The same on every host. It outlasts a run that finished instead of stopping."""
        return self._agreed if self._shared else self._received

    def _receive(self, number: int, _: object) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received, self.signal_number = True, number
        if number == signal.SIGINT:
            # Not through `sys.stderr`, whose own write this handler may have interrupted.
            with contextlib.suppress(OSError):  # Ctrl-C also ends a pipe's reader, such as `tee`.
                os.write(2, b"\nsaving after this step and its scoring; Ctrl-C again not to wait\n")
        if self._shared:
            signal.raise_signal(signal.SIGTERM)


@dataclasses.dataclass(frozen=True)
class Loop:
    """`evaluate` is also told whether the step is the last; `flops` takes a batch's lengths."""

    config: TrainConfig
    folder: RunFolder
    batches: Any
    take_step: Callable[[TrainState, Any], tuple[TrainState, StepMetrics]]
    evaluate: Callable[[TrainState, bool], Metrics]
    flops: Callable[[int, int], int]
    stop: StopRequests

    def run(self, state: TrainState, first: int) -> Metrics:
        """Goes on from `first` finished steps, and returns the last scores."""
        config, meter, scores = self.config, Meter(), {}
        progress = tqdm(
            total=config.steps,
            initial=first,
            unit="step",
            mininterval=0.5,
            disable=not is_lead_host(),
        )
        with self.stop as stop, progress, contextlib.ExitStack() as profiler:
            # A run of no steps still saves and scores its starting point.
            for step in range(first + 1, config.steps + 1) or [0]:
                if step:
                    batch = next(self.batches)
                    state, metrics = self.take_step(state, batch)
                    meter.add(step, metrics, self.flops(*_shape(batch)))
                    progress.update()
                self._time_and_trace(step - first, state, meter, profiler)

                last = step == config.steps
                stopping = stop.due(step - first) and not last
                scoring = last or step % config.eval_every == 0
                logging = scoring or step % config.log_every == 0
                saving = last or stopping or step % config.checkpoint_every == 0
                if not (logging or saving):
                    continue
                row = meter.read()
                progress.set_postfix_str(_summary(row), refresh=False)
                if scoring:
                    scores = self._score(step, state, row)
                    row |= {f"eval/{key}": value for key, value in scores.items()}
                if logging:
                    self.folder.log(step, row)
                if saving:
                    self.folder.save(step, state, self.batches.get_state())
                if stopping:
                    raise Stopped(step, stop.signal_number)
                meter.restart_clock()
        return scores

    def _time_and_trace(
        self, taken: int, state: TrainState, meter: Meter, profiler: contextlib.ExitStack
    ) -> None:
        """Both begin after the first step, so that compiling is left out."""
        if taken == 1:
            jax.block_until_ready(state)
            meter.restart_clock()
            if self.config.profile_steps:
                folder = os.fspath(self.folder.path / "tensorboard")
                profiler.enter_context(jax.profiler.trace(folder))
        elif taken == 1 + self.config.profile_steps:
            jax.block_until_ready(state)
            profiler.close()

    def _score(self, step: int, state: TrainState, row: Metrics) -> Metrics:
        try:
            scores = self.evaluate(state, step == self.config.steps)
        except (Exception, KeyboardInterrupt):  # No training is lost to a lack of memory or time.
            self.folder.log(step, row)
            self.folder.save(step, state, self.batches.get_state())
            raise
        self.folder.save_if_best(step, state, scores)
        return scores


def _shape(batch: Any) -> Shape:
    return Shape(batch["source"].shape[-1] if "source" in batch else 0, batch["targets"].shape[-1])


def _summary(row: Metrics) -> str:
    forms = {"loss": "loss {:.3f}", "tokens_per_second": "{:,.0f} tokens/s", "mfu": "MFU {:.1f}%"}
    return ", ".join(
        form.format(row[f"train/{k}"]) for k, form in forms.items() if f"train/{k}" in row
    )
