"""What a structural difference sees, what it is blind to, and how it reads."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.model.structure import copy_of
from tests.support.helpers import SHAPES, boxes_detector
from tests.support.mutations import model_of

MODEL = """<ir_version: 8, opset_import: ["" : 17, "local" : 1], producer_name: "test",
    metadata_props: ["date" : "monday"]>
g (float[N, 4] x, float[4] bias = {1, 2, 3, 4}) => (float[N, 4] y, float[N, 2] z)
<float half = {0.5}, int64 trips = {3}, float[9] spare = {1, 2, 3, 4, 5, 6, 7, 8, 9}> {
    a = Add(x, bias)
    b = LeakyRelu<alpha = 0.25>(a)
    c = Sub(b, a)
    left, right = Split<axis = 1>(c)
    z = local.Scale<by = 2.0>(left)
    y = Loop(trips, , c) <body = l (int64 i, bool go, float[N, 4] s) => (bool go, float[N, 4] t) {
        t = If(go) <
            then_branch = yes () => (float[N, 4] u) { u = Mul(s, half) },
            else_branch = no () => (float[N, 4] v) { v = Max(s, b) }>
    }>
}
<domain: "local", opset_import: ["" : 16]>
Scale <by> (p) => (q) { k = Constant<value_float: float = @by>() r = Exp(p) q = Div(r, k) }
"""


def edited(*replacements):
    text = MODEL
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return parser.parse_model(text)


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (("= Sub", "= Pow"), "~ operator: Sub → Pow at c"),
        (("0.25", "0.3"), "~ LeakyRelu alpha: 0.25 → 0.3 at b"),
        (("<alpha = 0.25>", ""), "~ LeakyRelu alpha: 0.25 → 0.01 at b"),
        (("Sub(b, a)", "Sub(a, b)"), "~ Sub inputs 0, 1: b, a → a, b (swapped) at c"),
        (("Sub(b, a)", "Sub(b, x)"), "~ Sub input 1: a → x at c"),
        (("(left)", "(right)"), "~ local::Scale input 0: left[0] → left[1] at z"),
        (("c = Sub(b, a)", "n = Neg(b) c = Sub(n, a)"), "+ Neg (read by c) at n"),
        (("c = Sub", "idle = Neg(b) c = Sub"), "+ Neg at idle"),
        (("{0.5}", "{0.6}"), "~ Mul input 1: 0.5 → 0.6 at u in the then_branch of If t"),
        (("Max(s, b)", "Max(s, a)"), "~ Max input 1: b → a at v in the else_branch of If t"),
        (("Max(s, b)", "Max(s, b, half)"), "~ Max input 2: none → float32 0.5 at v in the else_"),
        (("int64 trips", "int32 trips"), "~ Loop input 0: int64 3 → int32 3 at y"),
        (("trips = {3}", "trips = {3}, bool on = {1}"), "+ unused constant: bool true at on"),
        (("8, 9}", "8, 0}"), "~ unused constant: float32[9] #"),
        (("float[N, 4] s", "float[N, 5] s"), "~ parameter 2 type: float32[?,4] → float32[?,5]"),
        (("Exp", "Log"), "~ operator: Exp → Log at r in the function local::Scale"),
        (("= @by", "= @other"), "~ Div input 1: @by → @other at q in the function local::Scale"),
        (('"" : 16', '"" : 15'), "~ function local::Scale opset: 16 → 15"),
        (('"" : 17', '"" : 18'), "~ opset: 17 → 18"),
        (("ir_version: 8", "ir_version: 9"), "~ ir_version: 8 → 9"),
        (('"test"', '"other"'), '~ producer_name: "test" → "other"'),
        (("monday", "friday"), '~ metadata.date: "monday" → "friday"'),
        (('"monday"', '"monday", "new" : ""'), '+ metadata.new: ""'),
        (("4] x", "4] w", "(x,", "(w,"), "~ input w name: x → w"),
        (("2] z", "2] w", "z =", "w ="), "~ output w name: z → w"),
        (("[N, 4] x", "[1, 4] x"), "~ input x type: float32[N,4] → float32[1,4]"),
        (("{1, 2, 3, 4})", "{1, 2, 3, 5})"), "~ input bias default: [1.0,2.0,3.0,4.0] → [1.0,"),
        (
            (
                ", float[4] bias = {1, 2, 3, 4}",
                "",
                "<float h",
                "<float[4] bias = {1, 2, 3, 4}, float h",
            ),
            "- weights_as_inputs: bias",
        ),
        (("2] z)", "2] z, float[N, 4] a)"), "+ output a: float32[N,4]"),
        (
            ("float[N, 4] y, float[N, 2] z", "float[N, 2] z, float[N, 4] y"),
            "~ order of outputs: y, z → z, y",
        ),
        (
            ("{ v = Max(s, b) }", "{ }", "t = If", "v = Max(s, b) t = If"),
            "~ moved: the else_branch of If t → the body of Loop y at v",
        ),
    ],
)
def test_one_change_is_one_line(edit, line):
    old, new = edited(), edited(*edit)
    (change,) = onnxpost.diff(old, new).changes
    assert str(change).startswith(line)
    assert len(onnxpost.diff(new, old).changes) == 1
    assert onnxpost.dump(old) != onnxpost.dump(new)


def test_two_changes_far_apart_are_two():
    new = edited("a = Add(x, bias)", "n = Neg(x) a = Add(n, bias)", "Mul(s, half)", "Mul(half, s)")
    changes = onnxpost.diff(edited(), new).changes
    assert [(change.kind, change.places) for change in changes] == [
        ("rewired", ["u"]),
        ("added", ["n"]),
    ]


def test_swapped_branches_differ():
    assert onnxpost.diff(edited(), edited("then_", "x_", "else_", "then_", "x_b", "else_b"))


def test_inner_names_may_repeat_in_sibling_bodies():
    assert onnxpost.diff(edited(), edited("4] v) { v =", "4] u) { u =")).equal


def test_an_inner_name_hides_an_outer_one():
    hiding = edited("{ u = Mul", "<float half = {0.75}> { u = Mul")
    (change,) = onnxpost.diff(edited(), hiding).changes
    assert (change.before, change.after) == ("0.5", "0.75")


def adding(*constants):
    nodes = [helper.make_node("Sum", ["x", *(f"c{i}" for i in range(len(constants)))], ["y"])]
    tensors = [numpy_helper.from_array(np.asarray(c), f"c{i}") for i, c in enumerate(constants)]
    return model_of(nodes, constants=tensors)


@pytest.mark.parametrize(
    ("attribute", "value", "dtype"),
    [
        ("value_float", 0.1, np.float32),
        ("value_floats", [0.1] * 20, np.float32),
        ("value_int", 3, np.int64),
        ("value_ints", [3, 4], np.int64),
        ("value_strings", ["a", "é"] * 5, object),
        ("value", helper.make_tensor("", onnx.TensorProto.FLOAT16, [9], [1.5] * 9), np.float16),
    ],
)
def test_a_constant_is_the_same_however_it_is_stored(attribute, value, dtype):
    array = np.array([1.5] * 9 if attribute == "value" else value, dtype)
    constant = helper.make_node("Constant", [], ["c"], **{attribute: value})
    model = model_of([constant, helper.make_node("Sum", ["x", "c", ""], ["y"], domain="ai.onnx")])
    assert onnxpost.diff(model, adding(array)).equal
    assert onnxpost.diff(model, adding(array[None]))


def test_a_shared_constant_is_one_change():
    def model(value):
        nodes = [helper.make_node("Add", [a, "c"], [b]) for a, b in ("xp", "pq", "qy")]
        return model_of(nodes, constants=[numpy_helper.from_array(np.float32(value), "c")])

    assert str(onnxpost.diff(model(1), model(2))) == "1 change\n~ constant: 1.0 → 2.0 at p, q, y"


def test_sparse_weights_count():
    def model(indices):
        made = model_of([helper.make_node("Add", ["x", "s"], ["y"])])
        parts = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(indices)
        made.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [16]))
        return made

    assert onnxpost.diff(model(np.int64([3])), model(np.int64([3]))).equal
    assert onnxpost.diff(model(np.int64([3])), model(np.int64([4])), atol=5)


def test_tolerance():
    weights = np.linspace(1, 100, 50, dtype=np.float32)
    weights[:2] = np.nan, np.inf
    old, new = adding(weights), adding(weights + np.float32(0.01) * (np.arange(50) == 49))
    assert "1 of 50 values differ, by up to 0.01" in str(onnxpost.diff(old, new))
    assert onnxpost.diff(old, new, atol=0.02).equal
    assert onnxpost.diff(old, new, rtol=2e-4).equal
    assert onnxpost.diff(old, new, atol=0.005)
    assert onnxpost.diff(old, adding(np.nan_to_num(weights, posinf=np.inf)), atol=1e9)
    assert onnxpost.diff(adding(np.int64(1)), adding(np.int64(2)), atol=5)
    assert onnxpost.diff(edited(), edited("0.25", "0.2501", "8, 9}", "8, 9.001}"), atol=0.01).equal
    with pytest.raises(OnnxpostError, match="atol is nan"):
        onnxpost.diff(old, new, atol=float("nan"))


@pytest.mark.parametrize("element", ["BFLOAT16", "FLOAT8E4M3FN", "INT4", "BOOL", "UINT8"])
def test_values_of_any_type_are_counted(element):
    old, new = adding(0), adding(0)
    for model, last in ((old, 1), (new, 0)):
        tensor = helper.make_tensor("c0", getattr(onnx.TensorProto, element), [9], [1] * 8 + [last])
        model.graph.initializer[0].CopyFrom(tensor)
    assert "1 of 9 values differ, by up to 1)" in str(onnxpost.diff(old, new))


def test_ignored_fields():
    new = edited("monday", "friday", '"test"', '"other"')
    assert onnxpost.diff(edited(), new, ignore=["date", "producer_*"]).equal
    assert len(onnxpost.diff(edited(), new, ignore="metadata.date").changes) == 1
    assert onnxpost.diff(new, new, ignore=["metadata.absent", "recipe.*", "doc_string"]).equal
    for name in ("auto_pad", "weight", "producer", "recipe.options.scroe", ""):
        with pytest.raises(OnnxpostError, match="no field"):
            onnxpost.diff(new, new, ignore=[name])


def test_an_attribute_at_its_default_is_no_change():
    def model(op, opset=17, **attributes):
        kernel = numpy_helper.from_array(np.ones((2, 2, 3, 3), np.float32), "w")
        made = model_of([helper.make_node(op, ["x", "w"], ["y"], **attributes)], constants=[kernel])
        made.opset_import[0].version = opset
        return made

    spelled = {"auto_pad": "NOTSET", "group": 1, "pads": [0] * 4, "kernel_shape": [3, 3]}
    assert onnxpost.dump(model("Conv", **spelled, strides=[1, 1])) == onnxpost.dump(model("Conv"))
    assert "strides: [1,1] → [1,2]" in str(
        onnxpost.diff(model("Conv", strides=[1, 1]), model("Conv", strides=[1, 2]))
    )
    found = onnxpost.diff(model("Resize"), model("Resize", mode="linear"))
    assert 'mode: "nearest" → "linear"' in str(found)
    assert len(onnxpost.diff(model("Softmax", 12, axis=1), model("Softmax", axis=1)).changes) == 1
    assert len(onnxpost.diff(model("Softmax", 12, axis=1), model("Softmax")).changes) == 2


def test_equal_changes_share_a_line_and_no_kind_is_cut_off():
    def model(alphas, mode):
        nodes = [
            helper.make_node("Elu" if n < 60 else "Selu", [f"t{n}"], [f"t{n + 1}"], alpha=alpha)
            for n, alpha in enumerate(alphas)
        ]
        return model_of([*nodes, helper.make_node("Pad", ["t130"], ["y"], mode=mode)], ["t0"])

    new = model([*np.arange(3.0, 63).tolist(), *[3.0] * 70], "edge")
    total, rare, *many, common, rest = str(onnxpost.diff(model([2.0] * 130, "wrap"), new)).split(
        "\n"
    )
    assert (total, rare, len(many)) == ("131 changes", '~ Pad mode: "wrap" → "edge" at y', 38)
    assert common == "~ Selu alpha: 2.0 → 3.0 (70 times) at t61, t62, t63 and 67 more"
    assert rest == "... and 22 more"


def test_a_conversion_to_float16_is_one_line_and_hides_no_other_value():
    constants = np.linspace(0.1, 9, 60).reshape(20, 3)
    halves = constants.astype(np.float16)
    halves[7] += 0.5
    _, moved, retyped = str(onnxpost.diff(adding(*np.float32(constants)), adding(*halves))).split(
        "\n"
    )
    assert moved.startswith("~ Sum input 8: float32[3]")
    assert retyped.startswith("~ type of constants: float32 → float16 (19 times)")


def test_weights_listed_as_inputs_are_inner_only_below_ir_4():
    renamed = ("bias", "offset")
    old_ir = ("ir_version: 8", "ir_version: 3")
    assert onnxpost.diff(edited(*old_ir), edited(*old_ir, *renamed)).equal
    assert onnxpost.diff(edited(), edited(*renamed))


def test_external_data(tmp_path):
    path = tmp_path / "split.onnx"
    onnx.save(onnx.load(SHAPES), path, save_as_external_data=True, location="weights")
    assert onnxpost.diff(SHAPES, path).equal
    assert onnxpost.dump(path) == onnxpost.dump(SHAPES)
    (tmp_path / "weights").unlink()
    assert "] external" in onnxpost.dump(path, skip_external=True)
    with pytest.raises(OnnxpostError, match="external data"):
        onnxpost.diff(SHAPES, path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("Add(x,", "Add(c,"), "depends on its own output"),
        (("Mul(s,", "Mul(y,"), "depends on its own output"),
        (("Add(x,", "Add(nothing,"), "reads the tensor 'nothing', which nothing makes"),
        (("c = Sub", "a = Neg(x) c = Sub"), "'a' is defined twice"),
        (("{1, 2, 3, 4})", "{1, 2})"), "'bias' is damaged"),
    ],
)
def test_broken_graphs_are_refused(edit, message):
    with pytest.raises(OnnxpostError, match=message):
        onnxpost.diff(edited(), edited(*edit))


@pytest.fixture(scope="module")
def spliced():
    return onnxpost.attach(SHAPES, nms="soft-gaussian", verify=False)


def test_an_original_against_its_splice(spliced):
    found = onnxpost.diff(SHAPES, spliced)
    assert found.detector_unchanged
    assert str(found).startswith("Detector unchanged")
    assert "\n+ soft_nms: " in str(found)
    assert {change.kind for change in found.changes if change.subject != "output output0"} == {
        "added"
    }
    added = sum(len(change.places) for change in found.changes if change.stage)
    assert added == found.nodes[1] - found.nodes[0]


def test_two_splices(spliced):
    other = onnxpost.attach(SHAPES, nms="soft-gaussian", sigma=0.6, verify=False)
    found = onnxpost.diff(spliced, other)
    recipe, constant = found.changes
    assert found.detector_unchanged
    assert str(recipe) == "~ recipe.options.sigma: 0.5 → 0.6"
    assert constant.stage == "soft_nms"
    assert "0.5 → 0.6 at onnxpost/soft_nms/" in str(constant)
    assert "the body of Loop" in constant.inside


def test_a_changed_weight_of_a_splice_comes_first(spliced):
    changed = copy_of(spliced)
    tensor = changed.graph.initializer[0]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, tensor.name))
    for old in (SHAPES, spliced):
        found = onnxpost.diff(old, changed)
        assert found.detector_unchanged is False
        assert [change.in_detector for change in found.changes].count(True) == 1
        assert found.changes[0].subject == "Conv input 1"


def test_the_weights_of_another_training_are_counted_in_one_line():
    other = onnx.load(SHAPES)
    convolutions = [node for node in other.graph.node if node.op_type == "Conv"]
    names = {name for node in convolutions for name in node.input[1:]}
    for tensor in other.graph.initializer:
        if tensor.name in names:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, tensor.name))
    next(node for node in other.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    found = onnxpost.diff(SHAPES, other)
    _, weights, operator = str(found).splitlines()
    assert weights == f"~ weights: {len(names)} tensors have other values"
    assert operator.startswith("~ operator: Sigmoid → Tanh")
    assert len(list(found.lines(None))) == len(names) + 2


def test_the_command(cli, tmp_path, monkeypatch):
    old, new = tmp_path / "old.onnx", tmp_path / "new.onnx"
    onnx.save(edited(), old)
    changed = edited("0.25", "0.3")
    changed.graph.node[1].name = "[red]\x1b[2J\n+ fake"
    onnx.save(changed, new)
    assert cli("diff", old, old)[:2] == (0, "Equal: 11 nodes\n")
    line = r"~ LeakyRelu alpha: 0.25 → 0.3 at [red]\x1b[2J\n+ fake"
    assert cli("diff", old, new)[:2] == (1, f"1 change\n{line}\n")
    assert cli("diff", old, new, "--atol", "0.1").status == 0
    report = json.loads(cli("diff", old, new, "--json").out)
    assert report["equal"] is False
    assert report["changes"][0].items() >= {"before": "0.25", "after": "0.3"}.items()
    for arguments in (["photo.jpg"], ["--pixels", "1"], ["--run", "--atol", "1"], ["--rtol", "-1"]):
        assert cli("diff", old, new, *arguments)[:2] == (2, "")
    assert "cannot read" in cli("diff", old, tmp_path / "none.onnx").err
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert f"\x1b[33m{line}\x1b[0m" in cli("diff", old, new).out


def test_long_reports_are_cut_unless_all_is_asked(cli, tmp_path):
    for name, start in (("old", 0), ("new", 100)):
        onnx.save(adding(*np.arange(start, start + 50)), tmp_path / name)
    assert cli("diff", tmp_path / "old", tmp_path / "new").out.endswith("... and 10 more\n")
    assert cli("diff", tmp_path / "old", tmp_path / "new", "--all").out.count("\n") == 51


def test_a_standalone_model_has_no_detector_to_judge():
    alone = onnxpost.attach(boxes_detector(), standalone=True, verify=False)
    assert onnxpost.diff(boxes_detector(), alone).detector_unchanged is None


def test_text_that_is_not_utf_8():
    stored = edited().SerializeToString()
    for plain in (b"monday", b"date", b"left", b"alpha"):
        stored = stored.replace(plain, b"\xe9" + plain[1:])
    model = onnx.load_model_from_string(stored)
    assert onnxpost.diff(model, model).equal
    assert len(onnxpost.diff(edited(), model).changes) == 4
    assert onnxpost.dump(model, names=True).isascii()
