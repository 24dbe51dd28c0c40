"""The last step of building a model."""

import onnx

from onnxpost.check.verification.report import Verification
from onnxpost.errors import VerificationError
from onnxpost.model.save import save_model
from onnxpost.utils.files import PathLike


def save_if_verified(
    model: onnx.ModelProto, verification: Verification | None, output: PathLike | None
) -> None:
    """Write the model if there is an `output`, but never one that failed its verification."""
    if verification is not None and not verification.ok:
        raise VerificationError(
            f"{verification}\nNothing was written. Unless a line above says what to do, this is a "
            "fault of onnxpost or onnxruntime: try other options, and report it with this message. "
            "--no-verify writes the model all the same, for you to test"
        )
    if output is not None:
        save_model(model, output)
