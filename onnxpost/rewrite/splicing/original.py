from onnxpost.rewrite.splicing.outputs import unrounded
from onnxpost.rewrite.splicing.recipe import with_interface

__all__ = ["unrounded", "with_interface"]
