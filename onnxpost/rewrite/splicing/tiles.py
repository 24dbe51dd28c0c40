from onnxpost.rewrite.splicing.build import with_tiles

__all__ = ["with_tiles"]
