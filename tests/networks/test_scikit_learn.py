import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from widrow import Adaline, InvarianceNetwork, LinearNetwork, Madaline


@pytest.mark.filterwarnings("ignore:patterns .* get the same code")
@parametrize_with_checks([LinearNetwork(), Adaline(), Madaline(epochs=40, attempts=1), InvarianceNetwork(slabs=16)])
def test_networks_pass_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("network", "grid"),
    [
        (LinearNetwork(), {"linearnetwork__rank": [1, 4]}),
        (Adaline(epochs=20), {"adaline__solver": ["auto", "widrow-hoff"]}),
        (Madaline(attempts=1), {"madaline__hidden": [(4,), (6, 4)]}),
    ],
)
def test_grid_search_accepts_float32_dataframe_and_sample_weight(network, grid):
    iris = load_iris(as_frame=True)
    x = iris.data.astype(np.float32).sample(frac=1, random_state=0)
    y = iris.target[x.index] if isinstance(network, LinearNetwork) else iris.target_names[iris.target[x.index]]
    pipeline = make_pipeline(StandardScaler(), network).set_output(transform="pandas")
    weights = {f"{pipeline.steps[-1][0]}__sample_weight": np.linspace(1, 2, len(x))}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(x, y, **weights)
    assert search.best_score_ > 0.75
    assert search.best_estimator_[-1].feature_names_in_.tolist() == list(x)
