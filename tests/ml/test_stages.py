"""The `pyspark.ml` estimator, model and evaluator."""

import inspect
import re
import textwrap

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import Tokenizer
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

import spark_bw as bw
from spark_bw.ml import BaumWelch, BaumWelchModel, LogLikelihoodEvaluator
from tests.reference import (
    assert_close,
    build_categorical_dict,
    build_model,
    build_small_model,
    build_sticky_model,
    flatten_parameters,
    sample_ragged_sequences,
)

TEXTS = [" ".join(map(str, sequence)) for sequence in sample_ragged_sequences(build_sticky_model(), 150, 40)]


@pytest.fixture
def frame(spark):
    return spark.createDataFrame([(text, 1.0 + k % 2) for k, text in enumerate(TEXTS)], "text string, w double")


def test_pipeline_matches_fit_after_overwrite_and_load(frame, tmp_path):
    stage = BaumWelch(k=3, weightCol="w", options={"end": True, "restarts": 2}).setFeaturesCol("words").setSeed(4)
    fitted = Pipeline(stages=[Tokenizer(inputCol="text", outputCol="words"), stage]).fit(frame)
    for _ in range(2):
        fitted.write().overwrite().save(str(tmp_path / "pipeline"))
    loaded = PipelineModel.load(str(tmp_path / "pipeline"))
    expected = bw.fit(TEXTS, states=3, end=True, restarts=2, seed=4, weight=[1, 2] * 75)
    assert_close(flatten_parameters(loaded.stages[1].hmm), flatten_parameters(expected))
    result = loaded.transform(frame)
    assert result.columns == ["text", "w", "words", "prediction", "logLikelihood", "observations"]
    assert [row.prediction for row in result.collect()] == [path.tolist() for path in expected.decode(TEXTS)]
    observation_count = np.dot([1, 2] * 75, [len(text.split()) for text in TEXTS])
    assert LogLikelihoodEvaluator(weightCol="w").evaluate(result) == pytest.approx(
        expected.training.log_likelihood / observation_count
    )


def test_stage_params_survive_save_and_load(spark, tmp_path):
    for stage in (
        BaumWelch(k=5, tol=0.5, options={"end": True}),
        BaumWelchModel(build_small_model()),
        LogLikelihoodEvaluator(lengthCol="n"),
    ):
        stage.write().overwrite().save(str(tmp_path / "stage"))
        loaded = type(stage).load(str(tmp_path / "stage"))
        assert {p.name: v for p, v in loaded.extractParamMap().items()} == {
            p.name: v for p, v in stage.extractParamMap().items()
        }
    assert BaumWelch().getSeed() == 0 and BaumWelch().setK(7).getK() == 7


def test_cross_validation_selects_true_state_count(frame):
    stage = BaumWelch(featuresCol="text", options={"restarts": 2})
    grid = ParamGridBuilder().addGrid(stage.k, [1, 3]).build()
    validator = CrossValidator(
        estimator=stage, estimatorParamMaps=grid, evaluator=LogLikelihoodEvaluator(), numFolds=2, parallelism=2, seed=0
    )
    assert len(validator.fit(frame).bestModel.hmm.states) == 3


def test_transform_scores_streaming_frame(spark, tmp_path):
    spark.createDataFrame([([0, 2],), (None,), ([0, None, 2],)], "features array<int>").write.parquet(
        str(tmp_path / "in")
    )
    scored = BaumWelchModel(build_small_model()).transform(
        spark.readStream.schema("features array<int>").parquet(str(tmp_path / "in"))
    )
    writer = scored.writeStream.trigger(availableNow=True).option("checkpointLocation", str(tmp_path / "progress"))
    writer.start(str(tmp_path / "out")).awaitTermination()
    assert_close(
        sorted(row.logLikelihood for row in spark.read.parquet(str(tmp_path / "out")).collect()),
        [-2.233992, -2.064001, 0],
        atol=1e-6,
    )


def test_evaluator_counts_only_observed_steps(spark):
    frame = spark.createDataFrame([([0, 2, None, None],)], "features array<int>")
    assert LogLikelihoodEvaluator().evaluate(BaumWelchModel(build_small_model()).transform(frame)) == pytest.approx(
        -2.233992 / 2
    )


def test_transform_applies_the_saved_completion_column(spark):
    frame = spark.createDataFrame([([0], True), ([0], True), ([0, 0, 0], False)], "features array<int>, done boolean")
    fitted = BaumWelch(k=1, options={"end": True, "complete": "done", "plain": True}).fit(frame)
    assert_close([row.logLikelihood for row in fitted.transform(frame).collect()], np.log([0.5, 0.5, 0.25]))


def test_int64_symbols_are_not_rounded_in_arrays_with_nulls(spark):
    hmm = build_model([1], [[1]], build_categorical_dict([[0.25, 0.75]], [2**55, 2**55 + 1]))
    frame = spark.createDataFrame([([2**55 + 1, None],)], "features array<long>")
    assert BaumWelchModel(hmm).transform(frame).first().logLikelihood == pytest.approx(np.log(0.75))


@pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
@pytest.mark.parametrize("stage_class", [BaumWelch, BaumWelchModel, LogLikelihoodEvaluator])
def test_docstring_lists_every_param_and_its_example_runs(spark, stage_class):
    docstring = inspect.getdoc(stage_class)
    assert [param.name for param in stage_class().params if param.name not in docstring] == []
    (example,) = re.findall(r"```python\n(.*?)```", docstring, re.DOTALL)
    exec(textwrap.dedent(example), {"spark": spark})
