"""Builds the table of a trained stack: the parameters, training record and warnings of each model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_bw.data.summaries import Array
from spark_bw.emissions.categorical import Categorical
from spark_bw.emissions.quadratic import QuadraticEmission
from spark_bw.inference.scores import PERCENTS
from spark_bw.model import table
from spark_bw.model.file import Quantiles, Training
from spark_bw.model.stack import get_member, take_models
from spark_bw.options import TrainOptions
from spark_bw.training.model_selection import compute_criteria
from spark_bw.training.records import RunRecord, find_unused_states, list_run_warnings
from spark_bw.training.stacked.calibration import calibrate_models
from spark_bw.training.stacked.em import StackedEMState
from spark_bw.training.stacked.group_stack import GroupBatch, GroupSymbols


class TrainedStack(NamedTuple):
    state: StackedEMState  # with the final models
    history: Array  # of each model in turn
    sample_updates: Array
    parameter_counts: Array
    unknown_symbols: dict[int, Array]  # by channel


@dataclass(frozen=True)
class StackWriter:
    batch: GroupBatch
    groups: Array
    options: TrainOptions
    record: RunRecord

    def _list_warnings(self, state: StackedEMState) -> list[list[str]]:
        totals, is_unused = take_models(self.batch.totals, self.groups), find_unused_states(state.occupancy)
        has_one_step = (totals.observations == totals.sequences) & (state.model.states > 1)
        is_unconverged = ~state.has_converged & (self.options.tol > 0)
        warnings: list[list[str]] = [[] for _ in self.groups]
        for k in np.flatnonzero(has_one_step | is_unconverged | is_unused.any(1)).tolist():
            warnings[k] = list_run_warnings(has_one_step[k], is_unconverged[k], self.options.max_iter, is_unused[k])
        for emission, prior in zip(state.model.emissions, state.m_step.emission_priors, strict=True):
            if isinstance(emission, QuadraticEmission):
                is_degenerate = emission.find_degenerate(prior, state.occupancy).reshape(len(warnings), -1).any(1)
                for k in np.flatnonzero(is_degenerate).tolist():
                    warnings[k] += get_member(emission, k).list_warnings(get_member(prior, k), state.occupancy[k])
        return warnings

    def _list_parameter_columns(self, trained: TrainedStack) -> dict[str, object]:
        models = trained.state.model
        columns: dict[str, object] = {"start": models.start, "transitions": models.transitions}
        if models.end is not None:
            columns["end"] = models.end
        for index, (emission, channel) in enumerate(zip(models.emissions, self.batch.channels, strict=True)):
            arrays: dict[str, object] = dict(emission.get_arrays())
            if isinstance(emission, Categorical) and isinstance(channel, GroupSymbols):
                entries, sizes = channel.list_entries(self.groups)
                symbols = channel.symbols.take(entries)
                if channel.vocabulary:
                    sizes = np.full(len(sizes), len(channel.vocabulary))
                    symbols = channel.vocabulary.array.take(np.tile(np.arange(sizes[0]), len(sizes)))
                is_listed = np.arange(len(emission.vocabulary)) < sizes[:, None, None].repeat(models.states, 1)
                rows = table.build_lists(emission.probabilities[is_listed], sizes.repeat(models.states))
                arrays = {
                    "symbols": table.build_lists(symbols.cast(pa.string()), sizes),
                    "probabilities": table.build_lists(rows, np.full(len(sizes), models.states)),
                    "unknown": emission.masses[..., -1],
                    "unknown_symbols": trained.unknown_symbols[index],
                }
            columns |= {f"emissions.{index}.{key}": array for key, array in arrays.items()}
        return columns

    def build_table(self, trained: TrainedStack, selection_passes: Array | int = 0) -> pa.Table:
        state, totals = trained.state, take_models(self.batch.totals, self.groups)
        calibration = calibrate_models(self.batch.data, self.groups, totals, state.model, self.options.seed)
        aic, bic = compute_criteria(calibration.log_likelihoods, trained.parameter_counts, totals.total_steps)
        history = trained.history * totals.unit_weight.repeat(state.history_length)
        training = {
            "log_likelihood": calibration.log_likelihoods * totals.unit_weight,
            "history": table.build_lists(history, state.history_length),
            "updates": state.history_length - 1,
            "sample_updates": trained.sample_updates,
            "passes": state.passes + 1 + (trained.sample_updates > 0) + selection_passes,
            "stop_reason": pa.array(["max_iter", "converged"]).take(state.has_converged.astype(np.int8)),
            "sequences": totals.sequences,
            "observations": totals.observations,
            "free_parameters": trained.parameter_counts,
            "aic": aic,
            "bic": bic,
            "occupancy": state.occupancy * totals.unit_weight[:, None],
            "quantiles.values": calibration.quantiles,
            "windows": calibration.windows,
            "window_limit": calibration.window_limits,
            "warnings": self._list_warnings(state),
        }
        shared = Training(log_likelihood=0, quantiles=Quantiles(percents=PERCENTS.tolist(), values=[]))
        document = self.record.build_document(get_member(state.model, 0), shared)
        columns = self._list_parameter_columns(trained) | {f"training.{key}": value for key, value in training.items()}
        return table.encode_stack(self.batch.keys.take(self.groups), document, columns)
