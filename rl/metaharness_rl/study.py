"""`train study`: every row of a recipe, from collecting to the comparison.

Each stage is a resumable run in a folder of its own, so a study keeps no other state.
"""

import dataclasses
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from metaharness import storage
from metaharness.errors import InputError
from metaharness.evaluation.evaluate import EvalResult
from metaharness.evaluation.stopping import Ending
from metaharness.harness.sources import load_harness
from metaharness.options import Options
from metaharness_rl import plan, stages
from metaharness_rl.collect import Collected, collect
from metaharness_rl.comparison import StudyResult, StudyRow, compared
from metaharness_rl.launch import launch
from metaharness_rl.recipe import Row
from metaharness_rl.report import write_report
from metaharness_rl.results import Trained, spent_in

log = logging.getLogger("metaharness")


class _Stopped(Exception):
    """A stage ended early, and the same command resumes it."""


@dataclass
class Study:
    rows: dict[str, Row]
    split: str
    folder: Path
    budget_usd: float | None
    _data: dict[str, Path] = field(default_factory=dict)
    _trained: dict[str, Trained] = field(default_factory=dict)
    _ending: Ending = field(default_factory=Ending)

    def run(self) -> StudyResult:
        done: dict[str, StudyRow] = {}
        with suppress(_Stopped):
            for key, row in self.rows.items():
                if row.train == "sft":
                    self._data[key] = self._collect(row)
            for key in plan.order(self.rows):
                log.info(f"Row: {self.rows[key].title or key}")
                done[key] = self._take(key, done)
        rows = [done[key] for key in self.rows if key in done]
        ending, cost = self._ending, spent_in([self.folder])
        result = StudyResult(str(self.folder), self.split, rows, cost, ending.reason, ending.detail)
        write_report(result)
        return result

    def _collect(self, row: Row) -> Path:
        """Rows with the same harness and teacher share their data."""
        first = next(k for k, r in self.rows.items() if plan.lessons(r) == plan.lessons(row))
        out, teacher = self.folder / "data" / first, row.teacher
        if first not in self._data:
            options = plan.teacher_options(row)
            result = collect(
                row.harness,
                row.tasks,
                teacher.model,
                self._placed(options, out),
                online=teacher.learn,
                trust=row.trust,
                min_score=teacher.min_score,
                validation=teacher.validation,
            )
            self._require_complete(result)
            log.info(f"The teacher won {result.wins:,} of {result.episodes:,} episodes.")
        return out

    def _take(self, key: str, done: dict[str, StudyRow]) -> StudyRow:
        row, out = self._started(self.rows[key]), self.folder / "rows" / key
        harness, memory = row.harness, self._memory(row)
        if row.train:
            row = replace(row, budget_usd=self._left(out))
            if row.train == "sft":
                trained = stages.run_sft(self._data[key], row, out)
            else:
                trained = stages.run_grpo(row, out, memory)
            self._require_complete(trained)
            assert trained.model and trained.harness
            self._trained[key] = trained
            row, harness, memory = replace(row, model=trained.model), trained.harness, None
        options = dataclasses.replace(plan.evaluation_options(row), memory=memory)
        result: EvalResult = launch(
            "metaharness.evaluation.evaluate:evaluate",
            *(harness, row.tasks, plan.evaluated_model(row)),
            self._placed(options, self.folder / "evaluations" / self.split / key),
            split=self.split,
            trust=row.trust,
        )
        self._require_complete(result)
        return compared(key, row, harness, result, self._trained.get(key), done.get(row.start))

    def _started(self, row: Row) -> Row:
        """The row with the folder of the model that it starts from."""
        if row.start:
            return replace(row, model=str(self._trained[row.start].model))
        if row.model == stages.SCRATCH and not row.frozen:
            key = storage.digest(row.scratch, row.seed)[:8]
            data, folder = list(dict.fromkeys(self._data.values())), self.folder / f"scratch-{key}"
            return replace(row, model=str(stages.scratch_model(data, row, folder)))
        return row

    def _memory(self, row: Row) -> Path | None:
        """That of the row named; or else of the row started from, if it has the same harness."""
        if not (source := self._trained.get(row.memory_of or row.start)):
            return None
        same = load_harness(str(source.harness))[0].hash == load_harness(row.harness)[0].hash
        memory = Path(str(source.harness), "memory")
        return memory if memory.is_dir() and (same or row.memory_of) else None

    def _placed(self, options: Options, out: Path) -> Options:
        return dataclasses.replace(options, out=out, budget_usd=self._left(out))

    def _left(self, stage: Path) -> float | None:
        """A stage's cap is the study's, less what the other stages have spent."""
        if self.budget_usd is None:
            return None
        if (spent := spent_in([self.folder])) is None:
            raise InputError(f"{self.folder} has made calls of no known price, so it has no cap.")
        return max(self.budget_usd - spent + (spent_in([stage]) or 0), 0)

    def _require_complete(self, stage: Collected | Trained | EvalResult) -> None:
        if stage.stop_reason != "complete":
            self._ending = Ending(stage.stop_reason, stage.stop_detail)
            raise _Stopped
