import itertools

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

from widrow import InvarianceNetwork, Madaline, WidrowError


def iter_transformed_images(images, rotation_count=1):
    for rotation, *shift in itertools.product(range(rotation_count), *map(range, images.shape[1:])):
        yield np.roll(np.rot90(images, rotation, (1, 2)), shift, (1, 2))


@pytest.mark.parametrize(("shape", "rotation_count"), [((4, 4), 1), ((3, 3), 4), ((2, 5), 1), ((1, 7), 1)])
def test_slab_output_is_majority_vote_of_shifted_units(rng, shape, rotation_count):
    patterns = rng.standard_normal((9, *shape))
    network = InvarianceNetwork(slabs=20, rotations=rotation_count > 1).fit(patterns)
    sums = np.einsum(
        "pij,usij->ups", patterns, np.array(list(iter_transformed_images(network.weights_, rotation_count)))
    )
    votes = np.where((sums > network.thresholds_).mean(axis=0) > 0.5, 1, -1)
    for transformed in iter_transformed_images(patterns, rotation_count):
        np.testing.assert_array_equal(network.transform(transformed), votes)


@pytest.mark.parametrize("rotation_count", [1, 4])
def test_pipeline_restores_36_patterns_from_every_shift_and_rotation(rotation_count):
    patterns = np.random.default_rng(0).choice([-1, 1], (36, 4, 4))
    flattened = patterns.reshape(36, 16)
    pipeline = make_pipeline(InvarianceNetwork(rotations=rotation_count > 1), Madaline(32)).fit(flattened, flattened)
    for transformed in iter_transformed_images(patterns, rotation_count):
        np.testing.assert_array_equal(pipeline.predict(transformed.reshape(36, 16)), flattened)


def test_fit_warns_of_collisions_with_too_few_slabs(rng):
    patterns = rng.standard_normal((20, 16))
    with pytest.warns(UserWarning, match="more than 3 slabs"):
        network = InvarianceNetwork(slabs=3).fit(patterns)
    codes = network.transform(patterns)
    assert len(network.collisions_) == 20 - len(np.unique(codes, axis=0))
    np.testing.assert_array_equal(*codes[network.collisions_.T])


def test_shifted_patterns_collide_only_if_targets_differ():
    patterns = [[1, 0, 0], [1, 1, 0], [0, 1, 0]]
    assert not len(InvarianceNetwork().fit(patterns).collisions_)
    assert not len(InvarianceNetwork().fit(patterns, ["a", "b", "a"]).collisions_)
    with pytest.warns(UserWarning, match="patterns 0 and 2 .* a shift"):
        InvarianceNetwork().fit(patterns, ["a", "b", "c"])


def test_auto_slab_count_grows_until_similar_patterns_separate(rng):
    patterns = rng.standard_normal((40, 16))
    network = InvarianceNetwork().fit(np.vstack([patterns, patterns + 0.02 * rng.standard_normal((40, 16))]))
    assert len(network.weights_) > 64
    assert not len(network.collisions_)


@pytest.mark.parametrize("options", [{"shape": (3, 3)}, {"shape": 6}, {"rotations": True}, {"slabs": 0}])
def test_invalid_option_error_names_parameter(options):
    with pytest.raises(WidrowError, match=next(iter(options))):
        InvarianceNetwork(**options).fit(np.eye(6))
