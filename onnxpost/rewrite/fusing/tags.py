"""The tags of the tensors that verification sets or watches in a fused model.

The recipes of stored models hold these strings, so they must not change.
"""

SCOPE = "fuse"
ANCHORS = "anchors_of_level{}"  # [n]: the candidates of one image
ROWS = "rows_of_output{}"  # [n, width]: what the original's output holds for them
FEW = "few_cells"  # true where patches are cheaper than the dense form
