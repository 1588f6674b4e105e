import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_common.errors import FedwardenError
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.partitioning import MIN_SHARD_SIZE, apply_feature_shift, partition_rows
from fedwarden_lab.data.splits import load_splits
from fedwarden_lab.simulation.participant_factory import ParticipantFactory

LABELS = np.arange(4000) % 10


@settings(max_examples=30)
@given(
    st.integers(1, 60),
    st.sampled_from(["iid", "dirichlet:0.5", "dirichlet:0.01"]),
    st.floats(1, 10),
    st.integers(0, 99),
)
def test_every_example_goes_to_exactly_one_client(clients, split, size_ratio, seed):
    shards = partition_rows(LABELS, clients, split, size_ratio, seed)
    assert sorted(np.concatenate(shards)) == list(range(len(LABELS)))
    assert min(map(len, shards)) >= MIN_SHARD_SIZE


def test_sizes_span_their_ratio():
    sizes = [len(shard) for shard in partition_rows(LABELS, 10, "iid", 10, 0)]
    assert max(sizes) / min(sizes) == pytest.approx(10, rel=0.02)


def test_smaller_alpha_increases_label_skew():
    def get_majority_class_fraction(split):
        shards = partition_rows(LABELS, 10, split, 1, 0)
        return np.mean([np.bincount(LABELS[shard]).max() / len(shard) for shard in shards])

    fractions = [
        get_majority_class_fraction(split) for split in ("iid", "dirichlet:0.5", "dirichlet:0.1")
    ]
    assert fractions[0] < 0.15 < 0.25 < fractions[1] < 0.45 < fractions[2]


def test_each_client_has_its_own_feature_shift(image_scenario):
    unshifted = ParticipantFactory(image_scenario)
    shifted = ParticipantFactory(image_scenario.replace(cameras=True))
    gains = {
        round(
            float(
                shifted.create_participant(n).shard.x.mean()
                / unshifted.create_participant(n).shard.x.mean()
            ),
            2,
        )
        for n in image_scenario.names
    }
    assert len(gains) == image_scenario.clients


def test_in_a_table_each_column_has_its_own_gain_and_offset(tabular_scenario):
    unshifted, shifted = (
        ParticipantFactory(tabular_scenario.replace(cameras=c)).create_participant("c01").shard.x
        for c in (False, True)
    )
    gains = shifted.std(dim=0) / unshifted.std(dim=0)
    assert 0.8 < gains.min() < 1 < gains.max() < 1.2
    offsets = (shifted - gains * unshifted).mean(dim=0) / unshifted.std(dim=0)
    assert -0.2 < offsets.min() < 0 < offsets.max() < 0.2


def test_feature_shift_rejects_tokens():
    tokens = TensorExamples(torch.randint(50, (9, 12)), torch.arange(9))
    with pytest.raises(FedwardenError, match="not tokens"):
        apply_feature_shift(tokens, np.random.default_rng(0))


@pytest.mark.parametrize("own_validation", [False, True])
@pytest.mark.parametrize("source", ["blobs", "mnist-sample"])
def test_training_detection_and_test_share_no_example(blobs_path, source, own_validation):
    data = blobs_path if source == "blobs" else source
    splits = load_splits(data, data if own_validation else None, 300)
    parts = [splits.read(splits.pool), splits.validation, splits.test]
    train, validation, test = ({row.numpy().tobytes() for row in part.x} for part in parts)
    assert len(validation) == 300
    assert len(test) > 300
    assert not (train & validation or train & test or validation & test)


def test_validation_set_equal_to_the_data_is_rejected(blobs_path):
    with pytest.raises(FedwardenError, match="not a copy"):
        load_splits(blobs_path, blobs_path, 10_000)
