"""Converts between domain types and protobuf messages."""

from fedwarden_common.layout import Layout, TensorRole, TensorSpec
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.standing import ReasonCode, Standing
from fedwarden_proto.v1 import federation_pb2 as pb

_TRAINING_FIELDS = set(pb.Training.DESCRIPTOR.fields_by_name)


def encode_layout(layout: Layout) -> list[pb.Tensor]:
    """Returns `layout` as the `tensors` field of a `RunDescription`."""
    return [
        pb.Tensor(
            **spec.model_dump(exclude={"role"}), role=pb.Tensor.Role.Value(f"ROLE_{spec.role.name}")
        )
        for spec in layout.tensors
    ]


def decode_layout(description: pb.RunDescription) -> Layout:
    """Returns the layout in `description`."""
    return Layout(
        tensors=tuple(
            TensorSpec(
                name=tensor.name,
                dtype=tensor.dtype,
                shape=tuple(tensor.shape),
                role=TensorRole[pb.Tensor.Role.Name(tensor.role).removeprefix("ROLE_")],
                aliases=tuple(tensor.aliases),
            )
            for tensor in description.tensors
        )
    )


def encode_training(settings: TrainingSettings) -> pb.Training:
    """Returns `settings`, the result of `apply_schedule`, as a protobuf message."""
    return pb.Training(**settings.model_dump(include=_TRAINING_FIELDS))


def decode_training(training: pb.Training) -> TrainingSettings:
    """Returns the settings in `training`. Raises `ValidationError` if they are out of range."""
    return TrainingSettings(**{f: getattr(training, f) for f in _TRAINING_FIELDS})


def encode_standing(standing: Standing, reason: ReasonCode) -> pb.Directive:
    """Returns a directive with only `standing` and `reason` set."""
    return pb.Directive(
        standing=pb.Standing.Value(f"STANDING_{standing.name}"),
        ground=pb.Ground.Value(f"GROUND_{reason.name}"),
    )


def decode_standing(directive: pb.Directive) -> tuple[Standing, ReasonCode]:
    """Returns the standing and the reason code in `directive`."""
    standing = Standing[pb.Standing.Name(directive.standing).removeprefix("STANDING_")]
    # A newer coordinator may send a reason code that this version lacks.
    reasons = {pb.Ground.Value(f"GROUND_{reason.name}"): reason for reason in ReasonCode}
    return standing, reasons.get(directive.ground, ReasonCode.NONE)
