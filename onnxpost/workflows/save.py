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
        raise VerificationError(str(verification))
    if output is not None:
        save_model(model, output)
