"""Sets of ONNX operators, by what they do to the values that they read."""

SHAPE_ONLY = {"Shape", "Size"}  # they read no values
# Every value keeps its place in memory.
ALIASING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
# The output holds each value of the first input once.
RESHAPING = ALIASING | {"Cast", "Transpose"}
# The output holds only values of the first input or, in the case of Concat, of all inputs.
MOVING = RESHAPING | {"Concat", "Slice", "Split", "Gather", "Expand", "Tile"}
# They take values of the first input at the places that the second gives.
GATHERS = {"Gather", "GatherND", "GatherElements", "Compress"}
COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}

CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv"}
MATRIX_PRODUCTS = {"MatMul", "MatMulInteger", "QLinearMatMul"}
# The operators that can have trained weights, and the input that holds them.
WEIGHTS_AT = {
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"], 1),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3),
}

QUANTISING = {"QuantizeLinear", "DequantizeLinear"}
# Where a QLinear operator has its operands. Each is followed by its scale and its zero point.
QUANTISED_OPERANDS = {
    "QLinearConcat": slice(2, None, 3),
    **dict.fromkeys(["QLinearAdd", "QLinearMul", "QLinearConv", "QLinearMatMul"], slice(0, 4, 3)),
    **dict.fromkeys(["QLinearSigmoid", "QLinearSoftmax", "QLinearLeakyRelu"], slice(0, 1)),
}
# Where an operator has the scale of its 8-bit result, which the zero point follows.
RESULT_SCALE_AT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(["QLinearAdd", "QLinearMul", "QLinearConv", "QLinearMatMul"], 6),
    **dict.fromkeys(["QLinearSigmoid", "QLinearSoftmax", "QLinearLeakyRelu"], 3),
}
