from onnxpost.rewrite.splicing.pair import decoding_of, with_cut

__all__ = ["decoding_of", "with_cut"]
