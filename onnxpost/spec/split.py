"""The choices of `split`, and the names of its post-processing's inputs."""

from typing import Literal

from pydantic import Field

from onnxpost.spec.schema import Schema

# The input, (height, width), of a post-processing that takes frames of any size.
FRAME_SIZE_INPUT = "frame_size"
_PREPARING = ("preprocess", "pixels", "yuv", "pitch", "rotate")
# The options of `attach` that `split` has no use for, and why.
NOT_FOR_SPLIT = {
    "fuse": "the NPU computes every layer",
    **dict.fromkeys(["tile", "overlap"], "the network runs once a frame"),
    "standalone": "the post-processing stands alone anyway",
    **dict.fromkeys(_PREPARING, "the app or the NPU prepares the frames"),
}

Cut = Literal["layers", "decoded"]
InputType = Literal["float", "int8", "uint8"]


class Split(Schema):
    """Where `split` cut the detector, and in what form the post-processing takes its tensors."""

    cut: Cut = "layers"
    inputs: InputType = "float"
    channels_last: bool = False
    # For each tensor at the cut, its name as an output of the network.
    tensors: dict[str, str] = Field(default_factory=dict)

    def is_quantised(self, kind: str) -> bool:
        """Whether a tensor comes in 8 bits, by NumPy's letter for its kind. Indices do not."""
        return self.inputs != "float" and kind == "f"

    def is_channels_last(self, rank: int) -> bool:
        return self.channels_last and rank == 4


def quantisation_inputs(name: str) -> tuple[str, str]:
    """The names of the two scalars that come with an integer input."""
    return f"{name}_scale", f"{name}_zero_point"
